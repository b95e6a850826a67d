import pytest

from nbkit import RLJSONLDataset
from nbkit.formats.tokenizer import Tokenizer
from tests.prompts.helpers import TOKENIZER, jsonl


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


@pytest.fixture
def dataset(tmp_path):
    """Makes a dataset of a few rows."""

    def make(*rows, limit=512, tokenizer=TOKENIZER, **options):
        return RLJSONLDataset(jsonl(tmp_path / "rows.jsonl", rows), tokenizer, limit, **options)

    return make
