"""Sources with loss masks, as whole chats, against the chats that were written."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from nbkit import Corpus, DataError, DataWarning, MixtureLoader
from nbkit.mixture import packing
from tests.loaders import assert_same, take
from tests.mixture import formats
from tests.mixture.formats import EOS


def write_chats(data_dir, name, lengths, delimiter="index", shards=1, silent=()):
    """Each chat's tokens and their flags. It opens with its own number, and its second half is trained on."""
    chats = []
    for number, length in enumerate(lengths):
        tokens = [100 + number, *[50 + number % 40] * (length - 2), EOS]
        if delimiter == "index" and length > 4:
            tokens[2] = EOS  # as where every turn ends in it
        flags = [place >= length // 2 and number not in silent for place in range(length)]
        chats.append((tuple(tokens), tuple(flags)))
    folder = formats.source_folder(data_dir, name)
    for shard in range(shards):
        own = chats[shard::shards]
        if delimiter == "index":
            formats.indexed(folder / str(shard), [list(tokens) for tokens, _ in own])
        else:
            np.concatenate([tokens for tokens, _ in own]).astype("<u2").tofile(folder / f"{shard}.bin")
        np.concatenate([flags for _, flags in own]).tofile(folder / f"{shard}.loss_mask")
    (data_dir / "tok/meta.json").write_text(json.dumps({"eos_id": EOS, "dtype": "uint16"}))
    return chats


def load(data_dir, weights=None, T=32, B=4, **options):
    options = {"data_dir": data_dir, "device": "cpu", "prefetch": 0} | options
    return MixtureLoader("train", weights or {"chat": 1}, T, B, **options)


def rows_in(batches):
    """Each row's source and its chats, as `write_chats` gives them."""
    for batch in batches:
        assert torch.equal(batch.tgt == -100, ~batch.loss_mask)
        tensors = (batch.source, *batch, batch.position_ids)
        for source, inp, tgt, doc, positions in zip(*(each.numpy() for each in tensors), strict=True):
            chats = []
            for number in np.unique(doc[inp != 0]):
                tokens, targets = inp[doc == number], tgt[doc == number]
                assert positions[doc == number].tolist() == list(range(len(tokens)))
                assert all(
                    target in (token, -100) for token, target in zip(tokens[1:], targets, strict=False)
                )
                chats.append((tuple(tokens.tolist()), (False, *(targets[:-1] != -100).tolist())))
            assert (tgt[inp == 0] == -100).all()
            yield int(source), chats


def next_rows(loader, steps):
    return list(rows_in(loader.next() for _ in range(steps)))


@pytest.mark.parametrize("seed", range(16))
def test_each_chat_comes_whole_once_an_epoch_beside_plain_text_and_shares_hold(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    if seed % 2:  # as for millions of chats
        monkeypatch.setattr(packing, "_MOST_LOTS", int(rng.integers(1, 30)))
    T, formats_of = int(rng.choice([6, 17, 64])), {"chat": "index", "sums": "after"}
    formats.write_corpus(tmp_path, {"web": [700, 300]})
    written = {
        name: write_chats(tmp_path, name, rng.integers(2, T + 1, rng.integers(3, 150)), delimiter, shards=3)
        for name, delimiter in formats_of.items()
    }
    weights = {"chat": 0.5, "web": 0.2, "sums": 0.3}
    loader = load(tmp_path, weights, T, 16, seed=seed, packing=[None, "documents"][seed // 2 % 2])
    rows = next_rows(loader, 50)
    for number, name in enumerate(loader.sources):
        drawn = np.cumsum([source == number for source, _ in rows])
        assert np.abs(drawn - weights[name] * np.arange(1, len(rows) + 1)).max() < 2
    for name, chats in written.items():
        epoch = packing.epoch_of(Corpus(tmp_path).source(name), T)
        assert (epoch.tokens, epoch.trained) == tuple(np.sum([(len(t), sum(f)) for t, f in chats], axis=0))
        own = [row for source, row in rows if loader.sources[source] == name]
        assert all(own)
        for first in (0, epoch.rows):
            assert Counter(chat for row in own[first : first + epoch.rows] for chat in row) == Counter(chats)


@pytest.mark.parametrize("mode", [None, "documents"])
def test_plain_text_beside_chats_has_the_rows_that_it_has_alone(tmp_path, mode):
    formats.write_corpus(tmp_path, {"web": [3000]})
    write_chats(tmp_path, "chat", [9, 12, 20] * 9)
    mixed, alone = (
        load(tmp_path, {"web": 1, "chat": 1}, B=40, packing=mode),
        load(tmp_path, {"web": 1}, B=20, packing=mode),
    )
    mixed, alone = mixed.next(), alone.next()
    for name in ("inp", "doc", "loss_mask"):
        assert_same(getattr(mixed, name)[mixed.source == 0], getattr(alone, name))


def test_rows_are_full_and_mix_lengths_and_each_epoch_finds_other_neighbours(tmp_path):
    lengths = np.sort(np.random.default_rng(0).lognormal(np.log(50), 0.3, 2000).astype(int))
    write_chats(tmp_path, "chat", lengths)
    count = packing.epoch_of(Corpus(tmp_path).source("chat"), 256).rows
    assert lengths.sum() / (count * 256) > 0.99
    rows = [row for _, row in next_rows(load(tmp_path, T=256, B=count), 2)]
    sizes = [[len(tokens) for tokens, _ in row] for row in rows[:count]]
    assert np.mean([np.std(each) for each in sizes]) > 0.7 * lengths.std()
    assert abs(np.corrcoef([max(each) for each in sizes], range(count))[0, 1]) < 0.15
    assert len({frozenset(row) for row in rows}) == 2 * count


def test_any_step_any_ranks_and_a_pickled_copy_give_one_stream(tmp_path):
    write_chats(tmp_path, "chat", np.random.default_rng(0).integers(2, 30, 90))
    with load(tmp_path, B=12, prefetch=2) as whole:
        take(whole, 7)
        ranks = [load(tmp_path, B=4, rank=rank, world_size=3) for rank in range(3)]
        for loader in ranks:
            loader.load_state_dict(json.loads(json.dumps(whole.state_dict())))
        for step in range(7, 12):
            [batch] = take(whole, 1)
            assert_same(list(ranks[2].batch(step, all_ranks=True)), batch)
            assert_same(
                [torch.cat(parts) for parts in zip(*(each.next() for each in ranks), strict=True)], batch
            )
            ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
        far, spelt = whole.batch(10**12), [[] for _ in range(12)]
    for piece in ranks[1].locate(10**12, pieces=True, all_ranks=True).itertuples():
        spelt[piece.row] += np.fromfile(piece.file, "<u2", piece.tokens, offset=2 * piece.offset).tolist()
    assert spelt == [row[row != 0].tolist() for row in far.inp]


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_is_of_whole_chats_too(tmp_path, ranks):
    chats = write_chats(tmp_path, "chat", np.random.default_rng(0).integers(2, 33, 70), shards=2)
    loaders = [load(tmp_path, rank=rank, world_size=ranks) for rank in range(ranks)]
    rows = [row for loader in loaders for _, row in rows_in(loader.eval_batches())]
    assert Counter(chat for row in rows for chat in row) == Counter(chats)
    fixed = [chat for _, row in rows_in(loaders[-1].fixed_batches(3)["chat"]) for chat in row]
    assert len(fixed) == len(set(fixed)) >= 12 and set(fixed) <= set(chats)


def seen_in_an_epoch(loader):
    return {chat for _, row in next_rows(loader, 30) for chat in row}


def test_a_few_overlong_chats_and_those_with_no_target_are_left_out_and_counted(tmp_path):
    chats = write_chats(tmp_path, "chat", [33, 32, *[20] * 18], silent={5, 6})
    with pytest.warns(
        DataWarning, match="Of 20 in 'chat', 1 longer than T=32 are left out and 2 with no target"
    ):
        loader = load(tmp_path, B=1)
    assert seen_in_an_epoch(loader) == set(chats[1:5] + chats[7:])
    with pytest.raises(DataError, match="1 of its 20 chats are longer than T=32"):
        load(tmp_path, overlong="error")


def test_many_overlong_chats_are_refused_until_their_fate_is_chosen(tmp_path):
    chats = write_chats(tmp_path, "chat", [40, 90, *[20] * 8])
    with pytest.raises(DataError, match=r'source .chat.: 2 of its 10.*longest has 90.*overlong="drop"'):
        load(tmp_path)
    with pytest.warns(DataWarning, match="2 longer than T=32 are left out"):
        assert seen_in_an_epoch(load(tmp_path, overlong="drop")) == set(chats[2:])
    with pytest.warns(DataWarning, match="cut short"):  # and the one that has not answered by then is dropped
        assert seen_in_an_epoch(load(tmp_path, overlong="truncate")) == {
            tuple(x[:32] for x in chats[0]),
            *chats[2:],
        }
    with pytest.raises(DataError, match="10 of its 10"):
        load(tmp_path, T=8, overlong="drop")


def test_turns_that_only_eos_marks_are_not_taken_for_chats(tmp_path):
    write_chats(tmp_path, "chat", [9] * 20, "after", silent=range(0, 20, 2))
    with pytest.raises(DataError, match=r"10 of its 20 chats have no token that is trained on.*index"):
        load(tmp_path)


@pytest.mark.parametrize("chosen", [{"packing": "windows"}, {"sampling": "random"}])
def test_windows_are_given_when_asked_for_and_their_state_goes_on_unasked(tmp_path, chosen):
    write_chats(tmp_path, "chat", [20] * 30)
    first, resumed = load(tmp_path, **chosen), load(tmp_path)
    assert (first.next().inp != 0).all() and first.state_dict()["format"] == 2
    resumed.load_state_dict(first.state_dict())
    assert_same(take(resumed, 5), take(first, 5))
    with pytest.raises(DataError, match="the packing of chat was 30 whole chats"):
        load(tmp_path, **chosen).load_state_dict(load(tmp_path).state_dict())


@pytest.mark.parametrize("packing", [None, "documents"])
def test_a_run_that_cut_its_overlong_chats_goes_on_as_the_error_advises(tmp_path, packing):
    write_chats(tmp_path, "chat", [20, 50] * 15)
    state = load(tmp_path, packing="windows").state_dict()
    if packing:  # as 0.2 saved it
        state["fingerprint"]["packing"] = packing
    with pytest.raises(DataError, match='own rows with overlong="drop"'):
        load(tmp_path, packing=packing)
    with pytest.warns(DataWarning, match="left out"):
        resumed = load(tmp_path, packing=packing, overlong="drop")
        resumed.load_state_dict(state)
    assert resumed.packing == (packing or "windows") and (resumed.next().inp != 0).all()


def test_chats_may_join_a_run_of_plain_text(tmp_path):
    formats.write_corpus(tmp_path, {"web": [700]})
    chats = write_chats(tmp_path, "chat", [9, 12, 20] * 9)
    first, second, third = (
        load(tmp_path, {"web": 1}),
        load(tmp_path, allow_changes=True),
        load(tmp_path, {"web": 1}),
    )
    take(first, 3)
    with pytest.warns(DataWarning, match="goes on from step 3"):
        second.load_state_dict(first.state_dict())
    first.set_weights({"chat": 1})
    third.load_state_dict(first.state_dict())
    assert seen_in_an_epoch(first) == seen_in_an_epoch(second) == seen_in_an_epoch(third) == set(chats)
