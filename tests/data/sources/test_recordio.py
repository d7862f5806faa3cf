import io
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fei import data
from fei.errors import DataError

CASES = Path(__file__).parents[4] / "shared/cases/recordio"
MAGIC = struct.pack("<I", 0xCED7230A)


def chunk(payload, flag=0):
    return MAGIC + struct.pack("<I", flag << 29 | len(payload)) + payload + bytes(-len(payload) % 4)


def image_record(label):
    image = io.BytesIO()
    Image.new("RGB", (3, 2), (label, 0, 255)).save(image, "png")
    return struct.pack("<IfQQ", 0, label, 0, 0) + image.getvalue()


@pytest.mark.skipif(not CASES.is_dir(), reason="the files written by MXNet are not here")
def test_a_file_written_by_mxnet():
    records, expected = data.RecordFile(CASES / "images.rec"), np.load(CASES / "expected.npz")
    assert list(records.keys) == expected["keys"].tolist()
    for key, position in records.keys.items():
        assert records[position] == expected[f"payload/{key}"].tobytes()
        label, ids, _ = data.unpack_record(records[position])
        np.testing.assert_array_equal(label, expected[f"label/{key}"], strict=True)
        assert list(ids) == expected[f"id/{key}"].tolist()
        pixels = np.atleast_3d(expected[f"pixels/{key}"]).transpose(2, 0, 1)
        images = data.recordio(records.path, pixels.shape[1:], channels=len(pixels), label_width=1)
        np.testing.assert_allclose(images.read(np.array([position]))["data"][0], pixels / 255, atol=1e-6)
    with pytest.raises(DataError, match="label_width"):
        list(data.recordio(records.path))


def test_a_record_in_pieces(tmp_path):
    (tmp_path / "a.rec").write_bytes(chunk(b"abcd", 1) + chunk(b"", 2) + chunk(b"e", 3) + chunk(b""))
    assert list(data.RecordFile(tmp_path / "a.rec")) == [b"abcd" + MAGIC * 2 + b"e", b""]


def test_every_cut_is_noticed(tmp_path):
    content = chunk(b"abcd", 1) + chunk(b"e", 3) + chunk(b"fg")
    (tmp_path / "a.idx").write_text("0\t0\n1\t24\n")
    for length in range(len(content)):
        (tmp_path / "a.rec").write_bytes(content[:length])
        with pytest.raises(DataError, match=r"a\.rec"):
            data.RecordFile(tmp_path / "a.rec")


def test_damaged_records_are_read_or_refused_with_little_memory(tmp_path):
    original = b"".join(chunk(image_record(label)) for label in (51, 102))
    path, rng, refused = tmp_path / "a.rec", np.random.default_rng(0), 0
    path.write_bytes(original)
    (batch,) = data.recordio(path)
    assert batch["label"].tolist() == [51, 102]
    np.testing.assert_allclose(batch["data"][:, :, 0, 0], [[0.2, 0, 1], [0.4, 0, 1]], rtol=1e-6)
    tracemalloc.start()
    for position in range(len(original)):
        damaged = bytearray(original)
        damaged[position] ^= int(rng.integers(1, 256))
        path.write_bytes(damaged)
        try:
            assert [batch["data"].shape for batch in data.recordio(path)] == [(2, 3, 2, 3)]
        except DataError as error:
            assert "a.rec" in str(error)
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 50 and peak < 2_000_000
