import io
import json
import os
import re
import socket
import subprocess
import sys

import pyarrow as pa
import pytest

from nbkit import SAMPLES, cli, tokenize
from tests.mixture import formats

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
    assert "100% of item 1 " in said and "item 0" not in said
    assert f"0 errors, {1 + (data == 'prompts')} warning" in said  # in the folder, it is a duplicate too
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
    assert "--against-field" in capsys.readouterr().err
    assert cli.main([*command, "--against", "b.jsonl", "--against-field", "q"]) == 0
    said = capsys.readouterr().out
    for name in texts:
        assert re.search(rf"train/{name}/00000.bin: contamination: .* item 0 of {name}.jsonl", said)
    assert "0 errors, 2 warnings" in said


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_a_folder_of_prompts_is_one_set(tmp_path, capsys):
    for name, answer in {"part-0": "4", "part-1": "5", "test": "6"}.items():
        write_rows(tmp_path / f"{name}.jsonl", [{"question": PROMPTS[0], "answer": answer}])
    cli.main(["check", str(tmp_path)])
    said = capsys.readouterr().out
    assert "conflicting" in said and "in 3 rows" in said


def test_a_report_survives_a_narrow_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli.main(["check", str(write_rows(tmp_path / "数.jsonl", [{"prompt": "几？"}] * 2))]) == 0
    assert b"duplicate" in sys.stdout.buffer.getvalue()


def test_the_page_and_the_json_give_places_and_keep_text_as_text(tmp_path, capsys):
    texts = ["<script>alert(1)</script> twice"] * 2 + ["Sale!" + " buy now," * 200]
    rows, data = write_rows(tmp_path / "web.jsonl", [{"text": each} for each in texts]), tmp_path / "data"
    tokenize({"a": rows, "b&c": rows}, data, tokenizer=SAMPLES / "tok/tokenizer", val_fraction=0)
    assert cli.main(["check", str(data), "--json", "--html", str(tmp_path / "report.html")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["errors"], report["warnings"]) == (0, 4)
    assert [each["kind"] for each in report["places"]] == ["repetition"] * 2 + ["duplicate"] * 4
    assert {"split": "train", "source": "b&c", "offset": 0}.items() <= report["places"][3].items()
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<svg") == 2 and "&lt;script&gt;alert(1)" in page and "web.jsonl, row 2)" in page
    assert "<script" not in page and not re.search(r'(src|href)="(?!#|data:)', page)


def test_a_broken_shard_fails_the_check_and_a_sample_says_that_it_is_one(tmp_path, capsys):
    formats.write_corpus(tmp_path, {"sound": [9000], "cut": [99]})
    (tmp_path / "tok/train/cut/0.bin").write_bytes(b"\1\2\3")
    assert cli.main(["check", str(tmp_path), "--sample", "4K", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(each["kind"], each["offset"]) for each in report["places"]] == [("format", None)]
    assert "only a sample of 4K" in report["findings"][0]["text"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_under_torchrun_there_is_one_report_and_it_is_the_same(tmp_path, capsys):
    for shard in range(3):
        formats.raw(formats.source_folder(tmp_path, "web"), formats.random_documents(0), name=f"{shard}.bin")
    words = ["check", str(tmp_path), "--eos-id", str(formats.EOS), "--json"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "-m", "nbkit"]
    said = subprocess.check_output(torchrun + words, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True)
    assert cli.main(words) == 0 and said == capsys.readouterr().out
    assert len(json.loads(said)["places"]) == 80


def test_a_clean_copy_passes(tmp_path, capsys):
    formats.raw(formats.source_folder(tmp_path / "data", "a"), [[101, 102], [103], [101, 102]])
    out = str(tmp_path / "clean")
    assert cli.main(["clean", str(tmp_path / "data"), "--out", out, "--eos-id", str(formats.EOS)]) == 0
    assert cli.main(["check", out]) == 0 and "0 errors, 0 warnings" in capsys.readouterr().out
