"""Moved to predictor.py."""

from nbkit.analysis.weights.predictor import Effects, source_effects

__all__ = ["Effects", "source_effects"]
