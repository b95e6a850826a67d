"""Take the pictures that notebook 00 and the README show, in real JupyterLab.

python -m scripts.refresh_pictures
"""

import shutil
import tempfile
from pathlib import Path

from PIL import Image

from nbkit.core.files import writing
from tests.browser.lab import start_lab

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
IMAGES = NOTEBOOKS / "images"
REVIEW = """
import json
rows = (nbkit.SAMPLES / "prompts/plain.jsonl").read_text().splitlines()
loop = json.dumps({"text": "Great offer!" + " BUY NOW >>>" * 60})
Path("forum.jsonl").write_text("\\n".join([*rows, *rows[:40], loop]))
nbkit.tokenize({"forum": "forum.jsonl"}, "data", tokenizer=nbkit.SAMPLES / "tok/tokenizer")
explorer = TokenExplorer(None, "data")
explorer.tabs.selected_index = explorer.tabs.titles.index("Checks")
explorer
"""
# Each picture's cell, and how many pixels of its top are enough to know it by.
PICTURES = {
    "review": (REVIEW, 490),
    "tuner": ("MixtureTuner()", 490),
    "run": ("from toy_run import toy_run\nRunViewer(*toy_run())", 490),
    "inspector": ("PuzzleInspector()", 875),
    "prompts": ("PromptExplorer()", 545),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, start_lab(folder) as lab:
        shutil.copy(NOTEBOOKS / "toy_run.py", folder)
        for name, (cell, height) in PICTURES.items():
            shot = Path(folder, f"{name}.png")
            imports = "from pathlib import Path\nimport nbkit\nfrom nbkit.widgets import *\n"
            with lab.open(imports + cell) as tab:
                tab.page.wait_for_timeout(2000)  # for the views to draw
                tab.screenshot(shot)
            picture = Image.open(shot)
            top = picture.crop((0, 0, picture.width, min(picture.height, height)))
            with writing(IMAGES / f"{name}.png") as file:
                top.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(
                    file, "png", optimize=True
                )
