"""From one epoch to the next: the prefetcher's head start, and a state saved between the two."""

import gc
import json
import threading

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import nbkit
from nbkit import SAMPLES
from tests.loaders import EPOCH, assert_same, endless, prompts, puzzles, take

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")

with_epochs = pytest.mark.parametrize("make", [puzzles, prompts])


def watch(loader, made):
    """Call `made(epoch, position)` as the thread finishes each batch."""
    batches = loader._stream.batches

    def watched(epoch, positions):
        for position, batch in zip(positions, batches(epoch, positions), strict=True):
            made(epoch, position)
            yield batch

    loader._stream.batches = watched


@with_epochs
def test_the_next_epoch_is_made_before_it_begins_and_only_once(make):
    made, ahead = [], threading.Event()

    def note(*place):
        made.append(place)
        if place == (1, 2):
            ahead.set()

    with make(prefetch=0) as plain, make(prefetch=3) as loader:
        watch(loader, note)
        got = take(loader, EPOCH)
        assert ahead.wait(60)
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, EPOCH)
        assert_same(got + take(loader, 99), take(endless(plain), 2 * EPOCH))
    assert made == [divmod(number, EPOCH) for number in range(len(made))]


@with_epochs
def test_a_head_start_on_another_epoch_is_not_used(make):
    with make() as loader:
        state = loader.state_dict()
        first = take(loader, 99)
        loader.load_state_dict(state)
        assert_same(take(loader, 99), first)


@with_epochs
@pytest.mark.parametrize("closing", [True, False])
def test_the_head_start_ends_with_the_loader(make, closing):
    gc.collect()
    before = set(threading.enumerate())
    loader = make()
    take(loader, 99)
    assert set(threading.enumerate()) > before
    if closing:
        loader.close()
    else:
        del loader
    assert set(threading.enumerate()) <= before


def test_an_error_in_the_next_epoch_waits_for_that_epoch():
    def fail(epoch, position):
        if epoch:
            raise OSError("the disk went away")

    with puzzles() as loader:
        watch(loader, fail)
        assert len(list(loader)) == EPOCH
        with pytest.raises(OSError, match="went away"):
            list(loader)


def test_an_epoch_that_is_never_run_is_neither_counted_nor_warned_of(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in ["long " * 50, "short"]))
    dataset = nbkit.RLJSONLDataset(path, SAMPLES / "tok/tokenizer", 16)
    ahead = threading.Event()
    with nbkit.PromptLoader(dataset, 1, shuffle=False, device="cpu") as loader:
        watch(loader, lambda *place: place == (1, 1) and ahead.set())
        loader.load_state_dict(loader.state_dict() | {"position": 1})
        assert len(list(loader)) == 1 and ahead.wait(60)
        assert (dataset.counts["read"], dataset.counts["truncated"]) == (1, 0)
        with pytest.warns(nbkit.DataWarning, match="truncated"):
            list(loader)


def test_torchdata_does_not_tell_its_workers_whether_a_saved_loop_had_ended():
    """So a loop that is resumed after its last batch is empty, as docs/training.md says.

    After a loop that had ended, torchdata starts workers on the saved states only to discard them. If they
    went on to the next epoch by themselves, that epoch would be lost.
    """

    def wrap(dataset):
        return StatefulDataLoader(dataset, batch_size=None, num_workers=2)

    def resumed_loops(dataset, state):
        resumed = wrap(dataset)
        resumed.load_state_dict(state)
        return [len(list(resumed)) for _ in range(2)]

    def states(dataset):
        wrapped = wrap(dataset)
        batches = iter(wrapped)
        for _ in range(EPOCH):
            next(batches)
        inside = wrapped.state_dict()
        assert list(batches) == []
        return inside, wrapped.state_dict()

    inside, after = states(puzzles())
    assert [key for key in inside if inside[key] != after[key]] == ["_iterator_finished"]
    assert resumed_loops(puzzles(), after) == [EPOCH, EPOCH]
    assert resumed_loops(puzzles(), inside) == [0, EPOCH]
    assert resumed_loops(range(EPOCH), states(range(EPOCH))[0]) == [0, EPOCH]
