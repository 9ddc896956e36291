"""Calibrant's own n-gram models, which are normalised distributions over all strings."""
