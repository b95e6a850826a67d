import threading

import pytest

from nbkit.formats.tokenizer import Tokenizer


class Encoded:
    """Every text that has been tokenised, by any thread."""

    def __init__(self):
        self.texts, self.changed = [], threading.Condition()

    def rows(self):
        return [text for text in self.texts if text.startswith("row")]

    def wait_for(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: text in self.texts, timeout=30)


@pytest.fixture
def encoded(monkeypatch):
    seen, encode = Encoded(), Tokenizer.encode_flat

    def spy(self, texts, **options):
        with seen.changed:
            seen.texts += texts
            seen.changed.notify_all()
        return encode(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_flat", spy)
    return seen
