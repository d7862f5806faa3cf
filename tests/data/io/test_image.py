"""Images written byte by byte, since Pillow cannot write most of these kinds."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fei import data
from fei.errors import DataError

RAMP = np.arange(24).reshape(4, 6) / 23
BLACK_IS_ZERO, WHITE_IS_ZERO, RGB, LAB = 1, 0, 2, 8
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


@pytest.fixture
def read(tmp_path):
    def read(content, channels=1):
        (tmp_path / "a").mkdir(exist_ok=True)
        (tmp_path / "a" / "x.png").write_bytes(content)
        return next(iter(data.image_folder(tmp_path, channels=channels)))["data"][0, 0]

    return read


def tiff(pixels, bits, kind=BLACK_IS_ZERO, *, sample_format=1, order="<", packed=False, samples=1, planar=1):
    pixels = zlib.compress(pixels) if packed else pixels
    tags = {256: 6, 257: 4, 258: bits, 259: 8 if packed else 1, 262: kind, 273: 8, 277: samples, 278: 4}
    tags |= {279: len(pixels), 284: planar, 339: sample_format}
    pixels += bytes(len(pixels) % 2)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    return start + pixels + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def png(bits, colour_type, row, transparent):
    chunks = {b"IHDR": struct.pack(">IIBB3x", 2, 1, bits, colour_type), b"tRNS": transparent}
    chunks |= {b"IDAT": zlib.compress(b"\0" + row), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "brightest", "kind"),
    [
        *[(dtype, top, BLACK_IS_ZERO) for dtype, top in [("<i1", 127), ("<i2", 32767), (">u2", 65535), ("<i4", 65535)]],
        *[(dtype, top, WHITE_IS_ZERO) for dtype, top in [("<u1", 255), ("<u2", 65535), ("<f4", 1)]],
    ],
)
def test_gray_tiffs_span_black_to_white(read, dtype, brightest, kind, packed):
    stored = (RAMP * brightest).astype(dtype)
    sample_format = "uif".index(dtype[1]) + 1
    content = tiff(
        stored.tobytes(), 8 * stored.itemsize, kind, sample_format=sample_format, order=dtype[0], packed=packed
    )
    expected = stored / brightest
    np.testing.assert_allclose(read(content), 1 - expected if kind == WHITE_IS_ZERO else expected, atol=1e-6)


def test_twelve_bits(read):
    stored = (RAMP * 4095).astype(int)
    pixels = b"".join(int(left << 12 | right).to_bytes(3, "big") for left, right in stored.reshape(-1, 2))
    np.testing.assert_allclose(read(tiff(pixels, 12)), stored / 4095, atol=1e-6)


def test_lab_as_gray(read):
    middle_gray = bytes([137, 0, 0]) * 24  # a lightness of 53.6 is 0.5 in sRGB
    np.testing.assert_allclose(read(tiff(middle_gray, 8, LAB, samples=3)), 0.5, atol=0.01)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(bytes(144), 16, RGB, samples=3, planar=2), "separate planes"),
        (tiff(bytes(24), 8, WHITE_IS_ZERO, planar=2), "separate planes"),
        (tiff(bytes(96), 32, sample_format=3, order=">", packed=True), "big-endian"),
        (tiff(b"\xff" * 24, 8, sample_format=2), "not from 0 to 127"),
        (png(16, 2, bytes(12), bytes(6)), "alpha channel"),
    ],
    ids=["16-bit planes", "inverted plane", "swapped floats", "negative", "16-bit colour key"],
)
def test_kinds_that_pillow_misreads_are_refused(read, content, reason):
    with pytest.raises(DataError, match=reason):
        read(content)


@pytest.mark.parametrize(
    ("bits", "row", "key", "second"),
    [(2, b"\x60", 1, 2 / 3), (4, b"\x15", 1, 1 / 3), (8, b"\x10\x33", 16, 0.2), (16, b"\x10\0\x33\x33", 4096, 0.2)],
)
def test_a_transparent_gray_is_white_at_any_depth(read, bits, row, key, second):
    np.testing.assert_allclose(read(png(bits, 0, row, struct.pack(">H", key))), [[1, second]], atol=1e-6)


LOSSLESS = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}
TURNED = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
TEXT_FOR_A_NUMBER = struct.pack("<HHI", 282, 2, 3) + b"72\0\0"


@pytest.mark.parametrize(
    ("format", "exif", "turns"),
    [
        *[
            (name, b"II*\0\x08\0\0\0\x02\0" + TURNED + TEXT_FOR_A_NUMBER + bytes(4), -1)
            for name in ("JPEG", "PNG", "WEBP")
        ],
        *[(name, b"garbage!garbage", 0) for name in ("JPEG", "PNG", "WEBP")],
        ("TIFF", b"II*\0\x08\0\0\0\x01\0" + TURNED + bytes(4), -1),
    ],
)
def test_damaged_exif_costs_neither_the_image_nor_a_readable_orientation(read, format, exif, turns):
    image = Image.fromarray((RAMP * 255).astype(np.uint8))
    image.save(file := io.BytesIO(), format, exif=b"Exif\0\0" + exif, **LOSSLESS.get(format, {}))
    np.testing.assert_allclose(read(file.getvalue()), np.rot90(RAMP, turns), atol=0.02)
