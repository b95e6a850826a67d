"""See and tune what a model will be fed, then train with the very same loader.

The public API is the names here and in `nbkit.widgets`. The modules behind them may change.
"""

import lazy_loader

__version__ = "0.3.0"

# __init__.pyi lists the names. Each is imported on first use, so a training job never loads the workbench.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
