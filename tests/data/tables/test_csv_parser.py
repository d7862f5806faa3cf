"""However a table was saved, it gives the same numbers, or an error that says where and what to do."""

import json
import warnings

import numpy as np
import pytest

import fei
from fei.data.tables import csv
from fei.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:.*Windows-1252")

CLEAN = "size,count,city,kind\n1.5,1200,Zürich,thé\n-2.25,7,São Paulo,café\n0.125,34000,Zürich,thé\n"
DATA = [[1.5, 1200, 0, 1], [-2.25, 7, 1, 0], [0.125, 34000, 0, 1]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "decimal commas": GERMAN,
    "german thousands": GERMAN.replace("1200", "1.200").replace("34000", "34.000"),
    "french thousands": GERMAN.replace("1200", "1\u202f200"),
    "english thousands": CLEAN.replace("1200", '"1,200"'),
    "dollars": CLEAN.replace("1200", '"$1,200.00"').replace("34000", "$ 34000").replace("-2.25", "($2.25)"),
    "euros": GERMAN.replace("1200", "1.200,00\u00a0€").replace("34000", "34.000€").replace("-2,25", "-2,25 €"),
    "currency codes": CLEAN.replace("1200", "CHF 1'200").replace("34000", "34000 CHF"),
    "brackets": CLEAN.replace("-2.25", "(2.25)"),
    "trailing minus": CLEAN.replace("-2.25", "2.25-"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "titles": "Drinks; all, 2024\nkind\n# columns: size, count, city, kind\n\n" + CLEAN,
    "padded title": "Drinks;;;\n;;;\n" + GERMAN,
    "numpy header": "# " + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n# a note\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "pandas index": "".join(f"{n},{line}\n" for n, line in zip(["", 0, 1, 2], CLEAN.splitlines(), strict=True)),
    "spaces and quotes": CLEAN.replace("Zürich", ' "Zürich" ').replace("7", " 7 ").replace("São ", "São\u00a0"),
    "header case": CLEAN.replace("kind", " KIND "),
    "look-alikes": CLEAN.replace("ü", "u\u0308", 1).replace("-", "−").replace("1.5", "１．５"),
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-32", "cp1252"]},
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, label="y", **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return csv(path, label, **{"standardize": False, "batch_size": 10**6, **options})

    return read


def batch(dataset):
    return {name: values.tolist() for name, values in next(iter(dataset)).items()}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_clean_result(read, form):
    dataset = read(SAVED_AS[form], "kind")
    assert batch(dataset) == {"data": DATA, "label": [1, 0, 1]}
    assert dataset.preprocessing["classes"] == ["café", "thé"]


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_preprocessing_reads_every_form(read, form):
    fitted = json.loads(json.dumps(read(GERMAN, "kind").preprocessing))
    assert batch(read(SAVED_AS[form], None, like=fitted)) == {"data": DATA, "label": [1, 0, 1]}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["é", "°±µ².", "€", "ñ¿¡", "ÆØÅ", "“q”"])
def test_odd_characters_are_never_garbled(read, encoding, word):
    for text in (f"x,y\n1,{word}\n", f"{word},y\n1,{word}\n" + "2,a\n" * 500):
        assert word in read(text.encode(encoding)).preprocessing["classes"]


def test_other_encodings_are_named(read):
    assert read("x,y\n1,да\n".encode("cp1251"), encoding="cp1251").preprocessing["classes"] == ["да"]


@pytest.mark.parametrize(
    ("content", "message", "option", "data"),
    [
        ("x,y\n1,a\n,b\n3,a", "line 3, column 'x'.*missing='mean'", {"missing": "mean"}, [[1], [2], [3]]),
        ("x,y\n1,a\nNA,b", "line 3, column 'x'.*'NA'", {"missing": 0}, [[1], [0]]),
        ("T\n\nx,y\n1,a\n?,b", "line 5, column 'x'", {"missing": "drop"}, [[1]]),
        ('x,y\n1,"a\nb"\n2,null', "line 4, column 'y'.*missing='drop'", {"missing": "drop"}, [[1]]),
        ("x,y\nNA,a\nEU,b", "missing_values=", {"missing_values": []}, [[0, 1], [1, 0]]),
        ('x,y\n7,a\n"1,250",b', "line 3, column 'x'.*ambiguous.*decimal=','", {"decimal": ","}, [[7], [1.25]]),
        ("x;y\n1.250;a", "line 2, column 'x'.*ambiguous", {"decimal": ","}, [[1250]]),
        ("x,y\n1,a\n2,b\nten,a", "line 4, column 'x'.*'ten'", {"categorical": "x"}, np.eye(3).tolist()),
        ("x,y\n1,a\n1_0,b", "'1_0' is not a number", {"missing_values": "1_0", "missing": 5}, [[1], [5]]),
        ("x,x,y\n1,2,a", r"line 1.*'x' appears twice.*ignore=\[1\]", {"ignore": [1]}, [[1]]),
        ("x,,y\n1,7,a", r"column 1 has no name", {"ignore": [1]}, [[1]]),
        ("x,z,y\n1,-inf,a", "line 2, column 'z'.*infinite", {"ignore": "z"}, [[1]]),
        ("x,z,y\n1,4e38,a", "line 2, column 'z'.*float32", {"columns": ["x"]}, [[1]]),
        ("x,z,y\n1,$5,a\n2,5 €,a", "line 3, column 'z'.*has €, but line 2", {"ignore": "z"}, [[1], [2]]),
        ("x,z,y\n1,0.5,a\n2,5%,a", "line 2, column 'z'.*no unit, but line 3", {"ignore": "z"}, [[1], [2]]),
        ("x,y\n1.250 €,a", "line 2, column 'x'.*ambiguous", {"decimal": ","}, [[1250]]),
        ("x,y\nN,a\nn,a\nS,a", "line 3.*merge_spellings", {"merge_spellings": True}, [[1, 0], [1, 0], [0, 1]]),
        ("x,y\n1,Yes\n2,yes", "line 3.*'Yes' on line 2", {"categorical": "y"}, [[1], [2]]),
        ("1,a\n2,b", "line 1.*header=False", {"header": ["x", "y"]}, [[1], [2]]),
    ],
)
def test_the_option_that_an_error_names_resolves_it(read, content, message, option, data):
    with pytest.raises(DataError, match=f"t.csv.*{message}"):
        read(content)
    assert batch(read(content, **option))["data"] == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,z,y\n1,2,a\n1,2\n3,4,b", "line 3.*before column 'y'"),
        ("x,y\n1,a\n1,5,b\n3,b", "line 3.*after column 'y'"),
        ("x;y\n1,5;a\n2.5;b", "line 3.*decimal mark"),
        ('x,y\n1,a\n2,"b\n3,a\n', "line 3: a quote is not closed"),
        ('x,y\n1,"a\n2,"b"\n', "line 2: a quote is not closed"),
        pytest.param("x,y\n1,a\n2," + "b" * 131_073, "line 3.*131,072 characters", id="long cell"),
        (b"PK\x03\x04rest", r"\.xlsx"),
        (b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("x,y\n1,a\n2,\0b", "line 3 holds a zero byte"),
        ("x,y\n" + "".join(f"2024-01-{day:02},a\n" for day in range(1, 30)), "look like dates"),
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("x,yy\n1,a", "no column 'y'. Did you mean 'yy'"),
    ],
)
def test_broken_files(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_a_short_header_is_not_taken_for_a_title(read):
    with pytest.raises(DataError, match=r"line 2.*2 columns"):
        read("x,y\n1,2,a\n3,4,b", -1, header=True)


@pytest.mark.parametrize(("distinct", "rows", "refused"), [(20, 20, 0), (21, 21, 1), (1000, 2000, 0), (1001, 2002, 1)])
def test_the_limits_on_categories(read, distinct, rows, refused):
    content = "id,y\n" + "".join(f"u{row % distinct},a\n" for row in range(rows))
    if refused:
        with pytest.raises(DataError, match=r"line 2, column 'id'.*ignore=\['id'\]"):
            read(content)
    dataset = read(content, categorical=["id"] if refused else [], batch_size=1)
    assert np.shape(batch(dataset)["data"]) == (1, distinct)


def test_a_file_without_a_header(read):
    train = read("Title\nb,1.5,2\na,3,4\n", 0, header=False)
    assert batch(train) == {"data": [[1.5, 2], [3, 4]], "label": [1, 0]}
    assert batch(read("5;6,5\n", None, like=train)) == {"data": [[5, 6.5]]}
    assert batch(read("a,5,6\n", None, like=train)) == {"data": [[5, 6]], "label": [0]}


@pytest.mark.parametrize("content", ["x\n1,5\n2\n", "x\n1.5\n2\n", 'Title\n\nx\n"1,5"\n2', "Today, 2024\nx\n1.5\n2"])
def test_one_column_to_predict(read, content):
    assert batch(read(content, None, like=read("x,y\n1,a"))) == {"data": [[1.5], [2]]}


def test_header_and_rows_stay_as_written(read):
    table = read('Title\nX ;note;y\n1,50;"a\r\nb";u\n;c;v\n', ignore="note", missing="drop").table
    assert (table.header, table.rows, table.separator) == (["X", "note", "y"], [["1,50", "a\nb", "u"]], ";")


def test_a_row_of_totals_is_not_taken_for_data(read):
    content = "x,y\n1,a\n3,b\n4,Total\n"
    with pytest.raises(DataError, match=r"line 4.*skip_last=1"):
        read(content)
    assert batch(read(content, skip_last=1)) == {"data": [[1], [3]], "label": [0, 1]}
    assert read(content, skip_last=0).rows == 3


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_bom(read, encoding):
    assert read("x,y\n1,é\n".encode(encoding)).preprocessing["classes"] == ["é"]


def test_unlabelled_rows_are_dropped_while_features_are_imputed(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n1,a\n9,\n,b\n3,a\n")
    dataset = fei.data.csv(path, "y", missing="mean", drop_unlabelled=True, standardize=False)
    assert next(iter(dataset))["data"].tolist() == [[1], [2], [3]]
    assert fei.data.csv(path, like=dataset, drop_unlabelled=True).rows == 3


@pytest.mark.parametrize("separator", ",;")
def test_a_commented_header_above_texts_gives_the_clean_result(read, separator):
    clean = "soil,kind\nclay,iris\nsand,rose\nclay,rose\n".replace(",", separator)
    with pytest.warns(UserWarning, match="line 2 is read as the header, and line 3 as data"):
        dataset = read(f"# saved today\n# {clean}", -1)
    assert dataset.table.header == ["soil", "kind"] and batch(dataset) == batch(read(clean, -1))


@pytest.mark.parametrize("rows", ["1,a\n2,b\n", "u,a\nx,y\nv,b\n"])
def test_a_comment_that_could_be_the_header_is_named(read, rows):
    content = f"# first batch, unsorted\nx,y\n{rows}"
    with pytest.warns(UserWarning, match="line 1 is read as a comment, and line 2 as the header.*header=True"):
        assert read(content, -1).table.header == ["x", "y"]
    with warnings.catch_warnings(action="error"):
        assert read(content, -1, header=True).table.header == read(content, "y").table.header == ["x", "y"]


def test_a_header_that_recurs_as_a_value_is_not_lost_in_silence(read):
    content = "# first batch, unsorted\nword,spam\nwin,spam\nlunch,ham\n"
    with pytest.warns(UserWarning, match="line 1 is read as the header.*header=True"):
        read(content, -1)
    assert read(content, -1, header=True).table.header == ["word", "spam"]
