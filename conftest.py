"""The doctests of an optional package are collected only where its extra is installed."""

from importlib.util import find_spec

NEEDS = {"torch": ("torch", "torchmetrics"), "hf": ("torch", "transformers")}
collect_ignore = [f"src/calibrant/{name}" for name, modules in NEEDS.items() if not all(map(find_spec, modules))]
