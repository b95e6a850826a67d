import multiprocessing
import pickle
import random
import sysconfig
from pathlib import Path

import fastokens
import numpy as np
import pytest
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from nbkit import SAMPLES, DataError, tokenize
from nbkit.formats import engine
from nbkit.formats.tokenizer import Tokenizer
from tests.prompts.helpers import jsonl

SMALL = str(SAMPLES / "tok/tokenizer/tokenizer.json")
CODE = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text("utf-8")
PROSE = (SAMPLES / "prompts/plain.jsonl").read_text("utf-8")
ODD = [" ", "  ", "\n", "\r\n", "\t", "\0", "\4", "\x85", "\xa0", "\u180e", "\u2028", "e\u0301", "ſ"]
ODD += ["'s", "'LL", "1", "12345", "½", "\U00011de0", "٣", "日本語", "👩‍👩‍👧", "<|", "a", "The"]
NEWER_SPLIT = (  # the kind of pattern that Qwen and Llama 3 have
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def random_texts(specials, count=400):
    rng = random.Random(24)

    def piece():
        source, start = rng.choice([CODE, PROSE]), rng.randrange(50_000)
        anything = chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        return rng.choice(
            [source[start : start + 80], anything, *rng.choices(ODD, k=2), rng.choice(specials)]
        )

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


def ids_of(theirs, texts):
    return [each.ids for each in theirs.encode_batch(texts, add_special_tokens=False)]


class Spy:
    """fastokens, with a count of its uses. From call `wrong_from` on it encodes other texts."""

    loads = calls = 0
    wrong_from = float("inf")

    def __init__(self, real):
        self.real = real

    def from_json_str(self, definition):
        self.loads += 1
        self.loaded = self.real.from_json_str(definition)
        return self

    def encode_batch_flat(self, texts, **options):
        self.calls += 1
        texts = [text.upper() for text in texts] if self.calls >= self.wrong_from else texts
        return self.loaded.encode_batch_flat(texts, **options)


@pytest.fixture
def spy(monkeypatch):
    monkeypatch.setattr(fastokens, "Tokenizer", Spy(fastokens.Tokenizer))
    return fastokens.Tokenizer


def compare(theirs, spy, monkeypatch, is_accepted=True):
    monkeypatch.setattr(engine, "_FIRST_SAMPLES", 0)  # or a difference would be hidden by the fallback
    specials = [token.content for token in theirs.get_added_tokens_decoder().values()]
    texts, ours = [*random_texts(specials), CODE + PROSE], Tokenizer(theirs)
    ours.expect(10**9)
    for as_text in (False, True) if is_accepted else (False,):  # T5's own model makes such text the token
        theirs.encode_special_tokens = as_text
        assert ours.encode_flat(texts, as_text=as_text).lists() == ids_of(theirs, texts)
    assert bool(spy.calls) == is_accepted


def splitting_at(pattern):
    return [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)], id="smollm"),
        pytest.param(splitting_at(NEWER_SPLIT), id="qwen"),
        pytest.param(
            splitting_at(NEWER_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,2}|")), id="unknown to fastokens"
        ),
    ],
)
def test_the_ids_are_those_of_tokenizers(spy, monkeypatch, stages):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.normalizer, theirs.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(stages)
    # It needs merges of odd characters, or a word that is split elsewhere would get the same ids.
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3000, special_tokens=["<s>"], **options)
    theirs.train_from_iterator(random_texts(["<s>"]), trainer)
    compare(theirs, spy, monkeypatch)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
    ],
)
def test_the_ids_are_those_of_tokenizers_on_real_vocabularies(spy, monkeypatch, from_hub, name):
    theirs = from_hub(tokenizers.Tokenizer, name)
    before, after = Tokenizer(theirs).frame
    assert [*before, *ids_of(theirs, ["b c"])[0], *after] == theirs.encode("b c").ids
    compare(theirs, spy, monkeypatch, is_accepted="t5" not in name)


def test_only_a_job_that_is_large_enough_loads_the_fast_engine(spy):
    ours = Tokenizer(SMALL)
    ours.encode([CODE[:10_000]])
    assert spy.loads == 0
    for _ in range(10):
        ours.encode([CODE[:10_000]])
    assert spy.loads == 1


def test_an_engine_that_differs_at_once_is_given_up(spy):
    texts = CODE.split("\n\n")
    wanted = ids_of(tokenizers.Tokenizer.from_file(SMALL), texts)
    spy.wrong_from = 1
    assert Tokenizer(SMALL).encode(texts) == wanted and spy.calls == 1


def test_an_engine_that_differs_later_stops_the_run_and_its_work_is_not_used(spy, monkeypatch, tmp_path):
    texts = [text for text in CODE.split("\n\n") if text.strip()]
    sources = {"a": jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])}
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # no workers
    monkeypatch.setattr("nbkit.tokenizing.parts.PART_BYTES", 30_000)
    monkeypatch.setattr(engine, "_LOADING_COST", 1)
    monkeypatch.setattr(engine, "_SAMPLE_EVERY", 10_000)
    spy.wrong_from = 2  # all but the first sample, so a finished part has wrong ids
    with pytest.raises(DataError, match="NBKIT_NO_FASTOKENS=1"):
        tokenize(sources, tmp_path, tokenizer=SMALL, val_fraction=0)
    monkeypatch.setenv("NBKIT_NO_FASTOKENS", "1")
    tokenize(sources, tmp_path, tokenizer=SMALL, val_fraction=0)
    wanted = [token for ids in ids_of(tokenizers.Tokenizer.from_file(SMALL), texts) for token in (*ids, 0)]
    assert np.fromfile(tmp_path / "tok/train/a/00000.bin", "<u2").tolist() == wanted


def test_an_added_token_inside_a_special_one_is_found_in_any_text():
    theirs = tokenizers.Tokenizer.from_file(SMALL)
    theirs.add_tokens(["<|end"])
    theirs.encode_special_tokens = True
    texts = [*CODE.split("\n\n"), "a <|endoftext|>"]
    assert Tokenizer(theirs).encode(texts) == ids_of(theirs, texts)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_tokenizer_in_use_survives_pickling_and_a_fork():
    ours, texts = Tokenizer(SMALL), CODE.split("\n\n")
    wanted = ours.encode(texts)
    assert pickle.loads(pickle.dumps(ours)).encode(texts) == wanted
    child = multiprocessing.get_context("fork").Process(target=lambda: exit(ours.encode(texts) != wanted))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
