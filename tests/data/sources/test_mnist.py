"""Finding, downloading and reading the MNIST family. Every download goes to a server on loopback."""

import dataclasses
import gzip
import hashlib
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from fei.data import SOURCES, fashion_mnist, mnist
from fei.data.sources import mnist as mnist_module
from fei.errors import DataError

IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
PUBLISHED_LABELS = [4, 5, 6]
DEBIAN_FOLDER = mnist_module.FASHION_MNIST.system_folder


def idx_files(labels, side=28):
    """A test split in which every pixel of image i is 51 × i."""
    pixels = b"".join(bytes([51 * i]) * side**2 for i in range(len(labels)))
    return {
        IMAGES: struct.pack(">4I", 0x803, len(labels), side, side) + pixels,
        LABELS: struct.pack(">2I", 0x801, len(labels)) + bytes(labels),
    }


def write(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def labels_of(dataset):
    return [label for batch in dataset for label in batch["label"].tolist()]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in self.server.files:
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.files[self.path])


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Stands in for both hosts, with an empty cache and no system package."""
    packed = {name: gzip.compress(content) for name, content in idx_files(PUBLISHED_LABELS).items()}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in packed.items()}
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {f"/{name}.gz": content for name, content in packed.items()}
        server.requests = []
        url = f"http://127.0.0.1:{server.server_port}"
        for constant, folder in [("MNIST", None), ("FASHION_MNIST", tmp_path / "system")]:
            origin = getattr(mnist_module, constant)
            local = dataclasses.replace(origin, url=url, checksums=checksums, system_folder=folder)
            monkeypatch.setattr(mnist_module, constant, local)
        monkeypatch.setenv("FEI_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("source", ["mnist", "fashion_mnist"])
@pytest.mark.parametrize("spelling", ["-idx{}", "-idx{}.gz", ".idx{}"])
def test_a_given_folder(tmp_path, source, spelling):
    files = {}
    for name, content in idx_files([7, 0, 9]).items():
        stem, ending = name.split("-idx")
        files[stem + spelling.format(ending)] = gzip.compress(content) if spelling.endswith(".gz") else content
    (batch,) = SOURCES.build(source, {"split": "test", "path": str(write(tmp_path / "mine", files))})
    expected = np.float32([0, 0.2, 0.4]).repeat(28 * 28).reshape(3, 1, 28, 28)
    np.testing.assert_array_equal(batch["data"], expected, strict=True)
    np.testing.assert_array_equal(batch["label"], np.int64([7, 0, 9]), strict=True)


def test_a_given_folder_comes_before_the_system_package_and_that_before_a_download(tmp_path, server):
    write(tmp_path / "system", idx_files([1]))
    assert labels_of(fashion_mnist("test", path=write(tmp_path / "mine", idx_files([2])))) == [2]
    assert labels_of(fashion_mnist("test")) == [1]
    assert server.requests == []


def test_a_wrong_folder_is_an_error_and_no_reason_to_download(tmp_path, server):
    with pytest.raises(DataError, match=f"neither {IMAGES}.*misspelt"):
        mnist("test", path=tmp_path / "misspelt")
    assert server.requests == []


def test_each_dataset_is_downloaded_once_into_its_own_folder(server):
    for source in (mnist, fashion_mnist, mnist, fashion_mnist):
        assert labels_of(source("test")) == PUBLISHED_LABELS
    assert server.requests == [f"/{IMAGES}.gz", f"/{LABELS}.gz"] * 2


def test_a_damaged_cache_is_repaired(tmp_path):
    mnist("test")
    (tmp_path / "cache/datasets/mnist" / f"{LABELS}.gz").write_bytes(b"damaged")
    assert labels_of(mnist("test")) == PUBLISHED_LABELS


def test_a_download_with_the_wrong_checksum_is_not_kept(tmp_path, server):
    server.files[f"/{IMAGES}.gz"] = gzip.compress(idx_files([0])[IMAGES])
    with pytest.raises(DataError, match="checksum"):
        mnist("test")
    assert not any((tmp_path / "cache/datasets/mnist").iterdir())


def test_a_failed_download_says_what_to_do(server):
    server.files.clear()
    with pytest.raises(DataError, match=r"(?s)404.*`path`"):
        mnist("test")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (idx_files([1, 2], side=8), "28×28"),
        (idx_files([1, 2]) | {LABELS: idx_files([1])[LABELS]}, "each of the 2 images"),
    ],
)
def test_files_of_another_shape(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        mnist("test", path=write(tmp_path / "mine", files))


@pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist package")
def test_the_real_fashion_mnist(tmp_path):
    (tmp_path / "system").symlink_to(DEBIAN_FOLDER)
    (batch,) = fashion_mnist("test", batch_size=10_000)
    assert batch["label"][:10].tolist() == [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]
    assert np.bincount(batch["label"]).tolist() == [1000] * 10
    # From `zcat t10k-images-idx3-ubyte.gz | tail -c +17 | sha256sum`.
    digest = hashlib.sha256(np.rint(batch["data"] * 255).astype(np.uint8)).hexdigest()
    assert digest == "c867c93ff95360594e8ec3287995350b824dd110b11595c0e13d5423f621867a"
    assert fashion_mnist().rows == 60_000
