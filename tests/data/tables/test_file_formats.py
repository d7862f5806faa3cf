"""Workbooks, Parquet files and polars frames give what the same table gives as CSV."""

import datetime
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

import fei
from fei.cli.commands.init.command import init
from fei.data.tables import csv, data_frame
from fei.errors import BadArgument, DataError

CLEAN = (
    "size,count,code,day,sold,kind\n"
    "1.234,1200,007,2024-01-31,True,tea\n"
    ",7,012,2024-02-01 08:30:00,False,café\n"
    "-2.125,34000,007,2024-01-31,True,tea\n"
)
COLUMNS = {
    "size": [1.234, None, -2.125],
    "count": [1200.0, 7.0, 34000.0],
    "code": ["007", "012", "007"],
    "day": [datetime.datetime(2024, 1, 31), datetime.datetime(2024, 2, 1, 8, 30), datetime.datetime(2024, 1, 31)],
    "sold": [True, False, True],
    "kind": ["tea", "café", "tea"],
}
ROWS = [list(COLUMNS), *map(list, zip(*COLUMNS.values(), strict=True))]
OPTIONS = {"label": "kind", "categorical": ["code", "day"], "missing": "mean"}


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.csv").write_text(CLEAN, "utf-8")
    return csv("clean.csv", **OPTIONS)


def workbook(corner=(0, 0), **sheets):
    with xlsxwriter.Workbook("t.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(corner[0] + number, corner[1], row)
    return "t.xlsx"


def parquet(columns, metadata=None):
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), "t.parquet")
    return "t.parquet"


def assert_same(dataset, clean):
    assert dataset.table.header == clean.table.header
    assert dataset.table.rows == clean.table.rows
    assert dataset.preprocessing["columns"] == clean.preprocessing["columns"]
    for name, values in next(clean.batches()).items():
        np.testing.assert_array_equal(next(dataset.batches())[name], values)


def test_a_sheet_with_titles_margins_and_empty_rows(clean):
    path = workbook((2, 1), Sales=[["Sales in 2024"], [], *ROWS[:2], [], *ROWS[2:]])
    dataset = csv(path, **OPTIONS)
    assert_same(dataset, clean)
    assert dataset.table.lines.tolist() == [6, 8, 9]
    with pytest.raises(DataError, match=r"t\.xlsx, sheet 'Sales', row 8, column 'size': the value is missing"):
        csv(path, **OPTIONS | {"missing": "error"})
    predicted = fei.data.for_prediction(clean.preprocessing, path)
    np.testing.assert_array_equal(next(predicted.batches())["data"], next(clean.batches())["data"])


def test_the_sheet_is_chosen_or_named(clean):
    path = workbook(Empty=[], Notes=[["Exported in 2024"]], Sales=ROWS, Old=ROWS[:3])
    with pytest.warns(UserWarning, match="'Sales' is read"):
        assert_same(csv(path, **OPTIONS), clean)
    assert [csv(path, **OPTIONS, sheet=sheet).rows for sheet in ("old", 2, "3")] == [2, 3, 2]
    with pytest.raises(DataError, match=r"no sheet 'Sale'.*Sales"):
        csv(path, sheet="Sale")
    with pytest.raises(DataError, match="is empty"):
        csv(path, sheet="Empty")
    with pytest.raises(BadArgument, match="not a workbook"):
        csv("clean.csv", sheet="Sales")


def test_a_sheets_totals_and_failed_formulas_are_not_data():
    with pytest.raises(DataError, match="row 5: the last row says 'Total'"):
        csv(workbook(Sales=[*ROWS, ["Total", 35207]]), **OPTIONS)
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["x", 1, 2, 3])
        sheet.write_formula(2, 0, "=1/0", None, "#DIV/0!")
    with pytest.raises(DataError, match="row 3, column 'x': '#DIV/0!' is not a number"):
        csv("t.xlsx", missing="mean")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_init_writes_the_config_of_the_csv_file(suffix):
    columns = {"size": [row / 8 for row in range(40)], "code": ["007", "012"] * 20, "kind": ["a", "a", "b", "b"] * 10}
    polars.DataFrame(columns).write_csv("t.csv")
    workbook(Sales=[list(columns), *zip(*columns.values(), strict=True)]), parquet(columns)
    for name in ("csv", suffix):
        init(Path(f"t.{name}"), out=Path(f"{name}.yaml"))
    assert "categorical" in (config := Path("csv.yaml").read_text())
    assert Path(f"{suffix}.yaml").read_text().replace(f"t.{suffix}", "t.csv").split() == config.split()


def test_text_named_as_a_workbook_is_text(clean, tmp_path):
    (tmp_path / "export.xls").write_text(CLEAN.replace(",", "\t"), "utf-8")
    assert_same(csv("export.xls", **OPTIONS, decimal="."), clean)


def test_parquet_types_and_the_pandas_index(clean):
    typed = COLUMNS | {
        "size": pyarrow.array([1.234, np.nan, -2.125], pyarrow.float32()),
        "day": pyarrow.array(COLUMNS["day"], pyarrow.timestamp("ns")),
        "kind": pyarrow.array(COLUMNS["kind"]).dictionary_encode(),
        "__index_level_0__": [5, 9, 2],
    }
    assert_same(csv(parquet(typed), **OPTIONS), clean)
    typed["size"] = typed.pop("size")
    assert_same(csv(parquet(typed, {"pandas": '{"index_columns": ["size"]}'}), **OPTIONS), clean)


def test_a_polars_frame(clean):
    days = [datetime.date(2024, 1, 31), None, datetime.date(2024, 2, 1)]
    frame = polars.DataFrame(COLUMNS | {"day": days}, schema_overrides={"kind": polars.Categorical})
    frame.write_csv("frame.csv")
    frame.write_parquet("frame.parquet")
    written = csv("frame.csv", **OPTIONS)
    for dataset in (data_frame(frame, **OPTIONS), csv("frame.parquet", **OPTIONS)):
        assert dataset.preprocessing["columns"][3]["categories"] == ["2024-01-31", "2024-02-01"]
        for name, values in next(written.batches()).items():
            np.testing.assert_array_equal(next(dataset.batches())[name], values)


@pytest.mark.parametrize("name, library", [("t.xlsx", "python_calamine"), ("t.parquet", "pyarrow")])
def test_damaged_files_and_missing_libraries(name, library, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="No such file"):
        csv(name)
    workbook(Sales=ROWS), parquet(COLUMNS)
    content = (tmp_path / name).read_bytes()
    for damaged in (b"", CLEAN.encode(), content[: len(content) // 2]):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(DataError, match=f"cannot read {name} as a"):
            csv(name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(DataError, match=r"pip install 'fei\[tables\]'"):
        csv(name)


def test_small_files_that_unpack_to_huge_tables_are_refused(monkeypatch):
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "x")
        sheet.write("XFD9000", 1)
    with pytest.raises(DataError, match="9,000 rows and 16,384 columns"):
        csv("t.xlsx")
    repeated = pyarrow.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["a" * 100_000])
    with pytest.raises(DataError, match="would unpack to 2,000,000,000,"):
        csv(parquet({"x": repeated}))
    monkeypatch.setattr("fei.data.io.errors._ALWAYS_ALLOWED", 10**6)
    with zipfile.ZipFile("t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2_000_000)
    with pytest.raises(DataError, match="would unpack to 2,000,000,"):
        csv("t.xlsx")
