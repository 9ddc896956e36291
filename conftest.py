"""The doctests of a module that needs an optional library are collected only where that library is installed."""

from importlib.util import find_spec

HF = ("torch", "transformers")
NEEDS = {
    "torch": ("torch", "torchmetrics"),
    "hf": HF,
    "_logits/device": ("torch",),
    "_calibration/map_module.py": ("torch",),
    **{f"_backends/{name}.py": HF for name in ("transformers", "output_layer", "loading", "encoder_decoder")},
}
collect_ignore = [f"src/calibrant/{name}" for name, modules in NEEDS.items() if not all(map(find_spec, modules))]
