"""Readers of the responses of inference servers."""
