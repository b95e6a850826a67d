import pyarrow as pa
import pytest

from nbkit import Corpus, DataError, DataWarning, tokenize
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


def test_an_empty_field_among_several_costs_no_row(documents, folder):
    rows = [{"ask": "Add.", "input": given, "output": "3"} for given in ("1 2", "")]
    got = documents(jsonl(folder / "a.jsonl", rows), field=["ask", "input", "output"])
    assert got == ["Add.\n1 2\n3", "Add.\n3"]


@pytest.mark.parametrize(
    ("name", "option"),
    [("a.txt", "field"), ("a.jsonl", "separator"), ("a.txt", "chat_template")],
)
def test_an_option_with_no_effect_is_refused_before_anything_is_written(documents, folder, name, option):
    with pytest.raises(ValueError, match=f"{option}.* no effect"):
        documents(jsonl(folder / name, [{"text": "a"}]), **{option: "{{ text }}"})
    assert not (folder.parent / "out").exists()


def test_a_template_with_no_chat_to_render_is_refused(documents, folder):
    with pytest.raises(ValueError, match=r"chat_template.* no effect"):
        documents(jsonl(folder / "a.jsonl", [{"question": "a", "answer": "b"}]), chat_template="{{ text }}")
    assert not list(folder.parent.glob("out/tok/train/*"))


@pytest.mark.parametrize("pattern", ["", "**/*"])
@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        (["train.jsonl"], "test.jsonl"),
        (["web_train.txt"], "web_valid.txt"),
        (["a.txt"], "val/b.txt"),
        (["a.jsonl", "load.py", "notes.yaml"], "dev.jsonl"),
    ],
)
def test_held_out_files_are_left_out_unless_they_are_named(documents, folder, pattern, kept, held_out):
    (folder / "val").mkdir()
    for name in [*kept, held_out]:
        jsonl(folder / name, [{"text": "secret" if name == held_out else "open"}])
    with pytest.warns(DataWarning, match=f"left out.*: 1.*{held_out[-5:]}"):
        assert ["open" in text for text in documents(folder / pattern)] == [True] * len(kept)
    with pytest.warns(DataWarning):
        assert "secret" in documents([folder / pattern, folder / held_out])[-1]


def test_a_title_is_no_split(documents, folder):
    for name in ("the test of time.txt", "emma.txt"):
        (folder / name).write_text(name)
    assert len(documents(folder)) == 2


def test_a_glob_skips_what_a_folder_skips(documents, folder):
    for name in ("own", "venv/site-packages/theirs", "node_modules/theirs"):
        (folder / name).mkdir(parents=True)
        (folder / name / "a.py").write_text(name)
    assert documents(folder / "**/*.py") == ["own"]


def test_each_source_may_have_its_own_options(tmp_path, folder):
    for name in "abc":
        (folder / f"{name}.txt").write_text(f"{name}1\n\n{name}2;{name}3;{name}4")
    sources = {
        "shared": folder / "a.txt",
        "own": {"path": [folder / "b.txt", str(folder / "c.*")], "separator": ";", "val_fraction": 0},
        "rows": {"path": jsonl(folder / "d.jsonl", [{"q": "x"}, {"q": "y"}]), "field": "q"},
    }
    sizes = tokenize(sources, tmp_path / "out", tokenizer=TOKENIZER, separator="\n\n")
    assert [(size["documents"], size["val"] > 0) for size in sizes.values()] == [
        (2, True),
        (6, False),
        (2, True),
    ]
    for wrong, problem in [
        ({"path": folder, "feild": "q"}, "did you mean 'field'"),
        ({"field": "q"}, "needs a file"),
        ({"path": folder / "a.txt", "field": "q"}, "no effect on 'x'"),
        ([], "needs a file"),
    ]:
        with pytest.raises(ValueError, match=problem):
            tokenize(sources | {"x": wrong}, tmp_path / "out")


@pytest.mark.parametrize("name", ["b.csv", "b.json"])
def test_a_table_with_no_known_field_is_refused_in_a_source_of_data(documents, folder, name):
    jsonl(folder / "a.jsonl", [{"text": "a"}])
    (folder / name).write_text("x,y\n1,2\n" if name == "b.csv" else '[{"x": "1"}, {"x": "2"}]')
    with pytest.raises(DataError, match=f"{name}.*field="):
        documents(folder)


def test_a_folder_of_code_has_no_splits_and_its_tables_are_text(documents, folder):
    files = {"rows.csv": "text\nrow\n", "test_io.csv": "text\nother\n", "test_train.py": "t", "train.py": "u"}
    for name, text in files.items():
        (folder / name).write_text(text)
    assert documents(folder) == list(files.values())


@pytest.mark.parametrize("beside", ["logo.png", "prepare.py"])
@pytest.mark.filterwarnings("ignore:.*(binary|named for evaluation)")
def test_tables_that_are_named_as_splits_are_data_whatever_lies_beside_them(documents, folder, beside):
    (folder / "train.csv").write_text("id,text\n1,open\n")
    (folder / "test.csv").write_text("id,text\n2,secret\n")
    (folder / beside).write_text("code" if beside.endswith(".py") else "PNG\0")
    assert [text for text in documents(folder) if text != "code"] == ["open"]


@pytest.mark.filterwarnings("ignore:.*(binary|made again)")
def test_what_describes_a_folder_of_data_is_no_document_unless_it_is_named(documents, folder):
    files = {"README.md": "card", "dataset_infos.json": "{}", "a.csv": "text\nrow\n", "logo.png": "PNG\0"}
    for name, text in files.items():
        (folder / name).write_text(text)
    assert documents(folder) == ["row"]
    assert documents([folder, folder / "README.md"], on_bad_line="skip") == ["card", "row"]


def test_a_row_that_is_only_a_blank_line_is_passed_over(documents, folder):
    rows = [{"text": text} for text in ("", " = Moths = ", " \n", "They fly.")]
    assert documents(jsonl(folder / "a.jsonl", rows)) == [" = Moths = ", "They fly."]


def test_an_empty_list_of_tool_calls_is_no_call(documents, folder):
    template = "{% for m in messages %}{{ 'a call' if 'tool_calls' in m else m.content }}{% endfor %}"
    path = jsonl(folder / "a.jsonl", [{"messages": [ASK, REPLY | {"tool_calls": []}]}])
    assert documents(path, chat_template=template) == [ASK["content"] + REPLY["content"]]


def test_a_file_that_is_nearly_all_of_its_source_fills_both_splits(tmp_path, folder):
    (folder / "input.txt").write_text("\n\n".join(f"Moth {number} flew by." for number in range(9000)))
    (folder / "prepare.py").write_text("import moths")
    with pytest.warns(DataWarning, match="cut into documents"):
        sizes = tokenize({"a": folder}, tmp_path / "out", tokenizer=TOKENIZER, val_fraction=0.1)["a"]
    assert 1000 < sizes["val"] < sizes["train"] / 3


def test_the_fields_that_are_not_read_are_listed_once(documents, folder, capsys):
    documents(jsonl(folder / "a.jsonl", [{"text": text, "title": "Moths"} for text in "ab"]))
    assert capsys.readouterr().out.count("a: Fields that are not read: 'title'.") == 1


def test_tables_are_rows_in_a_source_of_data(documents, folder):
    (folder / "a.csv").write_text('id,text\n1,"one, two"\n')
    (folder / "state.json").write_text("{}")
    table = pa.table({"text": ["three"]})
    with pa.ipc.new_stream(str(folder / "c.arrow"), table.schema) as stream:
        stream.write(table)
    assert documents(folder) == ["one, two", "three"]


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
    with pytest.raises(DataError, match="field='prompt' leaves the answer out"):
        documents(jsonl(folder / "a.jsonl", rows))
