import pytest

from nbkit.formats.tokenizer import Tokenizer


class Encoded:
    """Every text that has been tokenised, by any thread."""

    def __init__(self):
        self.texts = []

    def rows(self):
        return [text for text in self.texts if text.startswith("row")]


@pytest.fixture
def encoded(monkeypatch):
    seen, encode = Encoded(), Tokenizer.encode_flat

    def spy(self, texts, **options):
        seen.texts += texts
        return encode(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_flat", spy)
    return seen
