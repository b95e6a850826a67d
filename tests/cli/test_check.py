import json

import pyarrow as pa
import pytest

from nbkit import SAMPLES, cli, tokenize

PROMPTS = ["What is two and two?", "Name a river."]


def save_as_datasets_does(folder):
    table = pa.table({"prompt": PROMPTS})
    name = "data-00000-of-00001.arrow"
    (folder / "train").mkdir(parents=True)
    with pa.ipc.new_stream(str(folder / "train" / name), table.schema) as writer:
        writer.write_table(table)
    (folder / "train/state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
    (folder / "train/dataset_info.json").write_text("{}")
    (folder / "dataset_dict.json").write_text('{"splits": ["train"]}')


@pytest.mark.parametrize(
    "name", ["sheets", "sheets/mine.csv", "saved", "saved/train", "saved/train/data-00000-of-00001.arrow"]
)
def test_prompts_as_csv_and_arrow(tmp_path, capsys, name):
    save_as_datasets_does(tmp_path / "saved")
    (tmp_path / "sheets").mkdir()
    (tmp_path / "sheets/mine.csv").write_text("id,prompt\n1,{}\n2,{}\n".format(*PROMPTS))
    assert cli.main(["check", str(tmp_path / name)]) == 0
    said = capsys.readouterr().out
    assert "2 usable prompts in 2 rows" in said and "0 errors, 0 warnings" in said


@pytest.mark.parametrize("data", ["data", "prompts", "prompts/train.jsonl"])
def test_against_names_the_items_in_shards_and_prompts(tmp_path, monkeypatch, capsys, data):
    monkeypatch.chdir(tmp_path)
    asked = ["How far is it from the old mill to the sea?", "Which of the two brothers came home first?"]
    (tmp_path / "prompts").mkdir()
    for name, texts in {"train": [*PROMPTS, asked[1]], "test": asked}.items():
        (tmp_path / f"prompts/{name}.jsonl").write_text("\n".join(json.dumps({"q": each}) for each in texts))
    tokenize(
        {"web": "prompts/train.jsonl"}, "data", tokenizer=SAMPLES / "tok/tokenizer", field="q", val_fraction=0
    )
    command = ["check", data, "--field", "q", "--against", "prompts/test.jsonl"]
    assert cli.main(command) == 0
    said = capsys.readouterr().out
    assert "has 1 of the 2 items of prompts/test.jsonl. Counting from 0: 1." in said
    assert "100% of item 1 is in" in said and "item 0" not in said and "0 errors, 1 warning" in said
    for wrong in (["--against-field", "nothing"], ["--against", "nowhere.jsonl"]):
        assert cli.main(command + wrong) == 1
        assert wrong[1] in capsys.readouterr().err


def test_every_benchmark_is_looked_for_and_each_shard_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    texts = {
        "a": "How far is it from the old mill to the sea?",
        "b": "Which of the brothers came home first?",
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"q": text}))
    sources = {name: f"{name}.jsonl" for name in texts}
    tokenize(sources, "data", tokenizer=SAMPLES / "tok/tokenizer", field="q", val_fraction=0)
    command = ["check", "data/tok/train/a/00000", "data/tok/train/b/00000.*", "--against", "a.jsonl"]
    assert cli.main(command) == 1
    assert "with --against-field" in capsys.readouterr().err
    assert cli.main([*command, "--against", "b.jsonl", "--against-field", "q"]) == 0
    said = capsys.readouterr().out
    for name in texts:
        assert f"train/{name}/00000.bin: has 1 of the 1 item of {name}.jsonl" in said
    assert "0 errors, 2 warnings" in said
