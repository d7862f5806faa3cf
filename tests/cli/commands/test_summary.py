import shutil
from pathlib import Path


def test_a_config_a_run_and_a_checkpoint_have_one_summary(cli, flowers):
    shutil.copy(flowers / "run/last.fei", "renamed.bin")
    shown = {cli("summary", model).out for model in (flowers / "flowers.yaml", flowers / "run", "renamed.bin")}
    assert len(shown) == 1
    assert "12 (12 trainable" in shown.pop()
    assert "12 parameters" in cli("check", flowers / "flowers.yaml").out


def test_input_overrides_a_shape(cli, flowers):
    assert "24 (24 trainable" in cli("summary", flowers / "flowers.yaml", "--input", "data=5,7").out
    assert "Did you mean 'data'?" in cli("summary", flowers / "run", "--input", "dat=1,3").err
    assert "is not a shape" in cli("summary", flowers / "run", "--input", "data=1,three").err


def test_a_config_with_no_data_takes_its_shapes_from_input(cli):
    Path("m.yaml").write_text("model: {layers: [{fully_connected: {units: 2}}]}")
    assert "--input data=" in cli("summary", "m.yaml").err
    assert "10 (10 trainable" in cli("summary", "m.yaml", "--input", "data=N,4").out
    assert cli("draw", "m.yaml", "-o", "m.dot").code == 0


def test_a_network_of_the_zoo_needs_no_config(cli):
    assert "11,689,512" in cli("summary", "ResNet-18", "--input", "N,3,224,224").out
    assert "269,722" in cli("summary", "resnet", "depth=20", "classes=10", "--input", "N,3,32,32").out
    assert "data=N,1,28,28" in cli("summary", "mlp", "--input", "1,28,28").err
    assert "--input data=" in cli("draw", "lenet", "-o", "lenet.dot").err
    assert "convolution" in Path("lenet.dot").read_text(encoding="utf-8")
