"""Fine-tune a sentence encoder from its ONNX file, with no PyTorch, and export the result.

Needs `pip install huggingface_hub tokenizers`. It downloads Xenova/all-MiniLM-L6-v2 (90 MB) once.
"""

import itertools
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fei
from fei import sym

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CLASSES = {
    "complaint": ["was awful", "broke on the first day", "is a waste of money", "let me down", "never worked"],
    "praise": ["was wonderful", "works like a charm", "is worth every penny", "made my day", "never failed me"],
}
THINGS = ["The kettle", "This phone", "My new bike", "The printer", "Their app", "That lamp", "The tent", "Our oven"]
UNSEEN = {"I regret buying these shoes.": 0, "What a fantastic camera!": 1, "It fell apart.": 0, "I love it.": 1}


def classifier(path: str, classes: int) -> fei.Module:
    """The encoder, its tokens averaged, and a new head. The embeddings stay as they are."""
    net = fei.load_onnx(path)
    mask = sym.expand_dims(net.outputs.get_internals()["attention_mask"], 2)
    pooled = sym.sum(net.outputs["last_hidden_state"] * mask, 1) / sym.sum(mask, 1)
    head = sym.variable("head.weight", lr_mult=30)
    logits = sym.fully_connected(pooled, classes, weight=head, name="logits")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params, fixed=["embeddings.*"])


def encode(tokenizer: Tokenizer, examples: dict[str, int]) -> dict[str, np.ndarray]:
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0 on
    rows = encoder.encode_batch(list(examples))
    longest = max(sum(row.attention_mask) for row in rows)  # the tokenizer pads to 128
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    arrays = {name: np.array([getattr(row, field)[:longest] for row in rows]) for name, field in fields.items()}
    return arrays | {"label": np.array(list(examples.values()))}


def main() -> None:
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    sentences = {
        f"{thing} {verdict}.": label
        for label, verdicts in enumerate(CLASSES.values())
        for thing, verdict in itertools.product(THINGS, verdicts)
    }
    train = fei.data.ArrayDataset(encode(tokenizer, sentences), batch_size=16, shuffle=True)
    optimizer = fei.optim.AdamW(5e-5)

    started = time.perf_counter()
    module = classifier(path, len(CLASSES))
    module.train_step(next(iter(train)), optimizer)
    print(f"loaded, and took the first step, in {time.perf_counter() - started:.1f} s")

    module.fit_dataset(train, [encode(tokenizer, UNSEEN)], optimizer=optimizer, metrics=["accuracy"], epochs=3)
    module.export_onnx("sentiment.onnx")
    print("wrote sentiment.onnx")


if __name__ == "__main__":
    main()
