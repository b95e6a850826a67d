from nbkit.widgets import ThroughputLab


def run(lab):
    lab.run.click()
    lab.wait()


def test_a_result_is_drawn_and_withdrawn_when_the_settings_change():
    lab = ThroughputLab([1, 2])
    lab.steps.value, lab.repeats.value, lab.step_ms.value, lab.depths.value = 4, 1, 1, "0, 2"
    run(lab)
    assert lab.error is None and len(lab.result.runs) == 2 and lab.batch_sizes.disabled
    picture = lab._view.value
    lab.timeline.index = 0
    assert lab._view.value != picture
    lab.depths.value = "two"
    assert lab._results.layout.display == "none"
    run(lab)
    assert "not a list of whole numbers" in lab._messages.value and not lab.run.disabled


def test_a_wrong_path_is_a_message(tmp_path):
    lab = ThroughputLab("puzzles", tmp_path / "nowhere")
    run(lab)
    assert "nowhere" in lab._messages.value
