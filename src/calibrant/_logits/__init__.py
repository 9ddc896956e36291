"""Turning a conditional model's logits into scores.

The heavy work has three implementations with the same functions: compiled kernels (`cpu.host`), torch operations for
an accelerator (`device.operations`), and the plain version that both are tested against (`numpy_twin`).

Logits are shaped (..., outcomes). Throughout, `rows` holds flat indices into their leading axes.
"""
