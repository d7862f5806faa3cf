import sys
from types import SimpleNamespace

import pytest

from fei.backend import device


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b/c\n", {"a/cpu.max": "8 1", "a/b/cpu.max": "3 1", "a/b/c/cpu.max": "max 1", "d/cpu.max": "1 1"}, 3),
        ("5:cpuset:/x\n4:cpu,cpuacct:/job:1\n0::/\n", v1("cpu,cpuacct", -1) | v1("cpu,cpuacct/job:1", 400_000), 4),
        ("4:cpuacct,cpu:/docker/abc\n", v1("cpu", 200_000), 2),
        ("4:cpuacct,cpu:/job\n", v1("cpu", -1) | v1("cpu/job", 200_000), 2),
        ("4:cpu:/docker/abc/inner\n", v1("cpu", 600_000) | v1("cpu/inner", 500_000), 5),
        ("4:cpu:/\n", v1("cpu", -1), None),
        (None, {"cpu.max": "100000 100000"}, 1),
        (None, {}, None),
    ],
)
def test_the_tightest_quota(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(device.cpu_quotas(tmp_path), default=None) == expected


@pytest.mark.parametrize(
    ("siblings", "allowed", "expected"),
    [
        (["0,2", "1,3", "0,2", "1,3"], range(4), 2),
        (["0,2", "1,3", "0,2", "1,3"], [0, 1], 2),
        (["0,2", "1,3", "0,2", "1,3"], [1, 3], 1),
        (["0-1", "0-1", "2", "3"], range(4), 3),  # performance and efficiency cores
        (["", ""], range(2), 2),
        ([], range(4), 4),
    ],
)
def test_hyperthreads_count_as_one_core(tmp_path, siblings, allowed, expected):
    for cpu, text in enumerate(siblings):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(text + "\n")
    assert device.physical_cores(allowed, tmp_path) == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 16), ([32, 3], 3), ([0], 1)])
def test_quotas_limit_the_threads(monkeypatch, quotas, expected):
    monkeypatch.setattr(device.os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    monkeypatch.setattr(device, "physical_cores", len)
    monkeypatch.setattr(device, "cpu_quotas", lambda: quotas)
    assert device.Device.named("cpu").threads == expected


@pytest.mark.parametrize(
    ("own", "parents"),
    [(range(8), range(8)), (range(4), range(8)), (range(8), [5]), (range(4), [5])],
    ids=["unbound", "bound", "unbound while the launcher probes", "bound while the launcher probes"],
)
def test_each_of_two_ranks_takes_half_of_the_cores(monkeypatch, own, parents):
    monkeypatch.setattr(device, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(device.os, "sched_getaffinity", lambda process: set(parents if process else own), raising=False)
    monkeypatch.setattr(device, "physical_cores", len)
    monkeypatch.setattr(device, "cpu_quotas", list)
    monkeypatch.setenv("MPI_LOCALNRANKS", "2")
    assert device.usable_cores() == 4


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_hyperthreads_count_as_one_core_on_other_systems(monkeypatch, system):
    psutil = SimpleNamespace(cpu_count=lambda logical=True: 12 if logical else 6)
    monkeypatch.setitem(sys.modules, "psutil", psutil)
    monkeypatch.setattr(device, "sys", SimpleNamespace(platform=system))
    assert device.usable_cores() == 6
