import base64
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from PIL import Image

import fei
from fei import sym
from fei.errors import BackendError
from fei.viz.rendering import Drawing
from tests import tiny_models

MARKUP = "<script>alert(1)</script>"
CONFIG = """\
data: {train: %s, val: 0.4}
model: {layers: [flatten, {fully_connected: {units: 2, name: fc}}], loss: softmax_cross_entropy}
train: {optimizer: {adam: {lr: 0.1}}, epochs: 3}
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())

    def after(self, heading):
        return self.texts[self.texts.index(heading) + 1 :]


def test_a_table_with_markup_in_its_text(cli):
    random = np.random.default_rng(0)
    rows = [
        f"{random.normal():.2f},{row % 2 + random.normal(0, 0.1):.2f},<i>,{[MARKUP, 'b'][row % 2]}" for row in range(99)
    ]
    rows[::7] = [f"0.5,1.05,<i>,{MARKUP}"] * 15  # labelled wrongly
    Path("t.csv").write_text("\n".join(["noise,<u>signal,tag,label", *rows]))
    Path("t.yaml").write_text(CONFIG % "{csv: {path: t.csv, label: label, ignore: noise}}")
    assert cli("train", "t.yaml", "-o", "run").code == 0
    assert cli("report", "run").out == f"wrote {Path('run/report.html')}\n"
    page = Page("run/report.html")
    assert not {"script", "i", "u", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(attrs["src"].startswith("data:") for _, attrs in page.tags if "src" in attrs)
    assert {"Scores", "Curves", "Model", "Config"} < set(page.texts)

    place, label, _, *cells = page.after("Worst mistakes")[5:11]
    assert [*cells, label] == rows[int(place.removeprefix("line ")) - 2].split(",") == ["0.5", "1.05", "<i>", MARKUP]
    signal, rise, _, constant, no_rise = page.after("Importance of the columns")[3:8]
    assert (signal, constant, no_rise) == ("<u>signal", "tag", "0") and float(rise) > 0.1


def test_mistaken_images_are_embedded(cli, write_images, monkeypatch):
    def fail(*_):
        raise BackendError("Graphviz could not draw this.")

    write_images(Path("photos"))
    for number in range(5):  # light pictures among the dark ones
        Image.new("L", (10, 8), 250).save(f"photos/dark/wrong{number}.png")
    Path("t.yaml").write_text(CONFIG % "{image_folder: {path: photos, mean: 0.5, std: 0.2}}")
    assert cli("train", "t.yaml", "-o", "run").code == 0
    monkeypatch.setattr(Drawing, "pipe", fail)
    assert "no drawing" in cli("report", "run", "-o", "page.html").err
    pictures = [attrs for tag, attrs in Page("page.html").tags if tag == "img"]
    assert pictures
    for attrs in pictures:
        shown = Image.open(io.BytesIO(base64.b64decode(re.sub(".*,", "", attrs["src"]))))
        np.testing.assert_array_equal(shown, Image.open(Path("photos", attrs["alt"])).convert("RGB"))


def test_mistaken_texts_are_shown(cli):
    tiny_models.write("bert", Path("bert"))
    Path("t.csv").write_text("review,mood\n" + "good film,up\n" * 8 + "good film,up\nvery <b>bad</b>,down\n" * 2)
    Path("v.csv").write_text("review,mood\ngood film,up\n\ngood <b>film,up\ngood <b>film,down\n")
    assert cli("init", "t.csv", "--label", "mood", "--from", "bert").code == 0
    assert "By class" in cli("train", "t.yaml", "data.val={texts: {path: v.csv}}", "train.epochs=1", "-o", "run").out
    assert cli("report", "run").code == 0
    assert "good <b>film" in Page("run/report.html").after("Worst mistakes")


def test_importance_is_measured_through_the_transforms(cli, flowers):
    cli("train", flowers / "flowers.yaml", "data.transforms=[{normalize: {mean: 1, std: 0.2}}]", "-o", "run")
    assert cli("report", "run").code == 0
    method, _, _, first, *_ = Page("run/report.html").after("Importance of the columns")
    assert f"from {json.loads(cli('eval', 'run', '--json').out)['loss']:.4g}," in method and first == "length"


def test_report_refuses_what_is_not_a_run(cli, flowers):
    Path("model.fei").write_bytes((flowers / "run/last.fei").read_bytes())
    assert "is not a run" in cli("report", "model.fei").err
    assert "would be lost" in cli("report", flowers / "run", "-o", flowers / "run/config.yaml").err


def test_a_run_from_python(cli, flowers):
    table = flowers / "flowers.csv"
    train, val = fei.data.csv(table, "species", ignore="id").split(0.25)
    scores = sym.fully_connected(sym.variable("data"), 3)
    module = fei.Module(
        scores, sym.softmax_cross_entropy(scores, sym.variable("label")), data={"data": (None, 3)}, labels=["label"]
    )
    history = module.fit_dataset(train, val, optimizer=fei.optim.Adam(0.1), epochs=2, run_dir="run", progress=False)
    assert "fei report run FILE" in cli("report", "run").err
    page = Page("run/report.html")
    assert page.after("val_loss")[0] == f"{history[-1]['val_loss']:.6g}" and {"Curves", "Model"} < set(page.texts)

    assert cli("report", "run", table, "separator=,").code == 0
    page = Page("run/report.html")
    assert page.after("loss")[0] == f"{json.loads(cli('eval', 'run', table, '--json').out)['loss']:.6g}"
    assert {"Worst mistakes", "Importance of the columns"} < set(page.texts) and "Config" not in page.texts
    assert "would be lost" in cli("report", "run", table, "-o", table).err
