"""The cost of reading data: a large CSV file, large photos, and later epochs with and without the feature cache."""

import tempfile
from pathlib import Path

from bench.jobs import call, run, write_data
from bench.pretrained import MODELS
from bench.worker import seconds_of


def photo_epochs(folder: Path) -> str:
    import fei

    photos = fei.data.image_folder(folder, 224, resize=256)
    first, second = (seconds_of(lambda: list(photos)) for _ in range(2))
    return f"{photos.rows} photos take {first:.1f} s in the first epoch, and {second:.2f} s in the second"


def frozen_epochs(folder: Path) -> str:
    import fei
    from fei import sym

    tuning = MODELS["minilm"]
    net = fei.load_pretrained(tuning.name)
    texts = fei.data.texts(folder / "train.jsonl", "text", "topic", tokenizer=net, max_length=tuning.max_length)
    pooled = net.outputs["pooled"]
    logits = sym.fully_connected(pooled, tuning.classes, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))

    def fit(**options: int) -> float:
        module = fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params, fixed=pooled)
        options |= {"epochs": 5, "progress": False}
        return seconds_of(lambda: module.fit_dataset(texts, optimizer=fei.optim.AdamW(1e-2), **options))

    plain, cached = [(fit(cache_bytes=0), fit()) for _ in range(2)][-1]  # the first pair compiles the kernels
    return f"five epochs of a head take {cached:.1f} s with the feature cache, and {plain:.1f} s without"


def report() -> None:
    """Print the figures. Each comes from a new process."""
    with tempfile.TemporaryDirectory() as scratch:
        write_data("write_table", folder := Path(scratch))
        print(f"the table has {(folder / 'table.csv').stat().st_size / 1e6:.0f} MB")
        readers = {
            "fei.data.csv": ("-c", "import fei; fei.data.csv('table.csv', 'label')"),
            "fei init": ("-m", "fei", "init", "table.csv", "--label", "label"),
        }
        for name, arguments in readers.items():
            seconds, peak, _ = run(*arguments, cwd=folder)
            print(f"{name} takes {seconds:.0f} s and {peak:.0f} MiB", flush=True)
        write_data("write_photos", folder, (2000, 1500))
        print(call("reading", "photo_epochs", folder / "train"), flush=True)
        write_data("write_texts", folder)
        print(call("reading", "frozen_epochs", folder))
