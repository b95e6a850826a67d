"""From a movement of the mouse to the painted frame, in real JupyterLab in chromium."""

import numpy as np

# Timed inside the page, so that Playwright's own round trips do not count.
WATCH = """(selector) => {
    window.paints = [];
    let moved = null;
    addEventListener("pointermove", () => (moved = performance.now()), {capture: true});
    new MutationObserver(() => {
        const start = moved;
        moved = null;
        if (start) requestAnimationFrame(() => setTimeout(() => paints.push(performance.now() - start)));
    }).observe(document.querySelector(selector), {
        childList: true, subtree: true, attributes: true, characterData: true,
    });
}"""
LIMIT_MS = 20


def time_moves(tab, name, selector, points, *, drag=False):
    """Move through `points`, and print how soon `selector` is painted. Returns the median, in ms.

    The kernel sleeps meanwhile, so whatever is painted has made no trip to it.
    """
    page = tab.page
    page.evaluate(
        "code => void jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code})",
        f"import ctypes; ctypes.PyDLL(None).sleep({2 + len(points) // 10})",  # it keeps the GIL
    )
    page.mouse.move(*points[0])
    if drag:
        page.mouse.down()
    page.evaluate(WATCH, selector)
    for point in points[1:]:
        page.mouse.move(*point)
        page.wait_for_timeout(50)
    times = page.evaluate("paints")
    if drag:
        page.mouse.up()
    tab.ask("0")  # until the kernel wakes
    if len(times) < len(points) // 2:
        raise RuntimeError(f"{name}: only {len(times)} of {len(points)} moves were painted")
    median, slow = np.percentile(times, [50, 90])
    print(f"{name:44} median {median:3.0f} ms, 90th percentile {slow:3.0f} ms")
    return median
