"""Teach a small chat model to turn requests into commands for a smart home, with LoRA on int4 weights.

The model is downloaded on the first run. Its answers to requests that it never trained on are shown before and after.
"""

import itertools
import json
import random
import tempfile
from pathlib import Path

import fei
from fei import sym

ROOMS = ["kitchen", "bedroom", "garage", "office", "hall", "attic", "cellar", "porch"]
DEVICES = ["lamp", "fan", "heater", "radio"]
REQUESTS = {
    "on": ["Turn on the {device} in the {room}.", "Could you start the {room} {device}?"],
    "off": ["Switch the {room} {device} off.", "Please stop the {device} in the {room}."],
}


def make_rows() -> list[dict[str, str]]:
    rows = [
        {"prompt": request.format(room=room, device=device), "completion": f"{room}.{device}={state}"}
        for room, device, state in itertools.product(ROOMS, DEVICES, REQUESTS)
        for request in REQUESTS[state]
    ]
    random.Random(0).shuffle(rows)
    return rows


def show_answers(title: str, module: fei.Module, rows: list[dict[str, str]]) -> list[str]:
    print(title)
    answers = []
    for row in rows:
        answers.append(fei.generate(module, [{"role": "user", "content": row["prompt"]}], max_tokens=24))
        print(f"  {row['prompt']:46} {answers[-1]!r}")
    return answers


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", lr: float = 2e-3) -> tuple[list[str], list[str]]:
    # The weights stay frozen, in four bits each. Only the adapters train.
    net = fei.lora(fei.load_pretrained(name, weights="int4"), rank=8, alpha=16)
    logits = net.outputs["logits"]
    # The label is the next token where the assistant speaks, and -1 elsewhere.
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"), ignore_label=-1)
    module = fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params)

    rows = make_rows()
    unseen, rows = rows[:4], rows[4:]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        path.write_text("\n".join(map(json.dumps, rows)))
        chats = fei.data.chats(path, tokenizer=net, batch_size=4, shuffle=True)

    before = show_answers("Before:", module, unseen)
    module.fit_dataset(chats, optimizer=fei.optim.Adam(lr, clip_norm=1), epochs=1)
    return before, show_answers("After:", module, unseen)


if __name__ == "__main__":
    main()
