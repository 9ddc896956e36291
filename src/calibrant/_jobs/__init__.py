"""Whole jobs: `evaluate`, `score` and `run`, here or on a cluster, with checkpoints."""
