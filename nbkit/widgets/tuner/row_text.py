from nbkit.widgets.tuner_batch import CUT, EDGE  # noqa: F401
