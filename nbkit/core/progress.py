"""A progress bar that appears only when the work turns out to be long."""

import sys
from typing import Any

from tqdm import tqdm


class Progress(tqdm):
    monitor_interval = 0  # or tqdm starts a thread that never ends

    def __init__(self, description: str, unit: str, total: int | None = None, **options: Any) -> None:
        options.setdefault("mininterval", 0.2 if sys.stderr.isatty() else 2)  # a log keeps every redraw
        if "ipykernel" in sys.modules:  # a notebook paints stderr as an error
            options |= {"file": sys.stdout, "leave": False, "mininterval": 0.2}
        super().__init__(desc=description, unit=unit, total=total, unit_scale=True, delay=2, **options)
