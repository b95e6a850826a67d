import hashlib
import json
import pickle
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from nbkit import MixtureLoader
from nbkit.core.errors import DataError
from nbkit.core.order import random_bits
from nbkit.mixture import packing, reader
from nbkit.mixture.packing import plan_block, share_cut, shuffle_by_blocks
from tests.mixture import formats
from tests.mixture.formats import EOS
from tests.mixture.masked import Token, counts

PINNED = Path(__file__).parents[1] / "fixtures/v2/packed_stream.json"


def packed(data_dir, weights, T, B, **more):
    settings = {"sampling": "exact", "packing": "documents", "device": "cpu", "prefetch": 0} | more
    return MixtureLoader("train", weights, T, B, data_dir=data_dir, **settings)


def slow_pair(waiting, room):
    high = max(number for number, each in enumerate(waiting) if len(each) <= room)
    for _ in range(8):
        partners = [low for low in range(high) if len(waiting[low]) + len(waiting[high]) >= room]
        if not partners:
            break
        low = partners[0]
        if len(waiting[low]) + len(waiting[high]) == room:
            return [waiting[high], waiting[low]]
        high = max((n for n, each in enumerate(waiting) if len(each) + len(waiting[low]) <= room), default=0)
    return None


def slow_plan(starts, size, T):
    """Rows, each a list of pieces, each a range of tokens."""
    rows, waiting, full, remainders = [], [], [], []
    for begin, end in pairwise(sorted({0, size * T, *starts})):
        piece = range(begin, end)
        if len(piece) <= T and begin in starts and end in starts:
            waiting.append(piece)
            continue
        while len(piece) >= T:
            full.append(piece[:T])
            piece = piece[T:]
        remainders += [piece] if piece else []
    scraps = full + remainders
    waiting.sort(key=len)
    while len(rows) < size:
        row = []
        while room := T - sum(map(len, row)):
            fitting = [each for each in waiting if len(each) <= room]
            if not fitting:
                scrap = (scraps or waiting).pop()
                row.append(scrap[:room])
                scraps += [scrap[room:]] if scrap[room:] else []
                continue
            longest = len(fitting[-1])
            pair = slow_pair(waiting, room) if longest < room <= 2 * longest else None
            row += pair or fitting[-max(room // longest - 1, 1) :]
            waiting = [each for each in waiting if each not in row]
        rows.append(row)
    return rows


def random_lengths(rng, T, tokens):
    lengths = np.ceil(rng.lognormal(np.log(T * rng.uniform(0.05, 1)), rng.uniform(0, 1.2), tokens))
    if rng.random() < 0.3:
        lengths[1] = 140 * T  # longer than two blocks
    return lengths[: lengths.cumsum().searchsorted(tokens) + 1].astype(int)


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_is_the_slow_one_and_holds_each_token_once(seed):
    rng = np.random.default_rng(seed)
    T, size = int(rng.choice([1, 2, 7, 50, 300])), int(rng.integers(1, 65))
    edges = np.append(0, random_lengths(rng, T, (size + 1) * T).cumsum()) - rng.integers(2)
    starts = edges[(edges >= 0) & (edges <= size * T)]
    begins, lengths, firsts = plan_block(starts, size, T)
    pieces = [range(begin, begin + length) for begin, length in zip(begins, lengths, strict=True)]
    rows = [pieces[low:high] for low, high in pairwise(firsts)]
    assert rows == slow_plan(set(starts.tolist()), size, T)
    assert [sum(map(len, row)) for row in rows] == [T] * size
    assert sorted(token for piece in pieces for token in piece) == list(range(size * T))
    # Inside a row, only a document that is longer than a row may break off.
    bounds = np.unique([0, *starts, size * T])
    broken = [piece.stop for row in rows for piece in row[:-1] if piece.stop not in bounds]
    assert (np.diff(bounds)[bounds.searchsorted(broken) - 1] > T).all()


def write_source(data_dir, name, rng, T):
    """Each shard's `Token`s, for a source of a random kind."""
    delimiter, masked = rng.choice(["after", "before", "index"]), rng.random() < 0.5
    folder = formats.source_folder(data_dir, name)
    shards = []
    for number in range(rng.integers(1, 4)):
        lengths = random_lengths(rng, T, int(rng.integers(2 * T, 150 * T)))
        documents = [rng.integers(100, 30_000, length).tolist() for length in np.maximum(lengths, 2)]
        if delimiter == "index":
            formats.indexed(folder / str(number), [documents[0], [], *documents[1:]])
            mask_path = folder / f"{number}.loss_mask"
        else:
            for document in documents:
                document[-1 if delimiter == "after" else 0] = EOS
            dtype = rng.choice(["<u2", "<u4", ">i4", "<i8"])
            np.save(folder / f"token_ids_part_{number}.npy", np.concatenate(documents).astype(dtype))
            mask_path = folder / f"labels_mask_part_{number}.npy"
        tokens = [
            Token(token, name, place == 0, not masked or bool(rng.random() < 0.6))
            for document in documents
            for place, token in enumerate(document)
        ]
        if masked:
            np.array([token.trained for token in tokens]).tofile(mask_path)
        shards.append(tokens)
    return shards


def slow_rows(shards, T):
    """Every row of a source, as (inp, tgt, doc, loss_mask)."""
    earlier = 0
    for tokens in shards:
        size = (len(tokens) - 1) // T
        edges = [window for window in range(1, size) if (earlier + window) % 64 == 0]
        earlier += size
        for low, high in pairwise([0, *edges, size]):
            block = tokens[low * T : high * T + 1]
            starts = {place for place, token in enumerate(block) if token.opens}
            for row in slow_plan(starts, high - low, T):
                places = [place for piece in row for place in piece]
                targets = [*places[1:], places[-1] + 1]
                seams = {piece[-1] for piece in row[:-1]}
                kept = tuple(place not in seams and counts(block[place + 1]) for place in places)
                yield (
                    tuple(block[place].id for place in places),
                    tuple(
                        block[place].id if each else -100 for place, each in zip(targets, kept, strict=True)
                    ),
                    tuple(number for number, piece in enumerate(row) for _ in piece),
                    kept,
                )


@pytest.mark.filterwarnings("ignore")  # that delimiters are detected
@pytest.mark.parametrize("seed", range(12))
def test_each_epoch_is_the_slow_rows_once_and_shares_hold(tmp_path, seed):
    rng = np.random.default_rng(seed)
    T = int(rng.choice([3, 4, 16]))
    expected = {name: Counter(slow_rows(write_source(tmp_path, name, rng, T), T)) for name in "abc"}
    weights = {name: rows.total() for name, rows in expected.items()}
    total = sum(weights.values())
    # Sources with masks are packed so only in a run that 0.2 began.
    state = packed(tmp_path, weights, T, 32, eos_id=EOS, seed=seed, packing="windows").state_dict()
    state["fingerprint"]["packing"] = "documents"
    loader = packed(tmp_path, weights, T, 32, eos_id=EOS, seed=seed, overlong="truncate")
    loader.load_state_dict(state)
    seen = {name: [] for name in weights}
    for step in range(2 * total // 32 + 2):
        batch = loader.next()
        for source, *row in zip(
            *(each.tolist() for each in (batch.source, *batch, batch.loss_mask)), strict=True
        ):
            seen[loader.sources[source]].append(tuple(map(tuple, row)))
        assert all(abs(len(seen[name]) - 32 * (step + 1) * weights[name] / total) <= 2 for name in seen)
    for name, size in weights.items():
        assert Counter(seen[name][:size]) == Counter(seen[name][size : 2 * size]) == expected[name]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Made by arithmetic that cannot change. "long" has several groups of blocks at T = 32."""
    data_dir = tmp_path_factory.mktemp("packing")
    for key, (name, size, mean) in enumerate(
        [("long", 150_001, 9), ("long", 290_000, 30), ("short", 999, 5)]
    ):
        bits = random_bits(key, np.arange(size))
        tokens = np.where(bits % mean == 0, EOS, 100 + (bits >> 50))
        tokens[-1] = EOS
        tokens.astype("<u2").tofile(formats.source_folder(data_dir, name) / f"{key}.bin")
    (data_dir / "tok/meta.json").write_text(json.dumps({"eos_id": EOS, "dtype": "uint16"}))
    return data_dir


WEIGHTS = {"long": 3, "short": 1}


def digest(batch, tgt=None):
    tensors = (batch.inp, batch.tgt if tgt is None else tgt, batch.doc, batch.loss_mask)
    arrays = [each.numpy().astype("<i8") for each in tensors]
    return hashlib.sha256(np.stack(arrays).tobytes()).hexdigest()[:16]


def test_the_stream_is_pinned(corpus):
    pinned = json.loads(PINNED.read_text())
    loader = packed(corpus, WEIGHTS, 32, 64, seed=5)
    for step, wanted in pinned.items():
        batch, lasts = loader.batch(int(step)), loader.locate(int(step), pieces=True).groupby("row").last()
        # The digests are of every target, also those that are now -100.
        following = [np.fromfile(each.file, "<u2")[each.offset + each.tokens] for each in lasts.itertuples()]
        tgt = torch.cat([batch.inp[:, 1:], torch.tensor(np.array(following, np.int64))[:, None]], dim=1)
        assert digest(batch, tgt) == wanted and torch.equal(batch.tgt, tgt.where(batch.loss_mask, -100))


def test_any_step_any_ranks_and_a_pickled_copy_give_one_stream(corpus):
    with packed(corpus, WEIGHTS, 32, 12, prefetch=2) as whole:
        for _ in range(7):
            whole.next()
        ranks = [packed(corpus, WEIGHTS, 32, 4, rank=rank, world_size=3) for rank in range(3)]
        for loader in ranks:
            loader.load_state_dict(json.loads(json.dumps(whole.state_dict())))
        for step in range(7, 12):
            batch = whole.next()
            assert digest(batch) == digest(whole.batch(step))
            assert torch.equal(torch.cat([loader.next().tgt for loader in ranks]), batch.tgt)
            ranks[1] = pickle.loads(pickle.dumps(ranks[1]))


def test_locate_leads_back_to_the_text(corpus):
    loader = packed(corpus, WEIGHTS, 32, 16)
    rows = [[] for _ in range(16)]
    pieces = loader.locate(3, pieces=True)
    for piece in pieces.itertuples():
        rows[piece.row] += np.fromfile(piece.file, "<u2", piece.tokens, offset=2 * piece.offset).tolist()
    assert rows == loader.batch(3).inp.tolist()
    assert loader.locate(3).offset.tolist() == pieces.groupby("row").offset.first().tolist()


@pytest.mark.parametrize("size", [1, 63, 64, 65, 4096, 8191, 8192, 13_001])
def test_the_order_is_a_shuffle(size):
    order = shuffle_by_blocks(np.full(size, 3, np.uint64), np.arange(size), np.full(size, size))
    assert sorted(order) == list(range(size))


def test_a_batch_comes_from_many_blocks_all_over_the_source():
    size, count = 10**7 + 5, 3 * 4096
    for first in (0, size - count):
        places = first + np.arange(count)
        order = shuffle_by_blocks(np.full(count, 3, np.uint64), places, np.full(count, size))
        for blocks in (order // 64).reshape(-1, 64):
            # 64 draws from 64 blocks meet 41 of them on average.
            assert len(set(blocks)) >= 30
            assert np.bincount(np.unique(blocks, return_inverse=True)[1]).max() <= 8
            assert np.ptp(blocks) > size / 64 / 2


def test_each_block_is_planned_once_an_epoch_and_a_full_cache_changes_nothing(corpus, monkeypatch):
    planned = []
    monkeypatch.setattr(reader, "plan_block", lambda *given: planned.append(0) or plan_block(*given))
    loader = packed(corpus, {"long": 1}, 32, 128)
    rows = 150_000 // 32 + 289_999 // 32
    digests = [digest(loader.batch(step)) for step in range(rows // 128)]
    assert len(planned) == -(-rows // 64) + 1  # one block is split between the two shards
    planned.clear()
    monkeypatch.setattr(packing, "_MOST_PLAN_BYTES", 5000)
    loader = packed(corpus, {"long": 1}, 32, 128)
    assert [digest(loader.batch(step)) for step in (9, 10, 11)] == digests[9:12]
    assert len(planned) > 100  # of 64 blocks, so plans were dropped


@pytest.mark.parametrize(
    ("median", "sigma"), [(143, 0.35), (300, 1), (600, 0.5), (600, 1.2), (1000, 1), (1000, 0.5)]
)
def test_at_most_one_in_a_hundred_is_cut(median, sigma):
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(median), sigma, 20_000)).astype(int)
    cut = share_cut(lengths, 2048)
    assert cut["documents"] <= 0.01 < 0.05 < cut["windows"]


@pytest.mark.parametrize("packing", ["windows", "documents"])
def test_the_share_cut_is_what_an_epoch_cuts(tmp_path, packing):
    T = 64
    lengths = np.ceil(np.random.default_rng(0).lognormal(3, 1, 500)).astype(int) + 1
    documents = [[100 + number] * (length - 1) for number, length in enumerate(lengths)]
    rows = (formats.raw(formats.source_folder(tmp_path, "a"), documents).size - 1) // T
    batch = packed(tmp_path, {"a": 1}, T, rows, eos_id=EOS, dtype="uint16", packing=packing).next()
    pieces = {tuple(each.tolist()) for each in batch.inp.flatten().split(batch.cu_seqlens.diff().tolist())}
    fit = np.flatnonzero((lengths <= T) & (lengths.cumsum() <= rows * T))
    cut = [(*documents[number], EOS) not in pieces for number in fit]
    assert 0 < np.mean(cut) == share_cut(lengths, T)[packing]


@pytest.mark.slow
def test_gsm8k(real_data, from_hub):
    from transformers import AutoTokenizer

    rows = map(json.loads, (real_data / "prompts/gsm8k_train.jsonl").read_text().splitlines())
    ids = from_hub(AutoTokenizer, "gpt2")([f"{row['question']}\n{row['answer']}" for row in rows]).input_ids
    assert share_cut([len(each) + 1 for each in ids], 2048)["documents"] <= 0.01


def test_batches_of_many_pieces_are_read_one_at_a_time(corpus, monkeypatch):
    """A seek waits for the read in progress."""
    reads = []
    collate = reader.collate
    monkeypatch.setattr(reader, "collate", lambda *given: reads.append(0) or collate(*given))

    def stream():
        reads.clear()
        loader = packed(corpus, WEIGHTS, 32, 8)
        return [digest(loader.next()) for _ in range(31)]

    together = stream()
    assert len(reads) < 10
    monkeypatch.setattr(reader, "_READ_PIECES", 8)
    assert stream() == together and len(reads) == 31


def test_a_shard_that_shrank_is_named(tmp_path):
    loader = packed(formats.write_corpus(tmp_path, {"a": [500]}), {"a": 1}, 8, 4)
    path = tmp_path / "tok/train/a/0.bin"
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(DataError, match=r"0\.bin.*size has changed"):
        loader.next()
