import io
import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

import fei
from fei import History, sym


def drawn(history, tmp_path):
    history.plot(tmp_path / "new" / "curves.svg")
    return ElementTree.parse(tmp_path / "new" / "curves.svg").getroot()


def history_of(values):
    return History({"epoch": epoch, "train_loss": value} for epoch, value in enumerate(values, 1))


def points(line):
    return np.array([pair.split(",") for pair in line.get("points").split()], float)


def test_train_and_val_share_a_panel(tmp_path):
    names = ("train_loss", "train_accuracy", "val_loss", "val_accuracy", "lr")
    root = drawn(History({"epoch": n, "note": "text"} | dict.fromkeys(names, 1 / n) for n in (1, 2)), tmp_path)
    panels = {panel.find("{*}title").text: len(panel.findall("{*}polyline")) for panel in root.findall("{*}g")}
    assert panels == {"loss": 2, "accuracy": 2, "lr": 1}


@pytest.mark.parametrize("values", [[2.3, 0.4, 0.9], [-1e-9, 3e-9, 0], [1e12, 5e11, 7e11], [0.99991, 0.99999, 0.99993]])
def test_points_lie_where_the_ticks_say(values, tmp_path):
    root = drawn(history_of(values), tmp_path)
    ticks = [text for text in root.findall(".//{*}text") if text.get("text-anchor") == "end"]
    heights, labels = [float(tick.get("y")) - 4 for tick in ticks], [float(tick.text) for tick in ticks]
    read = np.interp(points(root.find(".//{*}polyline"))[:, 1], heights[::-1], labels[::-1])
    np.testing.assert_allclose(read, values, atol=np.ptp(values) / 300, rtol=0)


@pytest.mark.parametrize(
    ("values", "lines", "dots"),
    [
        ([], 0, 0),
        ([0.5], 0, 1),
        ([0, 0], 1, 2),
        ([-3, -3], 1, 2),
        ([1, 1 + 1e-15], 1, 2),
        ([0, 5e-324], 1, 2),
        ([math.nan, math.inf], 0, 0),
        ([1, 2, math.nan, 3, None, 4, 5], 2, 5),
        (np.linspace(1, 0, 1000), 1, 0),
    ],
)
def test_odd_curves_stay_in_the_picture(values, lines, dots, tmp_path):
    root = drawn(history_of(values), tmp_path)
    curves = [points(line) for line in root.findall(".//{*}polyline")]
    circles = [[[float(dot.get("cx")), float(dot.get("cy"))]] for dot in root.findall(".//{*}circle")]
    assert (len(curves), len(circles)) == (lines, dots)
    for xy in map(np.array, curves + circles):
        assert (xy > 0).all() and (xy < [float(root.get("width")), float(root.get("height"))]).all()


def test_names_stay_text(tmp_path):
    history, shown = History([{"epoch": 1, "<b>[red]&é\x1b": 0.123456}, {"epoch": 2}]), "<b>[red]&é\\x1b"
    console = Console(file=io.StringIO())
    console.print(history)
    html = ElementTree.fromstring(history._repr_html_())
    for text in (str(history), console.file.getvalue(), " ".join(html.itertext())):
        assert shown in text and "0.1235" in text
    assert shown in drawn(history, tmp_path).itertext()
    assert json.loads(json.dumps(history)) == history


def test_an_empty_history_shows():
    Console(file=io.StringIO()).print(History())
    assert str(History()) == "no epochs yet"


def test_only_svg_is_drawn(tmp_path):
    with pytest.raises(fei.FeiError, match="svg"):
        history_of([1]).plot(tmp_path / "curves.png")


def test_a_run_reads_back(tmp_path):
    y = sym.fully_connected(sym.variable("x"), 1)
    module = fei.Module(y, sym.mean(y * y), data={"x": (None, 2)})
    data, optimizer = [{"x": np.ones((3, 2))}], fei.optim.SGD(0.1)
    history = module.fit_dataset(data, optimizer=optimizer, epochs=3, run_dir=tmp_path, progress=False)
    assert History.read(tmp_path) == History.read(tmp_path / "metrics.jsonl") == history
    assert len(points(ElementTree.parse(tmp_path / "curves.svg").find(".//{*}polyline"))) == 3


def test_reading_odd_files(tmp_path):
    file = tmp_path / "metrics.jsonl"
    with pytest.raises(fei.FeiError, match="cannot read"):
        History.read(tmp_path)
    file.write_bytes(b'\xef\xbb\xbf{"epoch": 1, "auc": null}\r\n\r\n{"epoch": 2, "a')
    (record,) = History.read(tmp_path)
    assert math.isnan(record["auc"])
    file.write_text('{"epoch": 1}\n[2]\n')
    with pytest.raises(fei.FeiError, match="line 2"):
        History.read(tmp_path)
