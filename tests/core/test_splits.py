import pytest

from nbkit.core.files import held_out_notice, matching, write_text


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["web_train_000001.bin", "web_train_000002.bin"], ["web_val_000000.bin"]),
        (["en/train-0.parquet", "de/train-0.parquet"], ["en/Validation-0.parquet"]),
        (["training/a.json", "training/b.json"], ["evaluation/c.json"]),
        (["dev_train.bin"], ["dev_val.bin"]),
    ],
)
def test_held_out_files_are_named_and_the_advice_leaves_just_them_out(tmp_path, training, held_out):
    for name in training + held_out:
        write_text(tmp_path / name, "")
    notice = held_out_notice([tmp_path / name for name in training + held_out])
    assert f"rest: {', '.join(held_out)}." in notice
    assert set(matching(notice.split()[-1][:-1])) == {tmp_path / name for name in training}


@pytest.mark.parametrize(
    "names",
    [["test.jsonl"], ["val.bin", "test.bin"], ["latest.bin", "medieval.bin"], ["test/0.bin", "test/1.bin"]],
)
def test_files_of_one_split_are_not_remarked_on(names):
    assert held_out_notice(names) is None
