import pytest
import torch

from nbkit import DataError, DataWarning, build_puzzles, cli, score
from tests.puzzles.plain import write_json

ONE, TWO = {"input": [[1]], "output": [[1, 1]]}, {"input": [[2, 0]], "output": [[2], [3]]}
DEMO = {"input": [[4, 5, 6]], "output": [[6, 5, 4]]}
TASKS = {"a": {"train": [DEMO], "test": [ONE, TWO]}, "b": {"train": [DEMO], "test": [TWO]}}


def entry(answer, index=0):
    return {"attempt_1": None, "attempt_2": {"answer": answer, "metadata": {"pair_index": index}}}


@pytest.fixture
def answers(tmp_path):
    write_json(tmp_path / "run/a.json", [entry(ONE["output"]), entry(TWO["output"], 1)])
    write_json(tmp_path / "run/b.json", [entry(TWO["output"])])
    return write_json(tmp_path / "run/results.json", {"score": 2.0}).parent


def test_arc_prizes_folder_of_answers(answers):
    assert score(answers, TASKS) == (1, 1, 1)
    write_json(answers / "a.json", [entry(ONE["output"]), entry(TWO["output"])])
    assert score(answers, TASKS) == (1, 1, 1)
    write_json(answers / "a.json", [entry(TWO["output"], 1.0)])
    with pytest.warns(DataWarning, match="missing: a test 0"):
        assert score(answers, TASKS).per_task == 0.75
    write_json(answers / "a.json", [entry("I cannot tell."), entry(TWO["output"], 1)])
    with pytest.warns(DataWarning, match="1 attempt is not a grid"):
        assert score(answers, TASKS).per_task == 0.75


def test_check_reads_a_submission_and_scores_it_beside_its_tasks(tmp_path, answers, capsys):
    kaggle = write_json(tmp_path / "mine.json", {"b": [{"attempt_1": [[2], [3]], "attempt_2": [[1], []]}]})
    tasks = write_json(tmp_path / "tasks.json", TASKS)
    for paths, texts in [
        ([answers], ["a submission: 3 attempts at 3 tests", "0 warnings"]),
        ([kaggle], ["1 attempt at 1 test", "task b, test 0, attempt_2: the grid is ragged"]),
        ([kaggle, tasks], ["It scores 50.00%", "2 of 3 tests are missing"]),
    ]:
        assert cli.main(["check", *map(str, paths)]) == 0
        said = capsys.readouterr().out
        assert all(text in said for text in texts), said


@pytest.mark.filterwarnings("ignore:There is no output")
@pytest.mark.parametrize("stand_in", [{}, {"output": [[0]]}], ids=["nbkit", "TRM"])
def test_arrays_built_without_solutions_are_refused(tmp_path, answers, stand_in):
    questions = {
        name: task | {"test": [{"input": pair["input"], **stand_in} for pair in task["test"]]}
        for name, task in TASKS.items()
    }
    build_puzzles([], tmp_path / "arrays", held_out=questions, augment=1)
    for path in (tmp_path / "arrays", tmp_path / "arrays/test_puzzles.json"):
        with pytest.raises(DataError, match="2 tasks have no test outputs"):
            score(answers, path)


def test_one_black_cell_can_be_a_true_answer():
    task = {"train": [{"input": [[1, 2]], "output": [[8]]}], "test": [{"input": [[1, 1]], "output": [[0]]}]}
    assert score({"a": [{"attempt_1": [[0]]}]}, {"a": task}) == (1, 1, 1)


def test_check_scores_only_what_score_does(tmp_path, answers, capsys):
    write_json(tmp_path / "arc/training/c.json", TASKS["b"] | {"test": [DEMO]})
    write_json(tmp_path / "arc/evaluation/set.json", TASKS)
    assert score(answers, tmp_path / "arc") == (1, 1, 1)
    for sets in (["arc"], ["arc/training", "arc/evaluation"]):
        cli.main(["check", *(str(tmp_path / each) for each in sets), str(answers)])
        assert "It scores 100.00% per task\n" in capsys.readouterr().out


def test_a_checkpoints_folder_says_what_it_holds(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "step_9")
    write_json(tmp_path / "config.json", {"layers": 2})
    with pytest.raises(DataError, match=r"no submission in this folder. .*checkpoint holds only"):
        score(tmp_path, TASKS)
    for step in (8, 9):
        write_json(tmp_path / f"evaluator_{step}/submission.json", {"b": [{"attempt_1": [[1]]}]})
    with pytest.raises(DataError, match=r"two runs.*evaluator_8.*evaluator_9"):
        score(tmp_path, TASKS)
