import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from nbkit import DataError, MixtureLoader, Prefetcher
from tests.loaders import assert_same
from tests.mixture.masked import counts, random_kinds, write_sources
from tests.runtime.test_device import Spy

pytestmark = pytest.mark.filterwarnings("ignore::nbkit.DataWarning")  # of short shards and delimiters

PLAIN = {"web": ("after", False), "math": ("after", False)}
MASKED = {"web": ("after", False), "chat": ("index", True)}
FIELDS = ("inp", "tgt", "doc", "position_ids", "loss_mask", "source", "step")


@pytest.fixture
def load(tmp_path):
    def make(kinds, **options):
        write_sources(tmp_path, np.random.default_rng(0), kinds, 8)
        options = {"data_dir": tmp_path, "device": "cpu", "prefetch": 0, "overlong": "drop"} | options
        return MixtureLoader("train", dict.fromkeys(kinds, 1), 8, 4, **options)

    return make


def fields(batch):
    return {name: getattr(batch, name) for name in FIELDS}


@pytest.mark.parametrize("seed", range(30))
def test_sources_steps_and_masks_equal_a_plain_loop(tmp_path, seed):
    rng = np.random.default_rng(seed)
    kinds, T, B = random_kinds(rng), int(rng.integers(1, 12)), int(rng.integers(1, 10))
    files = write_sources(tmp_path, rng, kinds, T)
    options = {"data_dir": tmp_path, "device": "cpu", "sampling": ["random", "exact"][seed % 2]}
    options["packing"], masked = "windows", any(masked for _, masked in kinds.values())
    with MixtureLoader("train", dict.fromkeys(kinds, 1), T, B, rank=1, world_size=2, **options) as loader:
        for step, batch in zip(range(12), loader, strict=False):
            places = loader.locate(step).itertuples()
            rows = [files[place.file][place.offset : place.offset + T + 1] for place in places]
            assert batch.step == loader.batch(step).step == step
            assert batch.source.dtype == torch.int64
            assert [loader.sources[number] for number in batch.source] == [row[0].source for row in rows]
            targets = [[-100 if masked and not counts(each) else each.id for each in row[1:]] for row in rows]
            assert batch.tgt.tolist() == targets
            assert batch.loss_mask.tolist() == [list(map(counts, row[1:])) for row in rows]


@pytest.mark.parametrize("kinds", [PLAIN, MASKED])
def test_each_output_holds_the_same_batch(load, kinds):
    batch = load(kinds).batch(3)
    assert_same(load(kinds, output="dict").batch(3), fields(batch))
    targets = [
        [token if kept else -100 for token, kept in zip(*row, strict=True)]
        for row in zip(batch.tgt.tolist(), batch.loss_mask.tolist(), strict=True)
    ]
    labels = [[-100, *row[:-1]] for row in targets]
    wanted = {"input_ids": batch.inp, "labels": torch.tensor(labels), "position_ids": batch.position_ids}
    wanted |= {"shift_labels": torch.tensor(targets), "use_cache": False, "source_ids": batch.source}
    wanted |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], batch.cu_seqlens)
    wanted |= dict.fromkeys(["max_length_q", "max_length_k"], int(batch.position_ids.max()) + 1)
    assert_same(load(kinds, output="transformers").batch(3), wanted)


@pytest.mark.parametrize("output", ["tuple", "dict", "transformers"])
@pytest.mark.parametrize("kinds", [PLAIN, MASKED])
def test_a_device_gets_the_same_and_is_never_waited_for(load, monkeypatch, kinds, output):
    def first(device):
        batch = load(kinds, output=output, device=device).next()
        return fields(batch) if output == "tuple" else batch

    wanted = first("cpu")
    for name, value in first("meta").items():  # which has no values, so whatever waits for them raises
        if torch.is_tensor(value):
            assert (value.is_meta, value.shape, value.dtype) == (True, wanted[name].shape, wanted[name].dtype)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with Spy() as spy:
        assert_same(first("cuda"), wanted)
    assert len(spy.pins) == len(spy.copies) == (5 if output == "transformers" else 4)


@pytest.mark.parametrize("kinds", [PLAIN, MASKED])
def test_copies_and_moves_keep_everything(load, kinds):
    batch = load(kinds).batch(5)
    with Spy():
        moved = [batch.pin_memory(), batch.to(torch.device("cuda"))]
    for same in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), *moved):
        assert_same(fields(same), fields(batch))
    assert all(same.doc is not batch.doc for same in moved)


def test_a_prefetcher_moves_everything(load):
    [moved] = Prefetcher([load(MASKED).batch(5)], device="meta")
    assert moved.step == 5 and moved.source.is_meta and moved.loss_mask.is_meta


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_keeps_everything(load, workers):
    loader = load(MASKED)
    batches = DataLoader(loader, batch_size=None, num_workers=workers)
    for step, batch in zip(range(4), batches, strict=False):
        assert_same(fields(batch), fields(loader.batch(step)))


@pytest.mark.parametrize("kinds", [PLAIN, MASKED])
def test_a_batch_of_three_tensors_never_trains_on_what_it_cannot_tell(load, kinds):
    batch = load(kinds).batch(0)
    flipped = type(batch)(*(part.flip(0) for part in batch))
    assert torch.equal(flipped.loss_mask[:, :-1], batch.loss_mask.flip(0)[:, :-1])
    assert not flipped.loss_mask[:, -1].any() and flipped.source is flipped.step is None


def test_a_batch_is_indexed_like_its_three_tensors(load):
    batch = load(PLAIN).batch(0)
    assert len(batch) == 3 and batch[1] is batch.tgt and batch[:2] == (batch.inp, batch.tgt)


def test_repeats_never_lie_at_an_offset_in_their_storage(tmp_path, monkeypatch):
    """Which crashes MPS up to torch 2.9. A batch of one document has a single, and so contiguous, count."""
    offsets, real = [], torch.Tensor.repeat_interleave

    def spy(values, repeats, **options):
        offsets.append(repeats.storage_offset())
        return real(values, repeats, **options)

    monkeypatch.setattr(torch.Tensor, "repeat_interleave", spy)
    write_sources(tmp_path, np.random.default_rng(0), PLAIN, 1)
    MixtureLoader("train", {"web": 1}, 1, 1, data_dir=tmp_path, device="meta", prefetch=0).next()
    assert offsets == [0]


def test_the_tensors_load_as_plain_weights(load):
    batch, file = load(MASKED).batch(0), io.BytesIO()
    torch.save(list(batch), file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True), list(batch))


def test_a_mask_that_is_changed_in_place_is_the_callers_own(load):
    batch = load(MASKED).batch(0)
    batch.loss_mask.zero_()
    assert batch.loss_mask.any()


def test_a_mask_file_that_was_cut_short_is_named(load, tmp_path):
    loader = load({"chat": ("index", True)})
    (tmp_path / "tok/train/chat/0.loss_mask").write_bytes(b"\1")
    with pytest.raises(DataError, match=r"0\.loss_mask"):
        loader.next()
