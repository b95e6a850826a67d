import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import tokenizers

from nbkit import Corpus, DataError, DataWarning, cli, tokenize
from nbkit.core.order import derive_key
from nbkit.formats.tokenizer import Tokenizer
from nbkit.tokenizing import parts
from tests.prompts.helpers import CHAT, PLAIN, TOKENIZER, jsonl, read_jsonl, reference

pytestmark = pytest.mark.filterwarnings("ignore:.*it is made again")

FIXTURES = Path(__file__).parents[1] / "fixtures"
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
    return {path.relative_to(out): path.read_bytes() for path in out.glob("tok/[tv]*/*/*")}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 400)
    monkeypatch.setattr(parts, "SHARD_TOKENS", 500)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # no workers, on a machine of any size


def origins(out, split, name="a"):
    """Each document's text, by the file and the row that it is said to come from."""
    corpus = Corpus(out, split)
    found = corpus.documents(corpus.find([0], limit=None).query("source == @name"))
    return {(Path(each.origin).name, each.row): each.text for each in found.itertuples()}


def test_every_document_lands_whole_in_one_split(folder, out, small_parts):
    sizes = tokenize({"a": folder}, out, tokenizer=TOKENIZER, val_fraction=0.25)["a"]
    assert both(out) == sorted(TEXTS)
    assert 8 <= len(documents(out, "val")) <= 22
    lengths = [path.stat().st_size // 2 for path in out.glob("tok/*/a/*.bin")]
    assert len(lengths) > 3 and 500 <= min(lengths) <= max(lengths) < 1500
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


def test_the_tokenizer_of_a_first_try_that_failed_can_be_changed(out):
    with pytest.raises(DataError, match="no chat template"):
        tokenize({"a": CHAT}, out, vocab_size=300)
    tokenize({"a": CHAT}, out, tokenizer=TOKENIZER)
    assert Corpus(out).vocab_size == 1024 and both(out)[0].startswith("<|im_start|>")


def test_a_large_vocabulary_gets_uint32(folder, out):
    wide = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    definition = json.loads(wide.to_str())
    definition["model"]["vocab"]["?"] = 70_000
    tokenize({"a": folder}, out, tokenizer=tokenizers.Tokenizer.from_str(json.dumps(definition)))
    assert Corpus(out).read("a", 0, 300).max() == 70_000


def test_equal_documents_stay_on_one_side_and_neither_side_is_empty(tmp_path, out, small_parts):
    path = jsonl(tmp_path / "a.jsonl", [{"text": text, "id": "-" * 300} for text in "xyxyx"])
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
    files["a.out"] = files["4.txt"]
    for name, data in files.items():
        (folder.parent / name).write_bytes(data)
    with pytest.raises(DataError, match=r'3.txt, line 1: these bytes are not UTF-8.*on_bad_line="skip"'):
        tokenize({"a": folder.parent}, out, tokenizer=TOKENIZER)
    with pytest.warns(DataWarning) as caught:
        tokenize({"a": folder.parent}, out, tokenizer=TOKENIZER, on_bad_line="skip")
    assert both(out) == sorted([text] * 3 + ['{"name": "x"}', "row", "<|im_end|>"])
    kinds = ["folder: 1.", "not be used: 2.", "binary: 1.", "no rows of text: 1."]
    for warning, expected in zip(caught, kinds, strict=True):
        assert expected in str(warning.message)
    with pytest.raises(DataError, match="line 1: these bytes are not UTF-8"):
        tokenize({"b": folder.parent / "3.txt"}, out)


def test_records_take_fields_chats_and_bad_lines(tmp_path, out):
    path = jsonl(tmp_path / "a.jsonl", [{"q": "one", "a": "1"}, {"q": "two"}, {"q": "three", "a": "3"}])
    with pytest.raises(DataError, match="line 2: no field 'a'"):
        tokenize({"a": path}, out, tokenizer=TOKENIZER, field=["q", "a"])
    assert not shards(out)
    with pytest.warns(DataWarning, match="skipped as bad: 1.*line 2"):
        tokenize({"a": path}, out, tokenizer=TOKENIZER, field=["q", "a"], on_bad_line="skip")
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
    (out / "tok/.sources/a.json").write_text('{"format": 3}')
    with pytest.raises(DataError, match="Upgrade nbkit"):
        tokenize({"a": folder}, out)
    (out / "tok/meta.json").unlink()
    with pytest.raises(DataError, match="their tokenizer is unknown"):
        tokenize({"b": folder}, out, tokenizer=TOKENIZER)
    assert shards(out) == before


def test_a_receipt_of_version_1_says_where_its_source_came_from(folder, out):
    tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    receipt = json.loads((FIXTURES / "v1/tokenize_receipt.json").read_text())
    (out / "tok/.sources/a.json").write_text(json.dumps(receipt))
    with pytest.raises(DataError, match="not made from"):
        tokenize({"a": folder}, out)
    (out / "tok/.sources/a.json").write_text(json.dumps(receipt | {"origin": str(folder)}))
    assert tokenize({"a": folder}, out)["a"]["documents"] == 60 != receipt["sizes"]["documents"]


@pytest.mark.parametrize("lost", [[], ["*.idx", "nbkit.json"], ["*.idx"]], ids=["0.2", "0.1", "damaged"])
def test_a_receipt_of_version_1_still_counts_as_finished(tmp_path, out, lost):
    path = jsonl(tmp_path / "a.jsonl", [{"q": text} for text in TEXTS])
    options = {"field": "q", "on_bad_line": "skip"}
    tokenize({"a": path}, out, tokenizer=TOKENIZER, **options)
    for file in [file for pattern in ["*.origins", *lost] for file in out.glob(f"tok/*/a/{pattern}")]:
        file.unlink()
    hashed = (
        f"(1, [({str(path)!r}, {path.stat().st_size}, {path.stat().st_mtime_ns})], "
        "Reader(fields=('q',), separator=None, skips_bad_rows=True), "
        f"({Tokenizer(TOKENIZER).fingerprint!r}, {reference().chat_template!r}, 0.02))"
    )
    receipt = json.loads((FIXTURES / "v1/tokenize_receipt.json").read_text())
    receipt |= {"origin": str(path), "key": f"{derive_key(hashed):016x}"}
    receipt["shards"] = [file.stat().st_size for file in sorted(out.glob("tok/*/a/*.bin"))]
    (out / "tok/.sources/a.json").write_text(json.dumps(receipt))
    before = shards(out)
    is_left_alone = tokenize({"a": path}, out, **options)["a"] == receipt["sizes"]
    assert is_left_alone == (shards(out) == before) == (lost != ["*.idx"])


def test_a_receipt_of_version_2_still_counts_as_finished(tmp_path, out):
    (path := tmp_path / "a.txt").write_text("One.\n\nTwo.\n\nThree.")
    os.utime(path, ns=(0, 7 * 10**9))
    tokenize({"a": path}, out, tokenizer=TOKENIZER, separator="\n\n")
    stored = (FIXTURES / "v3/tokenize_receipt.json").read_text()
    receipt = json.loads(stored.replace('"/corpus/a.txt"', json.dumps(str(path))))
    for name, size in receipt["written"].items():
        (out / "tok" / name).write_bytes(b"?" * size)
    (out / "tok/.sources/a.json").write_text(json.dumps(receipt))
    before = shards(out)
    assert tokenize({"a": path}, out, separator="\n\n")["a"] == receipt["sizes"] and shards(out) == before


@pytest.mark.parametrize("lost", ["00000.idx", "00000.origins", "nbkit.json"])
def test_a_source_that_is_made_again_says_why(folder, out, lost):
    tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    before = shards(out)
    (out / "tok/val/a" / lost).unlink()
    with pytest.warns(DataWarning, match=f"made again, as its own files have changed: val/a/{lost}"):
        tokenize({"a": folder}, out)
    assert shards(out) == before
    with pytest.warns(DataWarning, match="its settings have changed: val_fraction"):
        tokenize({"a": folder}, out, val_fraction=0.5)


def test_a_file_that_could_not_be_read_is_read_once_it_can_be(folder, out, monkeypatch):
    shut, access, opener = folder / "inner/07.txt", os.access, open

    def refuse(path, *arguments, **options):
        if path == shut:
            raise PermissionError(13, "Permission denied")
        return opener(path, *arguments, **options)

    with monkeypatch.context() as patch:  # permissions would not stop a test that runs as root
        patch.setattr(
            os, "access", lambda path, *more, **options: path != shut and access(path, *more, **options)
        )
        patch.setattr("builtins.open", refuse)
        with pytest.raises(DataError, match=r"07\.txt: cannot be read"):
            tokenize({"a": folder}, out, tokenizer=TOKENIZER)
        with pytest.warns(DataWarning, match="could not be used"):
            assert tokenize({"a": folder}, out, on_bad_line="skip")["a"]["documents"] == 59
    with pytest.warns(DataWarning, match=r"made again.*07\.txt"):
        assert tokenize({"a": folder}, out, on_bad_line="skip")["a"]["documents"] == 60


def test_files_and_folders_are_read_in_one_sorted_order(tmp_path, out):
    names = ["a/z/0.txt", "a/zz.txt", "a-b/0.txt", "a.txt", "b.txt"]
    for name in [*names, ".hidden/0.txt", "node_modules/0.txt"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    with pytest.warns(DataWarning, match="Skipped as hidden.*: 2"):
        tokenize({"a": tmp_path / "in"}, out, tokenizer=TOKENIZER, val_fraction=0)
    assert documents(out, "train") == names


def test_a_rebuild_without_val_takes_the_old_val_away(folder, out):
    before = tokenize({"a": folder}, out, tokenizer=TOKENIZER)["a"]
    after = tokenize({"a": folder}, out, val_fraction=0)["a"]
    assert before["val"] and after["train"] == before["train"] + before["val"]
    assert not (out / "tok/val/a").exists() and not (out / "tok/.work").exists()


def test_each_document_leads_back_to_its_file_and_row(tmp_path, out, small_parts):
    lines = [json.dumps({"text": text}) for text in TEXTS]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:9], "", "not JSON", *lines[9:40]]))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(lines[40:50]).encode()))
    (tmp_path / "c.txt").write_text("===".join(TEXTS[50:]))
    files = [tmp_path / name for name in ("a.jsonl", "b.jsonl.gz", "c.txt")]
    with pytest.warns(DataWarning, match=r"skipped as bad: 1.*a\.jsonl, line 11"):
        tokenize(
            {"a": files}, out, tokenizer=TOKENIZER, separator="===", on_bad_line="skip", val_fraction=0.3
        )
    places = [("a.jsonl", row) for row in range(41) if row != 9]
    places += [(name, row) for name in ("b.jsonl.gz", "c.txt") for row in range(10)]
    assert origins(out, "train") | origins(out, "val") == dict(zip(places, TEXTS, strict=True))


KILLED = """
import itertools, os, sys
from nbkit import tokenize
from nbkit.tokenizing import parts
parts.PART_BYTES, parts.SHARD_TOKENS = 400, 500
folder, out, ending, after = sys.argv[1:]
calls = itertools.count()
def die(event, arguments):
    if event in ("os.rename", "shutil.rmtree") and ending in str(arguments[:2]) and next(calls) == int(after):
        os._exit(9)
sys.addaudithook(die)
tokenize({"a": folder}, out)
"""


def kill(folder, out, ending, after):
    assert subprocess.run([sys.executable, "-c", KILLED, folder, out, ending, str(after)]).returncode == 9


@pytest.mark.parametrize(("ending", "after"), [("00010.json", 0), (".idx", 2)])
def test_a_killed_run_leaves_no_half_shard_and_continues(
    folder, out, tmp_path, monkeypatch, small_parts, ending, after
):
    tokenize({"a": folder}, tmp_path / "unbroken", tokenizer=TOKENIZER)
    shutil.copytree(tmp_path / "unbroken/tok", out / "tok", ignore=shutil.ignore_patterns("a", "a.json"))
    kill(folder, out, ending, after)
    assert not shards(out)
    done, written, write = len(list(out.glob("tok/.work/a/*/0*.json"))), [], parts.Part.write
    monkeypatch.setattr(
        parts.Part, "write", lambda part, *rest: written.append(part.is_done()) or write(part, *rest)
    )
    tokenize({"a": folder}, out, tokenizer=TOKENIZER)
    assert done >= 8 and not any(written)
    assert shards(out) == shards(tmp_path / "unbroken")
    assert not (out / "tok/.work").exists()
    written.clear()
    tokenize({"a": folder}, out)
    assert not written
    (folder / "new.txt").write_text("new")
    tokenize({"a": folder}, out)
    assert both(out) == sorted([*TEXTS, "new"])


def test_a_kill_between_train_and_val_is_refused_until_it_is_mended(folder, out, small_parts):
    tokenize({"a": folder}, out, tokenizer=TOKENIZER, val_fraction=0.5)
    kill(folder, out, "train.old", 0)
    assert len(both(out)) > len(TEXTS)
    for split in ("train", "val"):
        with pytest.raises(DataError, match="again"):
            Corpus(out, split).read("a", 0, 1)
    with pytest.warns(DataWarning, match="interrupted"):
        tokenize({"a": folder}, out)
    assert both(out) == sorted(TEXTS) and Corpus(out).sizes


def test_commands_that_start_together_take_turns(folder, out):
    command = [sys.executable, "-m", "nbkit", "tokenize", "--vocab-size=300", f"--out={out}"]
    with filelock.FileLock(out / "tok/.lock"):
        words = [f"a={folder}", f"a={folder}", f"b={PLAIN}"]
        jobs = [
            subprocess.Popen([*command, word], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            for word in words
        ]
        assert all(job.stderr.readline().startswith(b"Waiting") for job in jobs)
        assert not (out / "tok/meta.json").exists()
    assert [(job.communicate()[1], job.returncode) for job in jobs] == [(b"", 0)] * 3
    assert both(out) == sorted(TEXTS)
    assert set(TEXTS) < {*documents(out, "train", "b"), *documents(out, "val", "b")}


ON_EACH_RANK = """
import os, sys
from nbkit import cli
from nbkit.tokenizing import parts
parts.PART_BYTES, parts.SHARD_TOKENS, write = 400, 500, parts.Part.write
def logged(part, *rest):
    os.write(1, f"rank {os.environ['RANK']} {part.path('train', '.bin')}\\n".encode())
    return write(part, *rest)
parts.Part.write = logged
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_ranks_share_out_files_and_one_large_file_and_give_the_same_shards(
    folder, out, tmp_path, capsys, small_parts
):
    rows = jsonl(tmp_path / "rows.jsonl", [{"text": text, "id": 1} for text in TEXTS])
    words = ["tokenize", str(folder), f"b={rows}", "--vocab-size", "300", "--val-fraction", "0.2", "--out"]
    assert cli.main([*words, str(tmp_path / "alone")]) == 0
    assert capsys.readouterr().out.splitlines()[-3].split()[:2] == ["texts", "60"]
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


def test_workers_give_the_same_shards_and_the_same_errors(tmp_path, out, small_parts, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    tokenize({"a": path}, tmp_path / "alone", tokenizer=TOKENIZER, val_fraction=0.2)
    monkeypatch.setenv("RAYON_NUM_THREADS", "4")
    with monkeypatch.context() as patch:
        patch.setattr(parts.Part, "write", None)  # in this process only
        tokenize({"a": path}, out, tokenizer=TOKENIZER, val_fraction=0.2)
    assert shards(out) == shards(tmp_path / "alone")
    path.write_text(path.read_text() + "[")
    with pytest.raises(DataError, match="line 61: not valid JSON"):
        tokenize({"a": path}, out, special_tokens="text")
    assert shards(out) == shards(tmp_path / "alone")


@pytest.mark.filterwarnings("ignore:.*skipped as bad")
def test_either_engine_gives_the_same_shards(tmp_path, out, monkeypatch):
    for folder, cost in ((out, 0), (tmp_path / "slowly", 10**9)):
        monkeypatch.setattr("nbkit.formats.engine._LOADING_COST", cost)
        tokenize(
            {"a": PLAIN, "b": {"path": CHAT, "loss_on": "assistant", "on_bad_line": "skip"}},
            folder,
            tokenizer=TOKENIZER,
        )
    assert shards(out) == shards(tmp_path / "slowly")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "no file is there"),
        ([f"..={PLAIN}"], "cannot name a source"),
        ([f"chat={PLAIN}", str(CHAT)], "would both be"),
        ([str(PLAIN), "--val-fraction", "1"], "val_fraction"),
        ([str(PLAIN), "--field", "txet"], "did you mean 'text'"),
    ],
)
def test_the_commands_errors_are_one_message(out, capsys, words, cause):
    assert cli.main(["tokenize", *words, "-o", str(out)]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not out.exists()


def test_the_commands_errors_advise_flags(tmp_path, out, capsys):
    path = jsonl(tmp_path / "a.jsonl", [{"context": "Bees.", "question": "Who?", "answer": "They."}])
    assert cli.main(["tokenize", str(path), "-o", str(out)]) == 1
    assert "--field context --field question --field answer joins" in capsys.readouterr().err
    assert cli.main(["tokenize", str(path), "-o", str(out), "--field", "body"]) == 1
    assert "use --on-bad-line skip." in capsys.readouterr().err


def test_a_question_comes_with_its_answer_unless_a_field_is_named(tmp_path, out):
    path = jsonl(tmp_path / "sums.jsonl", [{"id": 1, "question": text, "answer": "8"} for text in TEXTS])
    tokenize({"a": path}, out, tokenizer=TOKENIZER)
    assert both(out) == sorted(f"{text}\n8" for text in TEXTS)
    tokenize({"a": path}, out, tokenizer=TOKENIZER, field="question")
    assert both(out) == sorted(TEXTS)


def test_a_val_split_far_above_its_fraction_is_pointed_out(tmp_path, out):
    for name in "xy":
        (tmp_path / f"{name}.txt").write_text(f"{name} is a document" * 300)
    with pytest.warns(DataWarning, match="Val got 50% of the tokens, as documents are few"):
        tokenize({"a": tmp_path / "*.txt"}, out, tokenizer=TOKENIZER)
