"""Random runs of changes on a few prompts, against a model that makes one draw at a time."""

import json
import random

import pytest

from nbkit import PromptLoader, RLJSONLDataset
from tests.prompts.helpers import TOKENIZER

BATCH = 3


class Model:
    """It knows each draw of an unweighted epoch. With weights it knows the group, and what that may give."""

    def __init__(self, groups, orders):
        self.groups, self.orders = groups, orders
        self.included = set(range(len(groups)))
        self.weights = self.due = None
        self.epoch = -1
        self.begin_epoch()

    def begin_epoch(self):
        self.epoch, self.has_begun, self.left = self.epoch + 1, False, len(self.included)
        if not self.weights:
            self.pending = set(self.included)

    def members(self, group):
        return {row for row in self.included if self.groups[row] == group}

    def draw(self, row):
        if self.weights:
            live = {group: weight for group, weight in self.weights.items() if weight and self.members(group)}
            group = min(live, key=lambda group: self.due[group] / live[group])
            wait = self.due[group] / live[group]
            for each, weight in live.items():
                self.due[each] += (each == group) - wait * weight
            if not self.pending & self.members(group):
                self.pending |= self.members(group)
            assert self.groups[row] == group
        else:
            assert row == next(row for row in self.orders[self.epoch] if row in self.pending)
        self.pending.remove(row)
        self.has_begun, self.left = True, self.left - 1

    def exclude(self, rows):
        self.included -= rows
        self.left = max(0, self.left - len(self.pending & rows)) if self.has_begun else len(self.included)
        self.pending -= rows

    def set_weights(self, weights):
        if self.weights and not weights:
            self.pending = self.pending if self.has_begun else set(self.included)
            self.left, self.due = len(self.pending), None
        self.weights = weights

    def can_draw(self, included, weights):
        return any(not weights or weights[self.groups[row]] for row in included)


@pytest.fixture(scope="module")
def dataset():
    return RLJSONLDataset([{"text": "a", "group": name} for name in "abacabaadabcab"], TOKENIZER, 9)


@pytest.mark.parametrize("seed", range(40))
def test_every_draw_and_every_epochs_end_is_the_models(dataset, seed):
    rng = random.Random(seed)
    dataset = dataset.select(range(rng.randint(2, len(dataset))))
    groups = [dataset.record(row)["group"] for row in range(len(dataset))]
    names = list(dict.fromkeys(groups))
    plain = PromptLoader(dataset, len(dataset), seed=seed, prefetch=0)
    model = Model(groups, [next(iter(plain))["index"].tolist() for _ in range(5)])

    def new_loader():
        return PromptLoader(dataset, BATCH, by="group", seed=seed, prefetch=seed % 2)

    def change(loader):
        rows = set(rng.sample(range(len(groups)), rng.choice([0, 1, 2])))
        weights = rng.choice([None, *[{name: rng.choice([0, 1, 9]) * rng.random() for name in names}] * 3])
        if rng.random() < 0.5 and model.can_draw(model.included - rows, model.weights):
            loader.exclude(rows)
            model.exclude(rows)
        elif model.can_draw(model.included, weights):
            loader.set_weights(weights)
            model.set_weights(weights)
            if weights and not model.due:  # the first waits are random
                model.due = dict(zip(names, loader.state_dict()["schedule"]["due"], strict=True))

    loader, batches = new_loader(), None
    while model.epoch < 5:
        action = rng.choice(["change", "draw", "draw", "resume"])
        if action == "change":
            change(loader)
        elif action == "resume":
            state = json.loads(json.dumps(loader.state_dict()))
            loader, batches = new_loader(), None
            loader.load_state_dict(state)
        else:
            batches = batches or iter(loader)
            rows = next(batches)["index"].tolist()
            assert len(rows) == min(BATCH, model.left)
            for row in rows:
                model.draw(row)
        if not model.left:
            assert batches is None or next(batches, None) is None
            batches = None
            model.begin_epoch()
        assert (loader.epoch, len(loader)) == (model.epoch, -(-len(model.included) // BATCH))
