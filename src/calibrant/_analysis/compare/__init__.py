"""Comparisons of models: paired differences, rankings and gates."""
