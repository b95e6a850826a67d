from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from nbkit import DataError, MixtureLoader
from tests.loaders import assert_same, take
from tests.mixture.formats import write_corpus
from tests.mixture.masked import counts, random_kinds, write_sources

pytestmark = pytest.mark.filterwarnings("ignore::nbkit.DataWarning")  # of short shards and delimiters


def passes(tmp_path, seed, **options):
    """The tokens of a random corpus, its sources, and the batches of all the ranks."""
    rng = np.random.default_rng(seed)
    kinds, (T, B, ranks) = random_kinds(rng), rng.integers([2, 1, 1], [14, 7, 5]).tolist()
    files = write_sources(tmp_path, rng, kinds, T)
    options |= {"data_dir": tmp_path, "device": "cpu", "world_size": ranks, "packing": "windows"}
    loaders = [
        MixtureLoader("train", dict.fromkeys(kinds, 1), T, B, rank=rank, **options) for rank in range(ranks)
    ]
    shares = [list(loader.eval_batches()) for loader in loaders]
    assert {len(share) for share in shares} == {len(loader.eval_batches()) for loader in loaders}
    assert len({len(share) for share in shares}) == 1
    return files.values(), loaders[0].sources, shares


@pytest.mark.parametrize("seed", range(30))
def test_every_token_but_a_shards_first_is_a_target_once(tmp_path, seed):
    files, sources, shares = passes(tmp_path, seed)
    seen = Counter()
    for share in shares:
        assert [batch.step for batch in share] == list(range(len(share)))
        for batch in share:
            columns = (batch.source[:, None].expand_as(batch.inp), batch.inp, batch.tgt, batch.loss_mask)
            for source, before, target, kept in torch.stack(columns).flatten(1).T.tolist():
                assert kept == (target != -100)
                if before:  # the corpus has no 0, so that is padding
                    seen[sources[source], before, target] += 1
                else:
                    assert not kept
            assert torch.equal(batch.position_ids[:, 1:] == 0, batch.doc.diff() == 1)
            assert not (batch.loss_mask[:, :-1] & (batch.doc.diff() == 1)).any()
    pairs = [pair for tokens in files for pair in pairwise(tokens)]
    wanted = Counter((each.source, before.id, each.id if counts(each) else -100) for before, each in pairs)
    ends = Counter(
        (tokens[-1].source, tokens[-1].id, -100) for tokens in files
    )  # may be inputs, before padding
    assert wanted <= seen <= wanted + ends


@pytest.mark.parametrize("seed", range(10))
def test_transformers_gets_a_label_for_every_target_that_counts(tmp_path, seed):
    files, _, shares = passes(tmp_path, seed, output="transformers")
    seen = Counter()
    for batch in (batch for share in shares for batch in share):
        pairs = torch.stack([batch["input_ids"][:, :-1], batch["labels"][:, 1:]]).flatten(1).T.tolist()
        seen.update((before, label) for before, label in pairs if label != -100)
    pairs = [pair for tokens in files for pair in pairwise(tokens)]
    assert seen == Counter((before.id, target.id) for before, target in pairs if counts(target))


def test_the_stream_does_not_move_and_the_pass_does_not_depend_on_it(tmp_path):
    write_corpus(tmp_path, {"a": [300, 1], "b": [50]})
    with MixtureLoader("train", {"a": 1, "b": 9}, 8, 4, data_dir=tmp_path, device="cpu") as loader:
        batches = loader.eval_batches()
        first = take(batches, 99)
        loader.next()
        state = loader.state_dict()
        take(batches, 2)  # a loop that is broken off
        assert_same(take(batches, 99), first)
        assert_same(take(loader.eval_batches(), 99), first)
        assert loader.state_dict() == state
        assert_same(take(loader, 1), take([loader.batch(1)], 1))


def test_a_pass_is_delivered_to_the_loaders_device(tmp_path):
    write_corpus(tmp_path, {"a": [100]})
    with MixtureLoader("train", {"a": 1}, 8, 4, data_dir=tmp_path, device="meta") as loader:
        assert [batch.loss_mask.is_meta for batch in loader.eval_batches()] == [True] * 4


def test_a_source_with_no_shard_as_long_as_a_row_is_in_the_pass(tmp_path):
    write_corpus(tmp_path, {"tiny": [5, 8], "big": [100], "later": [100]})

    def make(T=8):
        return MixtureLoader(
            "train", {"tiny": 1, "big": 1}, T, 4, data_dir=tmp_path, device="cpu", strict=False
        )

    def targets(loader):
        rows = (row for batch in loader.eval_batches() for row in zip(batch.source, batch.tgt, strict=True))
        return Counter(loader.sources[source] for source, row in rows for token in row if token > 0)

    whole = targets(make(T=4))
    loader = make()
    assert targets(loader) == whole and whole["tiny"] > 0
    assert loader.describe() == {"big": 1} and list(loader.fixed_batches(1)) == ["big"]

    loader.set_weights({"later": 1})
    resumed, narrower = make(), make(T=4)
    resumed.load_state_dict(loader.state_dict())
    narrower.load_state_dict(loader.state_dict(), allow_changes=True)
    assert loader.sources == resumed.sources == narrower.sources == ["big", "tiny", "later"]
    assert_same(take(resumed.eval_batches(), 99), take(loader.eval_batches(), 99))
    assert set(narrower.next().source.tolist()) <= {0, 1} and targets(narrower) == whole


def test_with_no_row_at_all_the_error_names_a_t_that_would_do(tmp_path):
    write_corpus(tmp_path, {"tiny": [5, 8]})
    with pytest.raises(DataError, match="a T below 8,"):
        MixtureLoader("train", {"tiny": 1}, 8, 4, data_dir=tmp_path)
    assert list(MixtureLoader("train", {"tiny": 1}, 7, 4, data_dir=tmp_path).eval_batches())


def test_a_source_shorter_than_a_row_is_refused_in_training_and_evaluated_in_val(tmp_path):
    write_corpus(tmp_path, {"tiny": [5, 8], "big": [100]})
    with pytest.raises(DataError, match=r"'tiny'.*a T below 8,.*strict=False"):
        MixtureLoader("train", {"tiny": 1, "big": 1}, 8, 4, data_dir=tmp_path)
    (tmp_path / "tok/train").rename(tmp_path / "tok/val")
    loader = MixtureLoader("val", {"tiny": 1, "big": 1}, 128, 4, data_dir=tmp_path, device="cpu")
    [batch] = loader.eval_batches()
    assert (batch.inp != 0).sum() == 113
    with pytest.raises(DataError, match="only eval_batches can read"):
        loader.next()


def test_no_rank_gets_an_empty_batch_while_there_are_rows_enough(tmp_path):
    write_corpus(tmp_path, {"a": [13 * 8 + 1]})  # a row more than a global batch
    for rank in range(3):
        loader = MixtureLoader("train", {"a": 1}, 8, 4, data_dir=tmp_path, rank=rank, world_size=3)
        assert [bool(batch.loss_mask.any()) for batch in loader.eval_batches()] == [True, True]
