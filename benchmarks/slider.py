"""From a key press on one of the tuner's sliders to the painted frame with new weights, epochs and loss.

    python -m benchmarks.slider

It drives real JupyterLab in chromium, with the batch on show. The large corpus is sparse files, so the
temporary folder must be on a file system that has them.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import machine
from tests.browser.lab import start_lab

LIMIT_MS = 50
SOURCES, SHARDS, SHARD_TOKENS = 100, 10, 10**9

# Timed inside the page, so that Playwright's own round trips do not count.
PRESS = """([key, parts]) => {
    const start = performance.now();
    const painted = parts.map(part => new Promise(done => new MutationObserver((_, observer) => {
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
    }).observe(document.querySelector(part), {childList: true, subtree: true})));
    document.querySelector(".noUi-handle").dispatchEvent(new KeyboardEvent("keydown", {key}));
    return Promise.all(painted);
}"""
PARTS = {"weights, epochs and loss": ".nbkit-numbers", "other controls and timeline": ".nbkit-timeline"}
# The least that Jupyter can do, which shows how busy the machine is.
BARE = """
import ipywidgets as w
slider, label = w.IntSlider(), w.HTML("0").add_class("nbkit-numbers")
slider.observe(lambda change: setattr(label, "value", str(change.new)), "value")
w.VBox([slider, label]).add_class("nbkit")
"""


def write_large_corpus(folder):
    """A trillion tokens. The val split has no holes, so the proxy scores as many pairs as it ever does."""
    rng = np.random.default_rng(0)
    for source in range(SOURCES):
        for split, shards in (("train", SHARDS), ("val", 1)):
            (folder / f"tok/{split}/source_{source:03}").mkdir(parents=True)
            for shard in range(shards):
                with open(folder / f"tok/{split}/source_{source:03}/{shard}.bin", "wb") as file:
                    ids = rng.zipf(1.1, 20_000) % 50_000
                    ids[499::500] = 50_000
                    file.write(ids.astype("<u2").tobytes())
                    if split == "train":
                        file.truncate(2 * SHARD_TOKENS)
    meta = {"eos_id": 50_000, "dtype": "uint16", "vocab_size": 50_001}
    (folder / "tok/meta.json").write_text(json.dumps(meta))


def time_presses(lab, name, cell, parts):
    """Print each part's times, and return the first one's median."""
    with lab.open(cell) as tab:
        tab.panel.locator(".nbkit-numbers").wait_for()
        times = []
        for key in ["ArrowRight"] * 25 + ["ArrowLeft"] * 20:
            tab.page.wait_for_timeout(250)
            times.append(tab.page.evaluate(PRESS, [key, list(parts.values())]))
    medians, slow = np.percentile(times[5:], [50, 90], axis=0)  # the first few warm the browser up
    for part, median, high in zip(parts, medians, slow, strict=True):
        print(f"{name:24} {part:28} median {median:3.0f} ms, 90th percentile {high:3.0f} ms")
    return medians[0]


def main():
    print(machine())
    cases = {"samples, 14 sources": "", f"1T tokens, {SOURCES} sources": "data_dir='large', T=2048, B=64"}
    with tempfile.TemporaryDirectory() as scratch, start_lab(scratch) as lab:
        write_large_corpus(Path(scratch) / "large")
        time_presses(lab, "a bare slider", BARE, {"one label": ".nbkit-numbers"})
        medians = [
            time_presses(lab, name, f"import nbkit.widgets\nnbkit.widgets.MixtureTuner({arguments})", PARTS)
            for name, arguments in cases.items()
        ]
    return int(max(medians) > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
