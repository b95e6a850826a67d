"""The notebooks' widgets. Each only wires controls to analyses and plots."""

from nbkit.widgets.mixture_tuner import MixtureTuner
from nbkit.widgets.prediction_viewer import PredictionViewer
from nbkit.widgets.prompt_explorer import PromptExplorer
from nbkit.widgets.puzzle_inspector import PuzzleInspector
from nbkit.widgets.throughput_lab import ThroughputLab
from nbkit.widgets.token_explorer import TokenExplorer

__all__ = [
    "MixtureTuner",
    "PredictionViewer",
    "PromptExplorer",
    "PuzzleInspector",
    "ThroughputLab",
    "TokenExplorer",
]
