import pyarrow as pa
import pytest

from nbkit import Corpus, DataWarning, tokenize
from tests.prompts.helpers import TOKENIZER, jsonl, reference, turn

ASK, REPLY = (
    turn("user", "Name a moth."),
    turn("assistant", "The cinnabar, which flies by day in early summer."),
)


@pytest.fixture
def documents(tmp_path):
    def run(path, **options):
        tokenize({"a": path}, tmp_path / "out", tokenizer=TOKENIZER, val_fraction=0, **options)
        corpus = Corpus(tmp_path / "out")
        return reference().decode(corpus.read("a", 0, corpus.sizes["a"])).split(reference().eos_token)[:-1]

    return run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_the_answer_beside_a_prompt_reaches_the_shards(documents, folder):
    rows = [
        {"prompt": ASK["content"], "messages": [ASK, REPLY]},
        {"prompt": [ASK], "completion": [REPLY]},
        {"prompt": [ASK], "completion": REPLY["content"]},
        {"prompt": ASK["content"], "completion": [REPLY]},
        {"prompt": [ASK, REPLY]},
        {"prompt": "Moths fly by", "completion": " night."},
    ]
    chat = reference().apply_chat_template([ASK, REPLY], tokenize=False)
    assert documents(jsonl(folder / "a.jsonl", rows)) == [chat] * 5 + ["Moths fly by night."]


def test_answers_that_do_not_are_named_even_after_the_first_row(documents, folder):
    rows = [{"prompt": [ASK]}, {"prompt": [ASK], "chosen": [REPLY], "title": REPLY["content"]}]
    with pytest.warns(DataWarning, match="line 2, which also has 'chosen'$"):
        documents(jsonl(folder / "a.jsonl", rows))


def test_tools_that_the_template_never_reads_are_named(documents, folder):
    (template := folder.parent / "chat.jinja").write_text("{{ messages[0].content }}")
    with pytest.warns(DataWarning, match="never reads: 1.*'tools'"):
        documents(jsonl(folder / "a.jsonl", [{"messages": [ASK], "tools": [{}]}]), chat_template=template)


def test_an_empty_field_among_several_costs_no_row(documents, folder):
    rows = [{"ask": "Add.", "input": given, "output": "3"} for given in ("1 2", "")]
    got = documents(jsonl(folder / "a.jsonl", rows), field=["ask", "input", "output"])
    assert got == ["Add.\n1 2\n3", "Add.\n3"]


@pytest.mark.parametrize(
    ("name", "option"),
    [("a.txt", "field"), ("a.jsonl", "separator"), ("a.jsonl", "chat_template"), ("a.txt", "chat_template")],
)
def test_an_option_with_no_effect_is_refused_before_anything_is_written(documents, folder, name, option):
    with pytest.raises(ValueError, match=f"{option}.* no effect"):
        documents(jsonl(folder / name, [{"text": "a"}]), **{option: "{{ text }}"})
    assert not (folder.parent / "out").exists()


@pytest.mark.parametrize("ending", ["jsonl", "txt"])
@pytest.mark.parametrize("pattern", ["", "*"])
def test_held_out_data_files_are_named(documents, folder, ending, pattern):
    for split in ("train", "test"):
        jsonl(folder / f"{split}.{ending}", [{"text": split}])
    with pytest.warns(DataWarning, match=f"held out.*: test.{ending}"):
        assert len(documents(folder / pattern)) == 2


def test_a_folder_of_code_has_no_splits_and_its_tables_are_text(documents, folder):
    files = {"rows.csv": "text\nrow\n", "test.csv": "text\nother\n", "test_train.py": "t", "train.py": "u"}
    for name, text in files.items():
        (folder / name).write_text(text)
    assert documents(folder) == list(files.values())


def test_tables_are_rows_in_a_source_of_data(documents, folder):
    (folder / "a.csv").write_text('id,text\n1,"one, two"\n')
    (folder / "b.csv").write_text("x,y\n1,2\n")
    (folder / "state.json").write_text("{}")
    table = pa.table({"text": ["three"]})
    with pa.ipc.new_stream(str(folder / "c.arrow"), table.schema) as stream:
        stream.write(table)
    with pytest.warns(DataWarning, match=r"CSV files read as plain text.*b\.csv"):
        assert documents(folder) == ["one, two", "x,y\n1,2\n", "three"]


def test_an_empty_first_cell_does_not_make_a_table_plain_text(documents, folder):
    (folder / "a.csv").write_text("id,text\n1,\n2,two\n")
    with pytest.warns(DataWarning, match=r"skipped as bad: 1.*row 2: 'text' is empty"):
        assert documents(folder, on_bad_line="skip") == ["two"]


def test_what_datasets_keeps_beside_its_rows_is_not_read_as_more_documents(documents, folder):
    table = pa.table({"text": ["once"]})
    for name in ("data-00000-of-00001.arrow", "cache-0123.arrow"):
        with pa.ipc.new_stream(str(folder / name), table.schema) as stream:
            stream.write(table)
    (folder / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    (folder / "dataset_info.json").write_text("{}")
    assert documents(folder) == ["once"]


def test_fields_may_be_any_iterable_of_names(documents, folder):
    row = {"ask": "Add.", "output": "3"}
    assert documents(jsonl(folder / "a.jsonl", [row]), field=row.keys()) == ["Add.\n3"]


def test_several_chats_are_joined_with_the_system_text_once(documents, folder):
    row = {"system": "Be brief.", "ask": [ASK], "reply": [REPLY]}
    chat = reference().apply_chat_template([turn("system", "Be brief."), ASK, REPLY], tokenize=False)
    assert documents(jsonl(folder / "a.jsonl", [row]), field=["ask", "reply"]) == [chat]


def test_a_completion_of_token_ids_is_not_an_answer(documents, folder):
    rows = [{"prompt": "Moths fly by", "completion": [5, 9]}]
    assert documents(jsonl(folder / "a.jsonl", rows)) == ["Moths fly by"]
