"""Random corpora of every kind of source, and what each token of them should be in a batch."""

from typing import NamedTuple

import numpy as np

from tests.mixture import formats
from tests.mixture.formats import EOS


class Token(NamedTuple):
    id: int
    source: str
    opens: bool  # it is the first of a document
    trained: bool


def write_sources(data_dir, rng, kinds, T):
    """Each file's tokens, by its path. No id but EOS comes twice, and some files are shorter than a row.

    `kinds` is each source's (delimiter, whether it has masks).
    """
    ids = iter(rng.permutation(np.arange(100, 60_000)).tolist())
    files = {}
    for name, (delimiter, masked) in kinds.items():
        folder = formats.source_folder(data_dir, name)
        for number, count in enumerate([T + 1, 1, rng.integers(1, 6), 1]):
            texts = [[next(ids) for _ in range(rng.integers(1, 7))] for _ in range(count)]
            path = folder / f"{number}.bin"
            if delimiter == "index":
                documents = texts
                formats.indexed(folder / str(number), documents)
            else:
                documents = [[EOS, *each] if delimiter == "before" else [*each, EOS] for each in texts]
                np.concatenate(documents).astype("<u2").tofile(path)
            files[str(path)] = [
                Token(token, name, place == 0, not masked or bool(rng.random() < 0.6))
                for document in documents
                for place, token in enumerate(document)
            ]
            if masked:
                np.array([token.trained for token in files[str(path)]]).tofile(path.with_suffix(".loss_mask"))
    (data_dir / "tok/meta.json").write_text(f'{{"eos_id": {EOS}, "dtype": "uint16"}}')
    return files


def random_kinds(rng):
    names = rng.permutation(["web", "chat", "math"])[: rng.integers(1, 4)].tolist()
    return {name: (str(rng.choice(["after", "before", "index"])), rng.random() < 0.4) for name in names}


def counts(token):
    """Whether a token is in the loss when it is a target."""
    return token.trained and not token.opens
