"""Scoring models on held-out data, shard by shard. `score`, `run` and the commands all take this one route."""
