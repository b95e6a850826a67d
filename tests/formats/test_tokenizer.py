import json
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer

from nbkit import DataError
from nbkit.formats.tokenizer import Tokenizer
from tests.prompts.helpers import TOKENIZER, reference

TEXT = "def naïve(x):\n\treturn '日本' <|im_end|> 12345"


def test_every_kind_of_source_gives_the_same_ids():
    file = TOKENIZER / "tokenizer.json"
    for source in [
        TOKENIZER,
        str(file),
        reference(),
        tokenizers.Tokenizer.from_file(str(file)),
        Tokenizer(file),
    ]:
        tokenizer = Tokenizer(source)
        assert tokenizer.encode([TEXT]) == [reference().encode(TEXT)]
        assert (tokenizer.eos_id, tokenizer.vocab_size) == (0, 1024)
        assert tokenizer.fingerprint == Tokenizer(TOKENIZER).fingerprint


def test_the_callers_padding_and_truncation_are_neither_used_nor_changed():
    theirs = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    theirs.add_tokens(["naïve"])
    expected = theirs.encode(TEXT).ids
    theirs.enable_truncation(3)
    before, ours = theirs.to_str(), Tokenizer(theirs)
    assert ours.encode([TEXT]) == [expected]
    assert theirs.to_str() == before
    theirs.enable_padding(length=99)
    assert ours.encode([TEXT]) == [expected]


def test_decoding_hides_nothing():
    tokenizer = Tokenizer(TOKENIZER)
    [ids] = tokenizer.encode([TEXT])
    assert tokenizer.decode([*ids, 70_000, -1, 0]) == TEXT + "<id 70000><id -1><|endoftext|>"
    pieces = [tokenizer.piece(token) for token in [*tokenizer.encode(["日 the\n"])[0], 2, 1024]]
    assert pieces == [r"\xe6", r"\x97", r"\xa5", " the", "\n", "<|im_end|>", "<id 1024>"]


def test_pieces_of_a_sentencepiece_vocabulary():
    model = tokenizers.models.BPE({"▁the": 0, "<0xE6>": 1, "<0x0A>": 2}, [])
    assert [Tokenizer(tokenizers.Tokenizer(model)).piece(n) for n in range(3)] == [" the", r"\xe6", "\n"]


def test_a_tokenizer_written_in_python_works_and_saves(tmp_path):
    tokenizer = Tokenizer(ByT5Tokenizer())
    tokenizer.save(tmp_path)
    assert tokenizer.encode(["hi"])[0] + tokenizer.frame[1] == ByT5Tokenizer().encode("hi")
    assert (tokenizer.decode([107, 108]), tokenizer.eos_id) == ("hi", 1)
    assert Tokenizer(tmp_path).fingerprint == tokenizer.fingerprint


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_name_and_its_saved_copy_give_the_ids_of_transformers(from_hub, tmp_path, name):
    theirs, text = from_hub(AutoTokenizer, name), TEXT + "  1\n\n  22 x3"
    Tokenizer(name).save(tmp_path)
    assert Tokenizer(tmp_path).encode([text]) == [theirs.encode(text)]
    assert Tokenizer(tmp_path).eos_id == theirs.eos_token_id


def test_wrong_sources_are_explained(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(DataError, match="no such tokenizer"):
        Tokenizer(tmp_path / "absent")
    with pytest.raises(DataError, match="cannot be loaded as a tokenizer"):
        Tokenizer(tmp_path / "tokenizer.json")
    with pytest.raises(ValueError, match="not NoneType"):
        Tokenizer(None)


def test_without_transformers_text_works_and_a_chat_says_what_to_install(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((TOKENIZER / "tokenizer.json").read_bytes())
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": {"content": "<|im_end|>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    script = (
        "import sys; sys.modules['transformers'] = None; from nbkit.formats.tokenizer import Tokenizer;"
        "t = Tokenizer(sys.argv[1]); print(t.eos_id, t.decode(t.encode(['a b'])[0])); t.for_chats()"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "2 a b\n"
    assert "'chat' extra" in done.stderr
