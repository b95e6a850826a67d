import nbkit
from tests.notebooks.reader import message_of, run_notebook, text_of

CHECK = """
import threading
assert lab.step_ms.value == 500 and lab.run.disabled and not lab.stop.disabled
assert lab._workload.settings == {"batch_size", "depth", "device"}
lab.close()
assert not [thread for thread in threading.enumerate() if thread.name.startswith("nbkit")]
"""


def test_a_long_step_on_real_puzzles_reaches_the_end_with_the_sweep_still_to_stop(real_data, tmp_path):
    path = real_data / "puzzle_arrays/trm"
    outputs = run_notebook(
        "05", tmp_path, check=CHECK, LOADER="puzzles", PATH=path, STEP_MS=500, BATCH_SIZE=12
    )
    assert text_of(outputs).count("batches of 12 on cpu") == 3


def test_a_wrong_path_is_one_message(tmp_path):
    options = {"tokenizer": str(nbkit.SAMPLES / "tok/tokenizer")}
    assert "nowhere.jsonl" in message_of(
        "05", tmp_path, LOADER="prompts", PATH="nowhere.jsonl", OPTIONS=options
    )
