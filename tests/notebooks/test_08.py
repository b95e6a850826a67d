import json
import os
import re

import nbformat

from tests.notebooks.reader import NOTEBOOKS, message_of, run_notebook, text_of

CELLS = [
    cell.source
    for cell in nbformat.read(NOTEBOOKS / "08_your_own_data.ipynb", 4).cells
    if cell.cell_type == "code"
]

READER = """
def run_all():
    for cell in CELLS[2:]:
        exec(cell, globals())

def rows_of_the_copied():
    opened = nbkit.Corpus(tuner.mixture["loader"]["data_dir"])
    return sorted(opened.documents(opened.find("copied page", limit=None))["row"])

assert list(trainer.validate(mixture).index) == ["val_loss", "val_pages_loss", "val_plays_loss"]
assert rows_of_the_copied() == [200]
tuner.boxes["plays"].value, tuner.packing.value = "0", "documents"
tuner.buttons["Save"].click()
first = tuner.mixture
explorer.review.keep_all.click()
run_all()
assert len(rows_of_the_copied()) == 30 and set(viewer.rows["source"]) == {"pages"}
assert list(curves) == ["pages", "plays"] and loader.packing == "documents"

saved = nbkit.MixtureLoader("train", MIXTURE_FILE)
assert len(saved.corpus.find("copied page")) == 1
assert saved.batch(STEPS - 1).inp.equal(nbkit.MixtureLoader("train", first).batch(STEPS - 1).inp)
"""


def test_from_real_files_through_cleaning_to_the_saved_file(real_data, tmp_path):
    (tmp_path / "plays.txt").write_text((real_data / "text/shakespeare.txt").read_text()[:100_000])
    lines = (real_data / "prompts/gsm8k_test.jsonl").read_text().splitlines()[:200]
    texts = [json.loads(line)["question"] for line in lines]
    texts += ["This is a copied page, which says the same thing each time that it is found."] * 30
    (tmp_path / "pages.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sources, options = (
        {"plays": "plays.txt", "pages": "pages.jsonl"},
        {"vocab_size": 400, "val_fraction": 0.1},
    )
    check = f"CELLS = {CELLS!r}\n{READER}"
    outputs = run_notebook("08", tmp_path, check, SOURCES=sources, TOKENIZE=options, DATA_DIR="kept", STEPS=6)
    assert "asyncio" not in text_of(outputs)


def test_chats_with_no_validation_beside_a_file_for_other_sources(tmp_path):
    rows = [{"prompt": f"Tell me, what is {n} and {n} more? ", "completion": f"{2 * n}"} for n in range(400)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "my_mixture.yaml").write_text(
        "{format: 2, phases: [{weights: {web: 1}}], loader: {data_dir: lost}}"
    )
    options = {"vocab_size": 300, "val_fraction": 0, "loss_on": "assistant"}
    check = "mask = nbkit.MixtureLoader('train', mixture).batch(0).loss_mask\n"
    check += "assert 0 < mask.float().mean() < 0.3 and tuner.weights == {'sums': 1}"
    check += f"\nassert not data.is_relative_to({os.environ['NBKIT_CACHE']!r})"  # which may be deleted
    outputs = run_notebook("08", tmp_path, check, SOURCES={"sums": "sums.jsonl"}, TOKENIZE=options, STEPS=4)
    assert "no validation text" in text_of(outputs)


def test_advice_names_the_setting(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"this": "one text", "that": "another"}\n')
    message = message_of("08", tmp_path, SOURCES={"rows": "rows.jsonl"}, DATA_DIR="data")
    assert re.search(r'TOKENIZE\["field"\]', message) and "--field" not in message
