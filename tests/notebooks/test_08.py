import json
import re

import nbformat

import nbkit
from tests.notebooks.reader import NOTEBOOKS, run_notebook, text_of

CELLS = {cell.id: cell.source for cell in nbformat.read(NOTEBOOKS / "08_your_own_data.ipynb", 4).cells}

READER = """
def rerun(*names):
    for name in names:
        exec(CELLS[name], globals())

def located(step):
    with make_loader() as loader:
        return loader.locate(step)

def drawn():
    with make_loader() as loader:
        rows = pd.concat(map(loader.locate, range(STEPS)))
    return rows.source.value_counts(normalize=True)

assert list(results.index) == ["gsm8k", "plays"] and set(drawn().index) == {"gsm8k", "plays"}
assert results["validation loss"].notna().all() and not mixture_file.exists()
assert list(pd.concat(history).source) == [name for step in range(STEPS) for name in located(step).source]

tuner.boxes["plays"].value = "30%"
tuner.buttons["Save"].click()
saved = mixture_file.read_text()
tuner.boxes["plays"].value = "80%"
rerun("result")
assert abs(results.weight["plays"] - drawn()["plays"]) < 0.02 < abs(results.weight["plays"] - 0.8)

rerun("tokenise", "tune", "train", "resume")
first = pd.concat(history)
rerun("resume", "result")
assert pd.concat(history).equals(first) and mixture_file.read_text() == saved
assert abs(results.weight["plays"] - 0.8) < 1e-6 and abs(drawn()["plays"] - 0.8) < 0.02

del tuned_for  # as in a new kernel
rerun("tune")
assert abs(tuner.weights["plays"] - 0.3) < 1e-6
"""


def test_real_files_in_a_kept_folder_through_saves_and_reruns(real_data, tmp_path):
    (tmp_path / "plays.txt").write_text((real_data / "text/shakespeare.txt").read_text()[:200_000])
    nbkit.tokenize({"older": tmp_path / "plays.txt"}, tmp_path / "kept", vocab_size=300, separator="\n\n")
    outputs = run_notebook(
        "08",
        tmp_path,
        f"CELLS = {CELLS!r}\n{READER}",
        SOURCES={"plays": "plays.txt", "gsm8k": str(real_data / "prompts/gsm8k_test.jsonl")},
        TOKENIZE={"field": "question", "val_fraction": 0.1},
        DATA_DIR="kept",
        STEPS=10,
    )
    text = text_of(outputs)
    assert "also holds older" in text and "come next: True" in text and "asyncio" not in text


CHATS = """
held_out = nbkit.Corpus(data_dir, "val").shards("sums")
answers = sum(sum(Path(shard.mask_path).read_bytes()[1:]) for shard in held_out)
assert results.loc["sums", "validation targets"] == answers < sum(shard.tokens for shard in held_out) / 2
assert losses.notna().all() and losses[worst] - usual[worst] == (losses - usual).max()
assert history[worst].targets.tolist() == batch.loss_mask.sum(dim=1).tolist()
assert loader.packing == "documents" and "nbkit-untrained" in tuner.tabs.children[0].text.value
"""


def test_answers_alone_are_trained_on_by_settings(tmp_path):
    rows = [{"prompt": f"Tell me, what is {n} and {n} more? ", "completion": f"{2 * n}"} for n in range(400)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outputs = run_notebook(
        "08",
        tmp_path,
        CHATS,
        SOURCES={"sums": "sums.jsonl"},
        TOKENIZE={"vocab_size": 300, "val_fraction": 0.1, "loss_on": "assistant"},
        PACKING="documents",
        STEPS=8,
    )
    assert re.search(r"sums, \S+ at token [\d,]+: loss [\d.]+\n.*what is", text_of(outputs))


RERUNS = """
def rerun(*names):
    for name in names:
        exec(CELLS[name], globals())

Path("b.txt").write_text(Path("b.txt").read_text() * 3)
rerun("tokenise", "tune")  # the tuner was not touched, so it follows the new sizes
assert abs(tuner.weights["b"] - sizes["b"] / sum(sizes.values())) < 1e-9 and tuner.weights["b"] > 0.7

tuner.boxes["a"].value, tuner.budget.value = "100%", "5B"
tuner.buttons["Add phase"].click()
tuner.boxes["b"].value, tuner.phase_ramp.value = "100%", "1K"
tuned = tuner.mixture
rerun("tune", "tune")
assert tuner.mixture == tuned

tuner.buttons["Save"].click()
del tuned_for  # as in a new kernel
rerun("tune", "train", "resume")
assert tuner.mixture == tuned
assert [set(step.source) for step in history[:8]] == [{"a"}] * 8 and set(history[9].source) == {"b"}
"""


def test_a_long_phased_run_is_rehearsed_in_proportion(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name} is {n} or {n * n}.\n\n" for n in range(400)))
    options = {"vocab_size": 300, "separator": "\n\n", "val_fraction": 0.2}
    settings = {"SOURCES": {"a": "a.txt", "b": "b.txt"}, "TOKENIZE": options}
    run_notebook("08", tmp_path, f"CELLS = {CELLS!r}\n{RERUNS}", STEPS=10, **settings)
