import pytest
from tokenizers import Tokenizer, decoders, models

from fei.generation.streaming import stream_text

WORDS = ["▁Hello", "▁world", "!", "▁", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]


@pytest.fixture(scope="module")
def decode():
    """A decoder like Llama 2's, which drops the first leading space and spells rare characters in bytes."""
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(WORDS)}, []))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.decode


def spelled(text):
    return [5 + byte for byte in text.encode()]


def test_leading_spaces_stay(decode):
    assert list(stream_text(decode, [1, 4, 1, 2, 3, 0], [4, 0])) == [" world", " world", "!", " ", " Hello"]


def test_characters_stay_whole(decode):
    assert list(stream_text(decode, [*spelled("😀é"), 1], spelled("漢"))) == ["😀", "é", " world"]


def test_a_character_that_is_cut_off_shows_as_such(decode):
    assert list(stream_text(decode, [0, spelled("é")[0]], [])) == ["Hello", "\ufffd"]
