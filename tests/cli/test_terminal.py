import io
import sys

from fei.cli.terminal import print_error


def test_a_terminal_gets_an_error_broken_between_words(monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    monkeypatch.setattr(shown, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "12")
    print_error("one two three four\n  at a.yaml:1   b: c")
    assert shown.getvalue() == "one two\nthree four\n  at a.yaml:1   b: c\n"
