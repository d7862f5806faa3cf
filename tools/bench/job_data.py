"""The files that the benchmark trains on, most of them made from Debian's `fortunes` and Fashion-MNIST."""

import csv
import json
import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

import fei

TOPICS = ("computers", "science", "politics", "literature", "work")


def fortunes(topic: str) -> list[str]:
    texts = Path("/usr/share/games/fortunes", topic).read_text("utf-8", "replace").split("\n%\n")
    return [" ".join(text.split()) for text in texts if text.strip()]


def write_lines(path: Path, rows: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def write_texts(folder: Path) -> None:
    """800 fortunes on five topics, and 200 to validate."""
    rng = random.Random(0)
    rows = [{"text": text, "topic": topic} for topic in TOPICS for text in rng.sample(fortunes(topic), 200)]
    rng.shuffle(rows)
    write_lines(folder / "train.jsonl", rows[:800])
    write_lines(folder / "val.jsonl", rows[800:])


def write_photos(folder: Path, size: tuple[int, int] = (320, 320)) -> None:
    """192 Fashion-MNIST pictures of four classes as JPEG files, and 48 to validate."""
    batch = next(fei.data.fashion_mnist("test").rebatch(1000).batches())
    for label in (0, 1, 7, 8):
        for number, pixels in enumerate(batch["data"][batch["label"] == label][:60]):
            (place := folder / ("train" if number < 48 else "val") / str(label)).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(np.uint8(pixels.reshape(28, 28) * 255)).resize(size).convert("RGB")
            image.save(place / f"{number}.jpg")


def write_chats(folder: Path, words: tuple[int, int] = (25, 120)) -> None:
    """64 chats, and 16 to validate. Half have a long question, and half a long answer."""
    rng = random.Random(0)
    texts = [(text, topic) for topic in TOPICS for text in fortunes(topic) if words[0] <= len(text.split()) <= words[1]]
    turns = [
        (f"What is this about? {text}", f"It is about {topic}.") if i % 2 else (f"Say something about {topic}.", text)
        for i, (text, topic) in enumerate(rng.sample(texts, 80))
    ]
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    write_lines(folder / "train.jsonl", rows[:64])
    write_lines(folder / "val.jsonl", rows[64:])


def write_table(folder: Path) -> None:
    """A million random rows, with 24 numbers at full precision and 6 categories, of which the last is the label."""
    rng = random.Random(0)
    with (folder / "table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow([*(f"x{i}" for i in range(29)), "label"])
        table.writerows([*(rng.gauss() for _ in range(24)), *rng.choices(TOPICS, k=6)] for _ in range(1_000_000))
