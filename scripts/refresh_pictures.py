"""Take the pictures that notebook 00 shows, in real JupyterLab.

python -m scripts.refresh_pictures
"""

import tempfile
from pathlib import Path

from PIL import Image

from nbkit.core.files import writing
from tests.browser.lab import start_lab

IMAGES = Path(__file__).resolve().parents[1] / "notebooks/images"
# Each picture's widget, and how many pixels of its top are enough to know it by.
PICTURES = {
    "tuner": ("MixtureTuner", 490),
    "inspector": ("PuzzleInspector", 875),
    "prompts": ("PromptExplorer", 545),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, start_lab(folder) as lab:
        for name, (widget, height) in PICTURES.items():
            shot = Path(folder, f"{name}.png")
            with lab.open(f"from nbkit.widgets import {widget}\n{widget}()") as tab:
                tab.page.wait_for_timeout(2000)  # for the views to draw
                tab.screenshot(shot)
            picture = Image.open(shot)
            top = picture.crop((0, 0, picture.width, min(picture.height, height)))
            with writing(IMAGES / f"{name}.png") as file:
                top.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(
                    file, "png", optimize=True
                )
