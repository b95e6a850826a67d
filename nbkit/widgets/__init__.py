"""The notebooks' widgets. Each only wires controls to analyses and plots."""

import importlib
from typing import Any

_HOMES = {
    "MixtureTuner": "mixture_tuner",
    "PredictionViewer": "prediction_viewer",
    "PromptExplorer": "prompt_explorer",
    "PuzzleInspector": "puzzle_inspector",
    "ThroughputLab": "throughput_lab",
    "TokenExplorer": "token_explorer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"nbkit.widgets.{_HOMES[name]}"), name)
