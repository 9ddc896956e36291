"""Evaluate, calibrate and train probability models over huge discrete domains, under losses beyond log loss."""

import lazy_loader

from calibrant._base import VERSION

__version__ = VERSION

# Each name in __init__.pyi is imported on first use, so that `calibrant --help` does not wait for NumPy.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from calibrant import *` leaves out the submodules, as most of them need optional packages.
__all__ = [name for name in _names if name not in ("gguf", "hf", "sklearn", "theory", "torch")]
