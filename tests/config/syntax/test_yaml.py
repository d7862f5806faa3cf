import pytest

from fei.config.loader import MAX_BYTES, read_file
from fei.errors import ConfigError

TEXT = "# café\nname: 名前\nsizes:\n  - 1e-3\n  - 4\n"


def read(tmp_path, content):
    path = tmp_path / "a.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_file(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_line_ends_give_the_same_values_and_lines(tmp_path, encoding, newline):
    config = read(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert config.plain() == {"name": "名前", "sizes": [0.001, 4]}
    assert config.value["sizes"].value[1].location == f"{tmp_path / 'a.yaml'}:5   - 4"


def test_scalars_follow_yaml_1_2(tmp_path):
    config = read(tmp_path, "[no, on, true, ~, 010, 1:30, 2024-01-31, '3', 1E3]")
    assert config.plain() == ["no", "on", True, None, 10, "1:30", "2024-01-31", "3", 1000.0]


def test_a_version_directive_selects_yaml_1_1(tmp_path):
    assert read(tmp_path, "%YAML 1.1\n---\n[no, 010, 1:30]").plain() == [False, 8, 90]


@pytest.mark.filterwarnings("error")
def test_an_anchor_may_be_redefined(tmp_path):
    assert read(tmp_path, "[&x 1, &x 2, *x]").plain() == [1, 2, 2]


def test_an_alias_repeats_a_value(tmp_path):
    assert read(tmp_path, "a: &x {k: 1}\nb: *x").plain() == {"a": {"k": 1}, "b": {"k": 1}}


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("a: 1\nb: 2\na: 3", 3, "'a' is given twice, first on line 1"),
        ("a:\n\tb: 1", 2, "spaces, not tabs"),
        (r'a: "C:\Users\a.csv"', 1, "Windows path in single quotes"),
        (r'a: "D:\data"', 1, "Windows path in single quotes"),
        ("a: 1\nb:\xa02\nc: 3", 3, "Line 2 holds a no-break space"),
        ("%YAML 1.3\n---\na: 1", 1, "not valid YAML"),
        ("a: [1, 2\nb: 3", 2, "from line 1"),
        ("a: 1\n---\nb: 2", 2, "single document"),
        ("a: 1\nb: *nowhere", 2, "undefined alias"),
        ("a: 1\n[b]: 2", 2, "a key must be a name"),
        ("a: 1\nb: &b [*b]", 2, "contains itself"),
        ("a: 1\nb: !!int many", 2, "not a valid int"),
        ("a: 1\nb: 0x" + "f" * 40, 2, "too large"),
        ("a: 1\nb: \x1b[2J", 2, "does not allow the character"),
        ('a: 1\nb: "\\e[2J"', 2, "cannot hold the character"),
        ('a: 1\nb: "\\UFFFFFFFF"', 2, "not valid YAML"),
        ("```yaml\na: 1\n```\n", 1, "Markdown"),
        (b"a: 1\nb: caf\x81\n", 2, "not UTF-8"),
        pytest.param("[" * 600, 1, "nested more than", id="deep"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(tmp_path, content, line, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(tmp_path, content)
    assert caught.value.location.split("   ")[0] == f"{tmp_path / 'a.yaml'}:{line}"


def test_a_tag_runs_no_code(tmp_path):
    with pytest.raises(ConfigError, match="only plain values"):
        read(tmp_path, f"a: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']")
    assert not (tmp_path / "made").exists()


def test_aliases_cannot_multiply_without_limit(tmp_path):
    lines = ["a0: &a0 [0, 0]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40))]
    with pytest.raises(ConfigError, match="more than 100,000 values"):
        read(tmp_path, "\n".join(lines))


def test_a_file_that_is_missing_or_too_large_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*none\.yaml"):
        read_file(tmp_path / "none.yaml")
    with pytest.raises(ConfigError, match=r"a\.yaml is larger"):
        read(tmp_path, "#" * (MAX_BYTES + 1))
