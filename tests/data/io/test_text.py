"""Bytes are decoded to the right text, with a warning wherever the encoding is a guess."""

import contextlib

import pytest

from fei.data.io.text import as_text, read_text
from fei.errors import BadArgument, DataError

pytestmark = pytest.mark.filterwarnings("error")

SELF_EVIDENT = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
WITHOUT_BOM = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def expect_guess(encoding):
    return pytest.warns(UserWarning, match="read as Windows-1252") if encoding == "cp1252" else contextlib.nullcontext()


@pytest.mark.parametrize("encoding", [*SELF_EVIDENT, "cp1252"])
@pytest.mark.parametrize("text", ["é", "5€", "ÄÖÜ", "Müller", "x;y\n1;½", "BMI,café", "# coding: cp1252\né"])
def test_short_text(text, encoding):
    with expect_guess(encoding):
        assert as_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", [*SELF_EVIDENT, *WITHOUT_BOM, "cp1252"])
def test_one_accent_at_the_end_of_a_large_file(encoding):
    text = "1,abc,0.5\n" * 50_000 + "2,José,1\n"
    with expect_guess(encoding):
        assert as_text(text.encode(encoding)).splitlines() == text.splitlines()


@pytest.mark.parametrize("encoding", WITHOUT_BOM)
def test_cjk_without_a_bom(encoding):
    text = "名前,価格\n東京,1\n서울,2\n"
    assert as_text(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["", "1", "a\x1fb\n1\x1f2\n", "\x1b[31mred\x1b[0m\n"])
def test_ascii_with_control_characters(text):
    assert as_text(text.encode()) == text


def test_another_code_page_warns_unless_it_is_named(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("Москва".encode("cp1251"))
    with pytest.warns(UserWarning, match=r"a\.txt is not Unicode.*encoding="):
        read_text(path)
    assert read_text(path, "cp1251") == "Москва"
    assert read_text(path, "Windows-1252") == "Ìîñêâà"
    with pytest.raises(DataError, match="is not utf-8 text"):
        read_text(path, "utf-8")
    with pytest.raises(BadArgument, match="no text encoding named"):
        read_text(path, "utf-9")


@pytest.mark.filterwarnings("error")
def test_ascii_with_a_control_character_is_no_guess():
    text = "An ordinary English sentence.\n" * 300 + "A _\bword"
    assert as_text(text.encode()) == text
