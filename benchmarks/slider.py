"""From a drag of one of the tuner's sliders to the painted weights, and to the painted epochs and losses.

    python -m benchmarks.slider

It drives real JupyterLab in chromium, with the batch on show, and with the count proxy and a law. The
large corpus is sparse files, so the temporary folder must be on a file system that has them.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import pointer
from benchmarks.measure import machine
from tests.browser.lab import start_lab

LIMIT_MS = 50
SOURCES, SHARDS, SHARD_TOKENS = 100, 10, 10**9

# Timed inside the page, so that Playwright's own round trips do not count.
WATCH_NUMBERS = """() => {
    window.answers = [];
    let moved;
    addEventListener("pointermove", () => (moved = performance.now()), {capture: true});
    const observer = new MutationObserver(() => {
        const start = moved;
        requestAnimationFrame(() => setTimeout(() => answers.push(performance.now() - start)));
    });
    for (const cell of document.querySelectorAll(".nbkit-number")) {
        observer.observe(cell, {characterData: true, subtree: true});
    }
}"""
# The curves come after the numbers, once the hand is off.
CURVES_DRAWN = """() => [...document.querySelectorAll(".nbkit-line:not(.nbkit-unseen) .nbkit-curve")]
    .every((curve) => !curve.matches(".nbkit-faded"))"""
# A law of made-up runs, with as many targets as RegMix has.
OPENING = f"""
import numpy as np, nbkit.widgets
def law():
    runs = nbkit.sample_mixtures([f"source_{{number:03}}" for number in range({SOURCES})], 40)
    return nbkit.MixingLaw(runs, (3 - np.log(0.01 + runs.iloc[:, :13])).add_suffix("_loss"))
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
    meta = {"eos_id": 50_000, "dtype": "uint16", "vocab_size": 50_001, "delimiter": "after"}
    (folder / "tok/meta.json").write_text(json.dumps(meta))


def path_of_drag(tab):
    """From the first handle, to and fro in strides that each give a new weight."""
    box = tab.panel.locator(".nbkit-handle").first.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    return [(x + 6 * abs((stride + 10) % 20 - 10), y) for stride in range(41)]


def cpu_seconds(tab, devtools):
    """Of the kernel, and of the page's main thread, which also does JupyterLab's work."""
    metrics = {each["name"]: each["value"] for each in devtools.send("Performance.getMetrics")["metrics"]}
    return np.array([tab.ask("__import__('time').process_time()"), metrics["ThreadTime"]])


def time_numbers(tab, name):
    """Print how soon the kernel's numbers are painted, and what they cost. Returns the median, in ms."""
    page = tab.page
    start, *points = path_of_drag(tab)
    page.mouse.move(*start)
    page.mouse.down()
    page.evaluate(WATCH_NUMBERS)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")
    before = cpu_seconds(tab, devtools)
    for answered, point in enumerate(points):
        page.mouse.move(*point)
        page.wait_for_function("count => answers.length > count", arg=answered, polling=100)
    kernel, browser = 1000 * (cpu_seconds(tab, devtools) - before) / len(points)
    median, slow = np.percentile(page.evaluate("answers"), [50, 90])
    page.mouse.up()
    cost = f"CPU a move: kernel {kernel:.0f} ms, page {browser:.0f} ms"
    print(f"{name:44} median {median:3.0f} ms, 90th percentile {slow:3.0f} ms, {cost}")
    return median


def time_curves(tab, name):
    """Print how long after the end of a drag the last curve in sight is drawn."""
    start, end = path_of_drag(tab)[:2]
    tab.page.wait_for_function(CURVES_DRAWN)
    tab.page.mouse.move(*start)
    tab.page.mouse.down()
    tab.page.mouse.move(*end)
    began = time.perf_counter()
    tab.page.mouse.up()
    tab.page.wait_for_function(CURVES_DRAWN)
    print(f"{name:44} {1000 * (time.perf_counter() - began):.0f} ms after a drag ends")


def main():
    print(machine())
    large = "data_dir='large', T=2048, B=64"
    cases = {
        "samples, 14 sources": "",
        f"1T tokens, {SOURCES} sources": large,
        "the same with a law": f"{large}, law=law(), tokens='1T'",
    }
    is_slow = False
    with tempfile.TemporaryDirectory() as scratch, start_lab(scratch) as lab:
        write_large_corpus(Path(scratch) / "large")
        for name, arguments in cases.items():
            with lab.open(f"{OPENING}\nnbkit.widgets.MixtureTuner({arguments})") as tab:
                tab.panel.locator(".nbkit-timeline").evaluate("node => node.scrollIntoView()")
                time_curves(tab, f"{name}: curves")
                numbers = time_numbers(tab, f"{name}: epochs and losses")
                weights = pointer.time_moves(
                    tab, f"{name}: weights", ".nbkit-tuner", path_of_drag(tab), drag=True
                )
            is_slow = is_slow or numbers > LIMIT_MS or weights > pointer.LIMIT_MS
    return int(is_slow)


if __name__ == "__main__":
    sys.exit(main())
