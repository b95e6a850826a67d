from nbkit.figures import to_png
from nbkit.widgets import TokenExplorer
from tests.mixture import formats


def test_the_controls_change_what_is_shown():
    explorer = TokenExplorer({"code_go": 1}, sample="30K")
    assert explorer.summary.loc["(the mix)", "entropy"] == explorer.summary.loc["code_go", "entropy"]
    assert "Sampled:" in explorer._body.children[1].value
    picture = explorer._curves.value
    explorer.source.value = "code_rust"
    assert explorer._curves.value != picture
    assert any("let" in token or "fn" in token for token in explorer.distinctive_tokens["token"])
    explorer.T.value = 0
    assert "T must be" in explorer._messages.value


def test_names_stay_text_and_faults_are_listed(tmp_path):
    name = "<script>$x^$"
    formats.raw(formats.source_folder(tmp_path, name), [[500] * 300])
    explorer = TokenExplorer(data_dir=tmp_path, eos_id=formats.EOS)
    for page in range(4):
        explorer.tabs.selected_index = page
        assert explorer.error is None and to_png(explorer.figure())
    assert "&lt;script&gt;" in explorer._table.value and "<script>" not in explorer.tabs.children[3].value
    assert [finding.where for finding in explorer.findings] == [f"train/{name}"]


def test_a_wrong_path_is_a_message(tmp_path):
    assert "nowhere does not exist" in TokenExplorer(data_dir=tmp_path / "nowhere")._messages.value
