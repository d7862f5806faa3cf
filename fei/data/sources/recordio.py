"""MXNet's RecordIO: records of bytes, stored as chunks that each start with a magic number, a flag and a length."""

import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Batch, Indices
from fei.data.dataset import SOURCES, Dataset, normalized
from fei.data.io.errors import reading
from fei.data.io.image import decode_pixels
from fei.data.io.image_loader import ImageLoader, image_settings
from fei.data.io.text import read_text
from fei.data.sources.common import Like, absolute_path, preprocessing_of
from fei.errors import DataError
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords

_MAGIC = struct.pack("<I", 0xCED7230A)
_COMPLETE, _FIRST, _MIDDLE, _LAST = range(4)
_IMAGE_HEADER = struct.Struct("<IfQQ")


class RecordFile:
    """The records of a RecordIO file, as a sequence of bytes. Opening it checks that no record is truncated.

    Args:
        path: The .rec file. If an .idx file is beside it, `keys` maps each of its keys to a position.

    Example:
        >>> import pathlib, struct
        >>> _ = pathlib.Path("a.rec").write_bytes(struct.pack("<II4s", 0xCED7230A, 4, b"data"))
        >>> list(fei.data.RecordFile("a.rec"))
        [b'data']
    """

    def __init__(self, path: str | Path) -> None:
        self.path = absolute_path(path)
        self._offsets = array("q")
        with reading(self.path, "RecordIO"), self.path.open("rb") as file:
            self._size = self.path.stat().st_size
            while file.tell() < self._size:
                self._offsets.append(file.tell())
                self._chunks(file)
        index = self.path.with_suffix(".idx")
        self.keys = self._read_index(index) if index.is_file() else {}

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[bytes]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> bytes:
        offset, pieces = self._offsets[position], []
        with reading(self.path, "RecordIO"), self.path.open("rb") as file:
            file.seek(offset)
            for start, length in self._chunks(file):
                file.seek(start)
                pieces.append(file.read(length))
                if len(pieces[-1]) < length:
                    raise ValueError("it has become shorter since it was opened")
        # The writer splits a record at each occurrence of the magic number, and omits those bytes.
        return _MAGIC.join(pieces)

    def _chunks(self, file: IO[bytes]) -> list[tuple[int, int]]:
        """Seek past one record, and return the offset and length of each of its chunks."""
        chunks: list[tuple[int, int]] = []
        while True:
            offset, header = file.tell(), file.read(8)
            if len(header) < 8:
                raise ValueError(f"it is cut short, in the record at byte {offset:,}")
            flag, length = divmod(int.from_bytes(header[4:], "little"), 1 << 29)
            if header[:4] != _MAGIC or flag not in ((_MIDDLE, _LAST) if chunks else (_COMPLETE, _FIRST)):
                raise ValueError(f"there is no valid record at byte {offset:,}")
            end = offset + 8 + length + -length % 4
            if end > self._size:
                raise ValueError(f"the record at byte {offset:,} claims {length:,} bytes, which is past the end")
            chunks.append((offset + 8, length))
            file.seek(end)
            if flag in (_COMPLETE, _LAST):
                return chunks

    def _read_index(self, index: Path) -> dict[int | str, int]:
        positions = {str(offset): position for position, offset in enumerate(self._offsets)}
        keys: dict[int | str, int] = {}
        for number, line in enumerate(read_text(index).split("\n"), 1):
            if not line.strip():
                continue
            key, _, offset = line.strip().rpartition("\t")
            # This also detects a .rec file that was truncated between two records.
            if not key or offset not in positions:
                raise DataError(
                    f"line {number} of {index} points to no record of {self.path.name}: {line!r:.80}. "
                    "One of the two is cut short or damaged. The .rec file can be read without its index."
                )
            keys[int(key) if key.removeprefix("-").isdecimal() else key] = positions[offset]
        return keys


class ImageRecord(NamedTuple):
    """An unpacked image record: its label (a scalar or a vector), its two ids and its encoded image."""

    label: NDArray[np.float32]
    ids: tuple[int, int]
    image: bytes


@suggests_keywords
def unpack_record(record: bytes, name: str = "the record") -> ImageRecord:
    """Split an MXNet image record into `label`, `ids` and the encoded `image`.

    Args:
        record: One record of a `RecordFile`.
        name: The record's name in error messages.

    Example:
        >>> import struct
        >>> fei.data.unpack_record(struct.pack("<IfQQ", 0, 3.0, 7, 0) + b"jpeg")
        ImageRecord(label=array(3., dtype=float32), ids=(7, 0), image=b'jpeg')
    """
    advice = "If the records are not images, read them with fei.data.RecordFile."
    if len(record) < _IMAGE_HEADER.size:
        raise DataError(f"{name} is too short for an image header. {advice}")
    count, label, first_id, second_id = _IMAGE_HEADER.unpack_from(record)
    end = _IMAGE_HEADER.size + 4 * count
    if end > len(record):
        raise DataError(f"{name} claims {count:,} labels, but has only {len(record):,} bytes. {advice}")
    labels = np.frombuffer(record[_IMAGE_HEADER.size : end], "<f4") if count else label
    return ImageRecord(np.array(labels, np.float32), (first_id, second_id), record[end:])


@SOURCES.register("recordio")
def recordio(
    path: str | Path,
    size: int | tuple[int, int] | None = None,
    *,
    channels: int | None = None,
    label_width: int | None = None,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """A dataset of the images in an MXNet RecordIO file.

    Args:
        path: The .rec file.
        size, channels: As for `image_folder`.
        label_width: The number of leading labels to keep. By default, all records must have equally many.
        like: A pretrained net, a dataset or its `preprocessing`, whose settings for images are used.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, channels, height, width) in [0, 1], and "label", float32 (N,) or
        (N, label_width).

    Example:
        >>> import pathlib, struct
        >>> record = struct.pack("<IfQQ", 0, 3.0, 0, 0) + b"P5 1 1 255 x"  # label 3, and a one-pixel PGM image
        >>> _ = pathlib.Path("a.rec").write_bytes(struct.pack("<II", 0xCED7230A, len(record)) + record)
        >>> batch = next(fei.data.recordio("a.rec", size=4).batches())
        >>> batch["data"].shape, batch["label"].tolist()
        ((1, 3, 4, 4), [3.0])
    """
    images = ImageRecords(RecordFile(path), preprocessing_of(like), size, channels, label_width)
    return normalized(images).rebatch(batch_size, shuffle=shuffle, seed=seed)


class ImageRecords(Dataset):
    """A dataset of image records, decoded one batch at a time. Pixels are in [0, 1]."""

    ahead = 2

    def __init__(
        self,
        records: RecordFile,
        like: dict[str, Any],
        size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        label_width: int | None = None,
        labelled: bool = True,
    ) -> None:
        if not len(records):
            raise DataError(f"{records.path} holds no records.")
        super().__init__(len(records))
        self._records, self._labelled, self._cuts_labels = records, labelled, label_width is not None
        first = unpack_record(records[0], self._name(0))
        self._width = first.label.size if label_width is None else check_int(label_width, "label_width", minimum=1)
        given = {"size": size, "channels": channels}
        settings = image_settings(given, like, lambda: decode_pixels(first.image, self._name(0)))
        self._loader = ImageLoader(settings, keeps=labelled)
        self.preprocessing = {"source": "recordio", **settings}

    def read(self, indices: Indices) -> Batch:
        images, labels = [], []
        for index in indices:
            label, _, image = unpack_record(self._records[index], self._name(index))
            images.append((image, self._name(index)))
            if self._labelled:
                labels.append(self._label(label.ravel(), index))
        return {"data": self._loader.load(images)} | ({"label": np.array(labels)} if self._labelled else {})

    def _label(self, label: NDArray[np.float32], index: int) -> Any:
        if label.size < self._width or (label.size > self._width and not self._cuts_labels):
            raise DataError(
                f"{self._name(index)} has {label.size} labels, not {self._width}. "
                "Set label_width to keep the first few of each record."
            )
        return label[0] if self._width == 1 else label[: self._width]

    def _name(self, index: int) -> str:
        return f"record {index} of {self._records.path}"
