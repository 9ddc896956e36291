"""Comparisons of models: paired differences, rankings and sample sizes."""
