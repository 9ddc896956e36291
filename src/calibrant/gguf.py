"""GGUF files, run by llama.cpp. Needs the `gguf` extra, and no torch."""

from calibrant._backends.gguf import LanguageModel

__all__ = ["LanguageModel"]
