"""The notebooks' widgets. Each only wires controls to analyses and plots."""

from nbkit.widgets.chart import Chart
from nbkit.widgets.mixture_tuner import MixtureTuner
from nbkit.widgets.notebook import plain_messages as plain_messages
from nbkit.widgets.prediction_viewer import PredictionViewer
from nbkit.widgets.prompt_explorer import PromptExplorer
from nbkit.widgets.puzzle_inspector import PuzzleInspector
from nbkit.widgets.review import show_matches as show_matches
from nbkit.widgets.run_viewer import RunViewer
from nbkit.widgets.throughput_lab import ThroughputLab
from nbkit.widgets.token_explorer import TokenExplorer

__all__ = [  # the widgets; plain_messages and show_matches are public too
    "Chart",
    "MixtureTuner",
    "PredictionViewer",
    "PromptExplorer",
    "PuzzleInspector",
    "RunViewer",
    "ThroughputLab",
    "TokenExplorer",
]
