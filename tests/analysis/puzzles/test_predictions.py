import os
import pickle
import warnings

import numpy as np
import pytest
import torch

from nbkit import DataError, DataWarning, PuzzleDataset, score, vote
from nbkit.analysis.puzzles.votes import is_submission

ONE, TWO = {"input": [[1]], "output": [[1, 1]]}, {"input": [[2, 0]], "output": [[2], [3]]}
TASKS = {"a": {"train": [ONE], "test": [ONE, TWO]}, "b": {"train": [ONE], "test": [TWO]}}


@pytest.fixture(scope="module")
def dataset():
    return PuzzleDataset(TASKS, "test", test_set_mode=True, output_mode="sequence", augment=3)


@pytest.fixture(scope="module")
def saved(dataset):
    """What TRM saves for a perfect model: 12 rows."""
    batches = list(dataset)
    names = {"inputs": "inputs", "preds": "labels", "puzzle_identifiers": "puzzle_id"}
    return {name: torch.cat([batch[key] for batch in batches]) for name, key in names.items()}


def test_files_of_each_kind_vote_together_and_every_row_once(dataset, saved, tmp_path):
    many = {name: torch.cat([rows] * 100) for name, rows in saved.items()}  # more than are read at once
    torch.save(many | {"q_halt_logits": torch.zeros(1200).bfloat16()}, tmp_path / "all_preds.0")
    logits = {"logits": torch.eye(12).bfloat16()[saved["preds"]], **saved}
    del logits["preds"]
    torch.save([logits, logits], tmp_path / "all_preds.1")
    np.savez_compressed(tmp_path / "all_preds.npz", **saved)
    votes = vote(tmp_path / "all_preds.*", dataset)
    assert list(votes.table().answer_votes) == [4 * 103] * 3
    assert list(vote(str(tmp_path / "all_preds.npz"), dataset).table().votes) == [4] * 3

    votes.save(tmp_path / "answers.0")
    assert score(tmp_path / "answers.0", TASKS) == (1, 1, 1)
    assert is_submission(tmp_path / "answers.0") and not is_submission(tmp_path / "all_preds.*")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda content, path: np.savez(path, **content),
        lambda content, path: path.write_bytes(pickle.dumps(content)),
    ],
)
def test_no_pickle_is_run(dataset, saved, tmp_path, save):
    save(saved | {"preds": MakesFolder(tmp_path / "ran")}, tmp_path / "run.npz")
    with pytest.raises(DataError, match=r"run\.npz: .*(could run code|read safely)"):
        vote(tmp_path / "run.npz", dataset)
    assert not (tmp_path / "ran").exists()


def test_a_bad_file_is_named_with_its_fault(dataset, saved, tmp_path):
    path = tmp_path / "run.pt"
    with pytest.raises(DataError, match=r"run\.pt: no file matches"):
        vote(path, dataset)
    for content, fault in [
        ({"preds": saved["preds"]}, "mapping with inputs.* has preds"),
        (saved["preds"], "is a Tensor"),
        (7, "is a int"),
        (saved | {"preds": saved["preds"][:5]}, r"12 ids .* shape \(5, 900\)"),
    ]:
        torch.save(content, path)
        with pytest.raises(DataError, match=rf"run\.pt: .*{fault}"):
            vote(path, dataset)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match=r"run\.pt: this is damaged"):
        vote(path, dataset)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda tokens: tokens.view(-1, 30, 30),
        lambda tokens: torch.eye(12)[tokens].mT,
        lambda tokens: torch.eye(12)[tokens].mT.reshape(-1, 12, 30, 30),
    ],
)
def test_tokens_in_the_shapes_that_convolutions_and_losses_use(dataset, saved, reshape):
    assert score(vote(saved | {"preds": reshape(saved["preds"])}, dataset), TASKS) == (1, 1, 1)


@pytest.mark.parametrize("channels", [11, 12])
def test_beside_one_hot_inputs_a_grid_counts_channels(channels):
    grids = PuzzleDataset(TASKS, "test", test_batch_size=16, augment=3, num_colors=channels)
    [batch] = grids
    for preds in (batch.test_out, batch.test_out.argmax(dim=1)):
        assert score(vote(batch._asdict() | {"preds": preds}, grids), TASKS) == (1, 1, 1)
    assert not is_submission(batch._asdict())


def test_a_model_that_never_ends_its_grids_is_told_so(dataset, saved):
    with pytest.warns(DataWarning, match="12 of 12 predictions fill the whole canvas"):
        vote(saved | {"preds": saved["preds"].clamp(min=2)}, dataset)


def test_votes_of_one_rank_or_of_nothing_are_noticed(saved):
    rank = PuzzleDataset(
        TASKS, "test", rank=0, num_replicas=2, test_batch_size=2, output_mode="sequence", augment=3
    )
    predictions = (batch | {"preds": batch["labels"]} for batch in rank)
    with pytest.raises(DataError, match="6 of the 12 predictions that 2 ranks make"):
        vote(predictions, rank)
    with pytest.raises(DataError, match="There are no predictions"):
        vote(predictions, rank)
    with warnings.catch_warnings(action="error"):
        vote(saved, rank)


def test_incomplete_predictions_give_no_total_without_saying_so(dataset, saved, tmp_path):
    with pytest.warns(DataWarning, match="only . of the 12 predictions"):
        of_one_task, of_fewer_variants = (
            vote({key: rows[kept] for key, rows in saved.items()}, dataset) for kept in (slice(8), [0, 1, 8])
        )
    assert "only 3 of the 12 predictions" in str(score(of_fewer_variants, TASKS))
    with pytest.raises(DataError, match="no prediction for 1 test: b test 0"):
        score(of_one_task, TASKS)
    with pytest.warns(DataWarning):
        of_one_task.save(tmp_path / "part.json")
        assert "1 of 3 tests are missing" in str(score(tmp_path / "part.json", TASKS))


@pytest.mark.parametrize("mode", ["v3", "sequence"])
def test_a_model_is_run_in_batches_and_spared_the_padding(mode):
    sizes = []

    def model(batch):
        answers = batch.test_out if mode == "v3" else batch["labels"]
        sizes.append(len(answers))
        return answers if mode == "v3" else {"preds": answers}

    votes = vote(model, PuzzleDataset(TASKS, "test", global_batch_size=5, augment=3, output_mode=mode))
    assert sizes == [5, 5, 2] and score(votes, TASKS) == (1, 1, 1)
    assert votes.as_written["b", 0].tolist() == TWO["output"]
