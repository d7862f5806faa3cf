"""The compiler, its cache and the custom op, above all when something is broken."""

import errno
import graphlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fei
from fei.backend.cpu import jit, toolchain
from fei.backend.cpu.fusion.op_table import C_TEMPLATES
from fei.backend.cpu.kernel import Kernel
from fei.errors import BackendError
from fei.ops.nn.activation import Relu
from tests.backend.cpu.kernel_runner import run

ONE = np.ones(1, np.float32)


def constant(value):
    return Kernel(f"give_{value}", (), ((),), f"void give_{value}(Call *call) {{ *call->out[0] = {value}; }}")


def check(*values):
    jit.addresses(map(constant, values))
    assert [run(constant(value), ONE)[0] for value in values] == list(values)


def relu():
    return fei.bind({"y": fei.sym.relu(fei.sym.variable("x"))}, data={"x": (2,)}).forward({"x": [-1, 2]})["y"].tolist()


def start_relu(environment=(), setup="", **options):
    """Runs `relu` in a process that prints its result."""
    program = f"from tests.backend.cpu.test_jit import *\n{setup}\nprint(relu())"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[3],
        env=os.environ | dict(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )


def restart():
    """Forgets what was loaded, as a new process would."""
    jit._find_compiler.cache_clear()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("FEI_KERNELS", raising=False)
    monkeypatch.setenv("FEI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "_warned", False)
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def launches(cache, monkeypatch):
    """The text given to each compiler that is started on kernels."""
    texts, original = [], subprocess.run

    def record(command, **options):
        if jit.RUNTIME_FILE not in options["input"]:
            texts.append(options["input"])
        return original(command, **options)

    monkeypatch.setattr(subprocess, "run", record)
    return texts


def test_a_warm_start_compiles_nothing_however_the_kernels_were_grouped(launches):
    check(1, 2)
    check(2, 3)
    assert sum("give_2" in text for text in launches) == 1
    launches.clear()
    restart()
    check(3, 1)
    assert not launches


def test_other_flags_compile_again(launches, monkeypatch):
    jit.addresses([constant(1)])
    monkeypatch.setenv("FEI_CFLAGS", os.environ.get("FEI_CFLAGS", "") + " -O1")
    jit.addresses([constant(1)])
    assert len(launches) == 2


def test_editing_a_header_in_a_subfolder_compiles_again(cache, tmp_path, monkeypatch):
    copy = shutil.copytree(jit.SOURCES, tmp_path / "csrc")
    monkeypatch.setattr(jit, "SOURCES", copy)
    monkeypatch.setattr(toolchain, "SOURCES", copy)
    kernel = Kernel("give_answer", (), ((),), "void give_answer(Call *call) { *call->out[0] = ANSWER; }")
    header = jit.SOURCES / "simd" / "vector.h"
    text = header.read_text()
    for answer in (1, 2):
        header.write_text(f"{text}#define ANSWER {answer}\n")
        restart()
        assert run(kernel, ONE)[0] == answer


def test_the_table_lists_every_kernel_under_its_file():
    entry_point = re.compile(r"^(?:void |DEFINE_KERNEL\()(\w+)(?:\(Call \*call\)|,)", re.MULTILINE)
    defined = {}
    for path in jit.SOURCES.rglob("*.c"):
        command = ["cc", "-MM", f"-I{jit.SOURCES}", path]
        files = re.findall(r"\S+\.[ch]\b", subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        if names := {name for file in files for name in entry_point.findall(Path(file).read_text("utf-8"))}:
            defined[path.relative_to(jit.SOURCES).as_posix()] = names
    assert defined == {file: set(names) for file, names in jit.KERNEL_FILES.items()}


def test_the_folders_of_c_sources_include_each_other_one_way():
    folders = graphlib.TopologicalSorter()
    for path in jit.SOURCES.glob("*/*.[ch]"):
        included = set(re.findall(r'#include "(\w+)/', path.read_text("utf-8")))
        folders.add(path.parent.name, *included - {path.parent.name})
    assert next(folders.static_order()) == "runtime"  # a cycle raises


@pytest.mark.parametrize("pattern", ["*.so", "*"])
def test_a_corrupt_cache_is_rebuilt(cache, launches, tmp_path, monkeypatch, pattern):
    check(1)
    damaged = shutil.copytree(cache, tmp_path / "damaged" / "kernels")
    for path in damaged.glob(pattern):
        path.write_bytes(path.read_bytes()[:1000] + b"\xff")
    monkeypatch.setenv("FEI_CACHE_DIR", str(damaged.parent))
    check(1)
    launches.clear()
    restart()
    check(1)
    assert not launches


def test_a_cache_that_cannot_be_written_is_skipped(cache):
    cache.parent.write_text("a file, where a folder should be")
    check(1)


def test_a_read_only_cache_serves_what_it_has(cache, launches, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    check(1)
    restart()
    launches.clear()
    monkeypatch.setattr(tempfile, "mkstemp", refuse)  # permissions would not stop root
    monkeypatch.setattr(os, "utime", refuse)
    check(1, 2)
    assert ["give_1" in text for text in launches] == [False]


def test_a_cache_that_others_can_write_is_not_trusted(cache, launches):
    jit.addresses([constant(1)])
    assert cache.stat().st_mode & 0o777 == 0o700
    cache.chmod(0o777)
    restart()
    jit.addresses([constant(1)])
    assert len(launches) == 2


def test_the_cache_is_bounded_and_loaded_code_outlives_it(cache, monkeypatch):
    monkeypatch.setattr(jit, "CACHE_BYTES", 40_000)
    for value in range(5):
        check(value)
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) <= 40_000
    shutil.rmtree(cache)
    check(0, 4)


def test_processes_and_threads_compile_at_once(cache, pytestconfig):
    program = "from tests.backend.cpu.test_jit import check; check(*range(9))"
    children = [subprocess.Popen([sys.executable, "-c", program], cwd=pytestconfig.rootpath) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda first: check(*range(first, first + 6)), range(3)))
    assert [child.wait() for child in children] == [0, 0]


@pytest.mark.parametrize("cc", ["no-such-compiler", "false", "true", "'unclosed"])
def test_a_missing_or_failing_compiler_warns_once(cache, monkeypatch, cc):
    monkeypatch.delenv("FEI_REQUIRE_KERNELS")
    monkeypatch.setenv("CC", cc)
    with pytest.warns(UserWarning, match="plain ONNX") as caught:
        assert not jit.available()
        assert not jit.available()
    assert len(caught) == 1


def test_in_tests_a_failing_compiler_is_an_error_in_subprocesses_too(cache, monkeypatch):
    monkeypatch.setenv("CC", "false")
    child = start_relu()
    with pytest.raises(BackendError, match="false failed"):
        relu()
    assert b"false failed" in child.communicate()[0]
    assert child.returncode == 1


def test_a_template_that_is_not_c_is_an_error_in_tests_and_a_warning_for_users(cache, monkeypatch):
    monkeypatch.setitem(C_TEMPLATES, Relu, "nonsense {0}")
    with pytest.raises(BackendError, match="nonsense"):
        relu()
    monkeypatch.delenv("FEI_REQUIRE_KERNELS")
    with pytest.warns(UserWarning, match="plain ONNX"):
        assert relu() == [0, 2]


def test_a_wrong_template_shows_on_the_tuned_path_alone(path, monkeypatch):
    monkeypatch.setitem(C_TEMPLATES, Relu, "-{0}")
    assert relu() == ([1, -2] if path == "tuned" else [0, 2])


def test_ctrl_c_does_not_stop_the_compiler(cache, tmp_path):
    script = tmp_path / "cc"
    script.write_text('#!/bin/sh\nkill -s INT -- "-$PPID"\nexec cc "$@"\n')  # as a terminal signals the whole group
    script.chmod(0o700)
    setup = "signal.signal(signal.SIGINT, lambda *_: os.write(1, b'pressed '))"  # training defers it likewise
    output = start_relu({"CC": str(script)}, setup, start_new_session=True).communicate()[0]
    assert output.startswith(b"pressed")
    assert output.endswith(b"[0.0, 2.0]\n")


def test_an_ascii_locale_compiles_and_reports_errors(cache, tmp_path):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "FEI_CACHE_DIR": str(tmp_path / "données")}
    failing = start_relu(locale | {"CC": r"""sh -c 'printf "d\303\251faut \377" >&2; exit 3'"""})
    assert start_relu(locale).communicate()[0] == b"[0.0, 2.0]\n"
    assert rb"status 3:" + b"\n" + rb"d\xe9faut" in failing.communicate()[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_compile_can_compile(cache):
    held, done = threading.Event(), threading.Event()

    def hold():
        with jit._lock:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if jit.addresses([constant(1)]) else 1)
        finally:
            os._exit(1)
    done.set()
    assert os.waitpid(child, 0)[1] == 0


def test_kernels_can_be_turned_off_quietly(cache, monkeypatch):
    assert jit.available()
    monkeypatch.setenv("FEI_KERNELS", "0")
    with warnings.catch_warnings(action="error"):
        assert not jit.available()


def test_bad_source_raises_and_leaves_the_compiler_usable(cache):
    with pytest.raises(BackendError, match="nonsense"):
        jit.addresses([Kernel("broken", (), ((),), "void broken(Call *call) { nonsense; }")])
    check(1)


def test_a_kernel_gets_many_inputs_of_any_type_scratch_and_threads():
    source = """
    typedef struct { Call *call; float *scratch; } Shared;
    static void copy_input(const void *data, int64_t index, int64_t count) {
      const Shared *shared = data;
      float tiny = *(const float *)shared->call->in[count] * 1e-10f;
      shared->scratch[index] = *(const int64_t *)shared->call->in[index] + (tiny != 0);
    }
    void test_call(Call *call) {
      Shared shared = {call, call->scratch(call, call->params[0])};
      if (!shared.scratch) return;
      call->parallel(call, copy_input, &shared, call->inputs - 1);
      for (int64_t i = 0; i < call->inputs - 1; i++) call->out[0][i] = shared.scratch[i];
      *call->out[2] = (uintptr_t)shared.scratch % 64 + call->threads;
    }"""
    inputs = [*(np.array(index, np.int64) for index in range(300)), ONE * 1e-30]
    shapes = ((3, 100), (0, 2), ())
    copied, empty, threads = run(Kernel("test_call", (1200,), shapes, source), *inputs, threads=2)
    np.testing.assert_array_equal(copied, np.arange(300).reshape(3, 100))  # so denormals were flushed in every task
    assert (empty.shape, threads) == ((0, 2), 2)
    with pytest.raises(Exception, match=r"allocate|memory"):
        run(Kernel("test_call", (1 << 60,), shapes, source), *inputs)
    assert (ONE * np.float32(1e-30) * np.float32(1e-10)).view(np.int32) != 0, "the caller's denormals stay on"


def test_files_in_the_working_directory_are_not_compiled_in_place_of_the_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "simd").mkdir()
    for name in ("all_finite.c", "simd/math.h"):
        (tmp_path / name).write_text("#error a file of the user's")
    for unit in ([jit.SOURCES / "all_finite.c"], ["void nothing(Call *call) {}"]):
        assert jit._current_compiler()._compile(unit, tmp_path / "built").exists()


@pytest.mark.parametrize("script", [None, "echo 'stdlib.h: No such file' >&2; exit 1"], ids=["missing", "broken"])
def test_without_a_working_system_compiler_the_one_from_pip_builds_the_kernels(cache, tmp_path, monkeypatch, script):
    if script:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "cc").chmod(0o700)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert relu() == [0, 2]
    assert Path(jit.toolchain().command[0]).stem == "zig"
    assert not (tmp_path / "home").exists()


def test_with_no_compiler_the_warning_says_what_to_install(cache, tmp_path, monkeypatch):
    for name in ("CC", "FEI_REQUIRE_KERNELS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.warns(UserWarning, match=r"pip install ziglang.*No C compiler was found"):
        assert relu() == [0, 2]


def test_a_process_that_compiles_exits_with_no_warning_and_no_folder_left(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    environment = {"FEI_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(temporary)}
    process = start_relu(environment, "warnings.simplefilter('error', ResourceWarning)", text=True)
    assert process.communicate()[0] == "[0.0, 2.0]\n"
    assert not list(temporary.glob("fei-*"))
