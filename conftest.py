"""The doctests of an optional package are collected only where its extra is installed."""

from importlib.util import find_spec

HF = ("torch", "transformers")
NEEDS = {"torch": ("torch", "torchmetrics"), "hf": HF}
NEEDS |= {
    f"_backends/{name}.py": HF for name in ("transformers", "output_layer", "loading", "tokenizer", "encoder_decoder")
}
collect_ignore = [f"src/calibrant/{name}" for name, modules in NEEDS.items() if not all(map(find_spec, modules))]
