import gzip
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from nbkit import Corpus, DataError, DataWarning, cli
from nbkit.core.order import derive_key
from nbkit.formats.tokenizer import Tokenizer
from nbkit.tokenizing import pipeline, staging
from nbkit.tokenizing.inputs import DocumentReader, Input
from nbkit.tokenizing.pipeline import tokenize
from nbkit.tokenizing.receipts import work_key
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, jsonl, read_jsonl, reference

TEXTS = [row["text"] for row in read_jsonl(PLAIN)[:60]]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "texts/inner").mkdir(parents=True)
    for number, text in enumerate(TEXTS):
        (folder / f"{number:02}.txt").write_text(text)
    return folder.parent


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def documents(out, split, name="a"):
    """Decoded with no help from nbkit."""
    meta = json.loads((out / "tok/meta.json").read_text())
    decoder = tokenizers.Tokenizer.from_file(str(out / "tok/tokenizer/tokenizer.json"))
    shards = [
        np.fromfile(path, meta["dtype"]).tolist() for path in sorted(out.glob(f"tok/{split}/{name}/*.bin"))
    ]
    assert all(ids[-1] == meta["eos_id"] for ids in shards)
    eos = decoder.id_to_token(meta["eos_id"])
    return [text for ids in shards for text in decoder.decode(ids, skip_special_tokens=False).split(eos)[:-1]]


def both(out):
    return sorted(documents(out, "train") + documents(out, "val"))


def shards(out):
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("*.bin")}


def test_every_document_lands_whole_in_one_split(folder, out, monkeypatch):
    monkeypatch.setattr(staging, "SHARD_TOKENS", 1000)
    sizes = tokenize({"a": folder}, out, tokenizer=TOKENIZER, val_fraction=0.25)["a"]
    assert both(out) == sorted(TEXTS)
    assert 8 <= len(documents(out, "val")) <= 22
    assert len(list(out.glob("tok/train/a/*.bin"))) == -(-sizes["train"] // 1000) > 1
    assert sizes["train"] + sizes["val"] == sum(len(reference().encode(text)) + 1 for text in TEXTS)
    assert (Corpus(out).sizes, Corpus(out, "val").sizes) == ({"a": sizes["train"]}, {"a": sizes["val"]})


def test_a_trained_tokenizer_is_kept_for_later_sources(folder, out):
    tokenize({"a": folder}, out, vocab_size=300)
    tokenize({"b": PLAIN}, out)
    assert Tokenizer(Corpus(out).tokenizer).vocab_size == 300
    assert len(documents(out, "train", "b") + documents(out, "val", "b")) == 600
    for other in ({"tokenizer": TOKENIZER}, {"vocab_size": 400}):
        with pytest.raises(DataError, match="another tokenizer"):
            tokenize({"c": PLAIN}, out, **other)


def test_a_large_vocabulary_gets_uint32(folder, out):
    wide = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    definition = json.loads(wide.to_str())
    definition["model"]["vocab"]["?"] = 70_000
    tokenize({"a": folder}, out, tokenizer=tokenizers.Tokenizer.from_str(json.dumps(definition)))
    assert Corpus(out).read("a", 0, 300).max() == 70_000


def test_equal_documents_stay_on_one_side_and_neither_side_is_empty(tmp_path, out):
    path = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in "xyxyx"])
    for fraction in (1e-9, 0.999999):
        tokenize({"a": path}, out, tokenizer=TOKENIZER, val_fraction=fraction)
        assert sorted([documents(out, "train"), documents(out, "val")]) == [["x"] * 3, ["y"] * 2]


def test_one_text_file_still_gives_a_val_split(tmp_path, out):
    texts = [row["text"] for row in read_jsonl(PLAIN)]
    text = "\n\n".join(texts)
    (path := tmp_path / "book.txt").write_text(text)
    with pytest.warns(DataWarning, match="cut into documents.*: 1"):
        tokenize({"a": path}, out, tokenizer=TOKENIZER)
    assert documents(out, "val") and "".join(sorted(both(out), key=text.index)) == text
    tokenize({"a": path}, out, separator="\n\n")
    assert both(out) == sorted(texts)
    path.write_text("short")
    with pytest.warns(DataWarning, match="val is empty"):
        assert tokenize({"a": path}, out)["a"]["val"] == 0
    assert both(out) == ["short"]


def test_text_as_people_save_it_and_files_that_are_not_text(tmp_path, out):
    (folder := tmp_path / "mixed/__pycache__").mkdir(parents=True)
    text = "café\nau lait\n"
    good = [
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(text.encode()),
    ]
    files = {f"{n}.txt": data for n, data in enumerate([*good, text.encode("latin-1"), b"\x7fELF\0\0", b""])}
    files |= {"package.json": b'{"name": "x"}', "rows.json": b'[{"text": "row"}]', "eos.py": b"<|im_end|>"}
    for name, data in files.items():
        (folder.parent / name).write_bytes(data)
    with pytest.warns(DataWarning) as caught:
        tokenize({"a": folder.parent}, out, tokenizer=TOKENIZER)
    assert both(out) == sorted([text] * 3 + ['{"name": "x"}', "row", "<|im_end|>"])
    for warning, expected in zip(
        caught, ["folder: 1.", "not UTF-8: 2.", "empty: 1.", "real one: 1.", "no text field: 1."], strict=True
    ):
        assert expected in str(warning.message)
    with pytest.raises(DataError, match="line 1: these bytes are not UTF-8"):
        tokenize({"b": folder.parent / "3.txt"}, out)


def test_part_of_the_standard_library(out):
    with pytest.warns(DataWarning, match="Skipped|skipped"):
        sizes = tokenize({"a": Path(sysconfig.get_path("stdlib"), "email")}, out, vocab_size=500)
    assert sizes["a"]["documents"] > 20 and sizes["a"]["val"]


def test_records_take_fields_chats_and_bad_lines(tmp_path, out):
    path = jsonl(tmp_path / "a.jsonl", [{"q": "one", "a": "1"}, {"q": "two"}, {"q": "three", "a": "3"}])
    with pytest.raises(DataError, match="line 2: no field 'a'"):
        tokenize({"a": path}, out, tokenizer=TOKENIZER, field=["q", "a"])
    assert not shards(out)
    with pytest.warns(DataWarning, match="skipped as bad: 1.*line 2"):
        tokenize({"a": path}, out, field=["q", "a"], on_bad_line="skip")
    assert both(out) == ["one\n1", "three\n3"]
    with pytest.raises(DataError, match="already has a source 'a'"):
        tokenize({"a": CHAT}, out)
    for split in ("train", "val"):
        shutil.rmtree(out / "tok" / split / "a")
    tokenize({"a": CHAT}, out)
    render = reference().apply_chat_template
    assert both(out) == sorted(
        render(row["messages"], tools=row.get("tools"), tokenize=False) for row in read_jsonl(CHAT)
    )


def test_shards_of_an_unknown_tokenizer_and_later_receipts_are_left_alone(folder, out):
    tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    before = shards(out)
    (out / "tok/.sources/a.json").write_text('{"format": 2}')
    with pytest.raises(DataError, match="Upgrade nbkit"):
        tokenize({"a": folder}, out)
    (out / "tok/meta.json").unlink()
    with pytest.raises(DataError, match="their tokenizer is unknown"):
        tokenize({"b": folder}, out, tokenizer=TOKENIZER)
    assert shards(out) == before


def test_a_receipt_of_version_1_says_where_its_source_came_from(folder, out):
    tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    receipt = json.loads((Path(__file__).parents[1] / "fixtures/v1/tokenize_receipt.json").read_text())
    (out / "tok/.sources/a.json").write_text(json.dumps(receipt))
    with pytest.raises(DataError, match="not made from"):
        tokenize({"a": folder}, out)
    (out / "tok/.sources/a.json").write_text(json.dumps(receipt | {"origin": str(folder)}))
    assert tokenize({"a": folder}, out)["a"]["documents"] == 60 != receipt["sizes"]["documents"]


@pytest.mark.parametrize("kind", ["chats", "completions"])
def test_old_shards_that_may_lack_their_answers_are_left_alone_with_a_warning(tmp_path, out, kind):
    pairs = jsonl(tmp_path / "pairs.jsonl", [{"prompt": text, "completion": " Yes."} for text in TEXTS])
    sources = {"old": CHAT if kind == "chats" else pairs, "plain": PLAIN}
    tokenize(sources, out, tokenizer=TOKENIZER)
    for index in out.glob("tok/*/*/*.idx"):
        index.unlink()
    before = shards(out)
    with pytest.warns(DataWarning, match="^old: .* may lack the answers .* delete") as caught:
        tokenize(sources, out)
    assert len(caught) == 1 and shards(out) == before
    for split in ("train", "val"):
        shutil.rmtree(out / "tok" / split / "old")
    tokenize(sources, out)  # a warning would be an error
    assert list(out.glob("tok/train/old/*.idx"))


def test_the_key_in_a_receipt_is_made_as_version_1_made_it(tmp_path, out):
    file = tmp_path / "a.txt"
    file.write_text("hello")
    os.utime(file, ns=(0, 7 * 10**9))
    given = Input("a", file, out, DocumentReader("q", "\n", skips_bad_rows=True))
    hashed = (
        f"(1, [({str(file)!r}, 5, 7000000000)], "
        "Reader(fields=('q',), separator='\\n', skips_bad_rows=True), ('abc', None, 0.02))"
    )
    assert work_key(given, ("abc", None, 0.02)) == f"{derive_key(hashed):016x}"


def test_files_and_folders_are_read_in_one_sorted_order(tmp_path, out):
    names = ["a/z/0.txt", "a/zz.txt", "a-b/0.txt", "a.txt", "b.txt"]
    for name in [*names, ".hidden/0.txt", "node_modules/0.txt"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    with pytest.warns(DataWarning, match="Skipped as hidden.*: 2"):
        tokenize({"a": tmp_path / "in"}, out, tokenizer=TOKENIZER, val_fraction=0)
    assert documents(out, "train") == names


def test_a_folder_that_cannot_be_listed_is_skipped_with_a_warning(folder, out, monkeypatch):
    locked, access = folder / "locked", os.access
    locked.mkdir()
    (locked / "secret.txt").write_text("secret")
    # Permissions would not stop a test that runs as root.
    monkeypatch.setattr(os, "access", lambda path, mode: path != locked and access(path, mode))
    with pytest.warns(DataWarning, match="locked cannot be listed"):
        tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    assert both(out) == sorted(TEXTS)


def test_a_rebuild_without_val_takes_the_old_val_away(folder, out):
    before = tokenize({"a": folder}, out, tokenizer=TOKENIZER)["a"]
    after = tokenize({"a": folder}, out, val_fraction=0)["a"]
    assert before["val"] and after["train"] == before["train"] + before["val"]
    assert not (out / "tok/val/a").exists() and not (out / "tok/.work").exists()


KILLED = """
import itertools, os, sys
from nbkit.tokenizing.pipeline import tokenize
calls, replace = itertools.count(), os.replace
def replace_or_die(draft, target):
    if target.suffix == sys.argv[4] and next(calls) == int(sys.argv[5]):
        os._exit(9)
    replace(draft, target)
os.replace = replace_or_die
tokenize({"a": sys.argv[1]}, sys.argv[2], tokenizer=sys.argv[3])
"""


@pytest.mark.parametrize(("during", "after"), [(".part", 20), (".bin", 1)])
def test_a_killed_run_leaves_no_half_shard_and_continues(folder, out, tmp_path, monkeypatch, during, after):
    tokenize({"a": folder}, tmp_path / "unbroken", tokenizer=TOKENIZER)
    assert (
        subprocess.run([sys.executable, "-c", KILLED, folder, out, TOKENIZER, during, str(after)]).returncode
        == 9
    )
    assert not list(out.glob("tok/train/*/*"))
    done, written, write = set(out.rglob("*.part")), [], pipeline.write_part
    monkeypatch.setattr(
        pipeline, "write_part", lambda part, *rest: written.append(part) or write(part, *rest)
    )
    tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    assert len(done) >= 20 and not done & set(written)
    assert shards(out) == shards(tmp_path / "unbroken")
    assert not (out / "tok/.work").exists()
    written.clear()
    tokenize({"a": folder}, out)
    assert not written
    (folder / "new.txt").write_text("new")
    tokenize({"a": folder}, out)
    assert both(out) == sorted([*TEXTS, "new"])


ON_EACH_RANK = """
import os, sys
from nbkit import cli
from nbkit.tokenizing import pipeline
write_part = pipeline.write_part
def logged(part, *rest):
    os.write(1, f"rank {os.environ['RANK']} {part.parent.name}/{part.name}\\n".encode())
    return write_part(part, *rest)
pipeline.write_part = logged
sys.exit(cli.main(sys.argv[1:]))
"""


def test_torchrun_splits_the_files_over_ranks_and_gives_the_same_shards(folder, out, tmp_path, capsys):
    words = ["tokenize", str(folder), f"b={PLAIN}", "--vocab-size", "300", "--out"]
    assert cli.main([*words, str(tmp_path / "alone")]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == ["texts", "60"]
    (script := tmp_path / "each_rank.py").write_text(ON_EACH_RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*torchrun, script, *words, out], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ranks, made = zip(
        *(line.split()[1:] for line in done.stdout.splitlines() if line.startswith("rank")), strict=True
    )
    assert abs(ranks.count("0") - ranks.count("1")) <= 1 and len(set(made)) == len(made) > 20
    assert shards(out) == shards(tmp_path / "alone")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "no file is there"),
        ([f"..={PLAIN}"], "cannot name a source"),
        ([f"a={PLAIN}", f"a={CHAT}"], "would both be the source"),
        ([str(PLAIN), "--val-fraction", "1"], "val_fraction"),
        ([str(PLAIN), "--field", "txet"], "did you mean 'text'"),
    ],
)
def test_the_commands_errors_are_one_message(out, capsys, words, cause):
    assert cli.main(["tokenize", *words, "-o", str(out)]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not out.exists()


def test_prose_in_a_field_that_was_not_named_is_pointed_out(tmp_path, out):
    rows = [
        {"id": "row 1", "question": text, "answer": "one two three four five six seven 8"} for text in TEXTS
    ]
    (path := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(DataWarning, match=r"no field was named: 1\. .*line 1, which also has 'answer'$"):
        tokenize({"a": path}, out, tokenizer=TOKENIZER)
    tokenize({"a": path}, out, tokenizer=TOKENIZER, field="question")
    assert both(out) == sorted(TEXTS)


def test_a_val_split_far_above_its_fraction_is_pointed_out(tmp_path, out):
    for name in "xy":
        (tmp_path / f"{name}.txt").write_text(f"{name} is a document" * 300)
    with pytest.warns(DataWarning, match="Val got 50% of the tokens, as the 2 documents"):
        tokenize({"a": tmp_path / "*.txt"}, out, tokenizer=TOKENIZER)
