"""Turning a conditional model's logits into scores.

The heavy work has three implementations with the same functions: compiled kernels (`cpu.host`), torch operations for
an accelerator (`device.operations`), and the plain version that both are tested against (`numpy_twin`).

Logits are shaped (..., outcomes). Throughout, `rows` holds flat indices into their leading axes.

A row's normaliser is a pair (anchor, offset), under which the logit x has the surprisal (anchor - x) + offset.
A block is the rows that share a spectrum. A stratum and a pool are other groups of rows: see `records.RowGroups`.
"""
