"""Long work, in shards: scoring models and summarising files, here or on a cluster, with checkpoints."""
