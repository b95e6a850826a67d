"""See and tune what a model will be fed, then train with the very same loader.

The public API is the names here and in `nbkit.widgets`. The modules behind them may change.
"""

import importlib
from typing import Any

# Imported on first use, so that a training job never loads pandas or matplotlib.
_EXPORTS = {
    "errors": ["DataError", "DataWarning"],
    "files": ["SAMPLES"],
    "prefetch": ["Prefetcher"],
    "mixture.batch": ["TokenBatch"],
    "mixture.budget": ["plan", "temperature", "unimax"],
    "mixture.build": ["tokenize"],
    "mixture.corpus": ["Corpus"],
    "mixture.export": ["export_mixture"],
    "mixture.law": ["MixingLaw", "fit_law"],
    "mixture.loader": ["MixtureLoader"],
    "mixture.proxy": ["CountProxy"],
    "mixture.schedule": ["MIXTURES"],
    "mixture.trials": ["TinyTransformer", "run_trials", "sample_mixtures"],
    "mixture.weight_plots": ["plot_agreement"],
    "prompts.dataset": ["RLJSONLDataset"],
    "prompts.loader": ["PromptBatch", "PromptLoader"],
    "puzzles.audit": ["overlap"],
    "puzzles.batch": ["PuzzleBatch"],
    "puzzles.build": ["build_puzzles"],
    "puzzles.dataset": ["PuzzleDataset", "create_dataloader"],
    "puzzles.grids": ["Variant"],
    "puzzles.score": ["Score", "score"],
    "puzzles.tasks": ["Pair", "Task", "load_tasks"],
    "puzzles.votes": ["Votes", "vote"],
    "throughput.measure": ["Throughput", "measure_throughput"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nbkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
