import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from fei.data import read_idx
from fei.errors import DataError

CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def header(code, shape):
    return struct.pack(f">4B{len(shape)}I", 0, 0, code, len(shape), *shape)


def encode(array):
    return header(CODES[array.dtype.name], array.shape) + array.astype(array.dtype.newbyteorder(">")).tobytes()


def random_array(rng):
    shape = rng.integers(1, 5, size=rng.integers(1, 4))
    return rng.uniform(0, 127, shape).astype(rng.choice(list(CODES)))


@pytest.fixture(params=[bytes, lambda content: gzip.compress(content, mtime=0)], ids=["plain", "gzip"])
def pack(request):
    return request.param


@pytest.fixture
def read(tmp_path):
    def read(content, name="values"):
        (tmp_path / name).write_bytes(content)
        return read_idx(tmp_path / name)

    return read


@pytest.mark.parametrize("name", ["values", "values.gz"])
def test_a_file_spelt_out_is_read_whatever_its_name(read, pack, name):
    content = bytes.fromhex("00000b02 00000001 00000002 0102 fffe")
    assert read(pack(content), name).tolist() == [[258, -2]]


def test_random_arrays_come_back_unchanged(read, pack):
    rng = np.random.default_rng(0)
    large = rng.integers(256, size=(700, 999), dtype=np.uint8)
    for array in [large, *(random_array(rng) for _ in range(50))]:
        np.testing.assert_array_equal(read(pack(encode(array))), array, strict=True)


def test_every_truncation_is_refused(read, pack):
    content = pack(encode(np.arange(12, dtype=np.int16).reshape(3, 4)))
    for length in range(len(content)):
        with pytest.raises(DataError, match=r"cannot read .*values"):
            read(content[:length])


def test_random_damage_is_refused_or_read_faithfully(read, pack):
    rng = np.random.default_rng(1)
    for _ in range(400):
        original = encode(random_array(rng))
        damaged = bytearray(pack(original))
        for position in rng.integers(len(damaged), size=rng.integers(1, 4)):
            damaged[position] = rng.integers(256)
        try:
            array = read(damaged)
        except DataError:
            continue
        # A plain file has no checksum, so a changed value is a valid file. In gzip it must be noticed.
        assert encode(array) == (damaged if pack is bytes else original)


@pytest.mark.parametrize("shape", [(8_000_001,), (60_000, 280, 280), (2**32 - 1,) * 8])
def test_a_header_that_claims_too_much_allocates_little(tmp_path, pack, shape):
    (tmp_path / "values").write_bytes(pack(header(8, shape) + bytes(8_000_000)))
    tracemalloc.start()
    with pytest.raises(DataError, match="holds only 8,000,000"):
        read_idx(tmp_path / "values")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "no IDX header"),
        (header(10, (1,)) + b"x", "no IDX header"),
        (header(8, ()) + b"x", "no IDX header"),
        (header(8, (1,) * 200) + b"x", "no IDX header"),
        (header(8, (0, 2**32 - 1)), "empty shape"),
        (header(8, (2,)) + b"xyz", "holds more"),
    ],
    ids=["html", "type", "rank 0", "rank 200", "empty", "too long"],
)
def test_the_message_says_what_is_wrong(read, pack, content, message):
    with pytest.raises(DataError, match=message):
        read(pack(content))


def test_a_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"absent.*No such file"):
        read_idx(tmp_path / "absent")
