"""Applying a map of surprisal to logits, wherever they lie."""

import sys

import numpy as np

from calibrant._base.arrays import Logits, is_tensor
from calibrant._logits.records import MapParameters
from calibrant._logits.rows import as_logits


def mapped(logits: Logits, shape: MapParameters) -> Logits:
    """An array gives float64, and a tensor at least float32. One that needs a gradient takes the device's path."""
    logits = as_logits(logits, "logits")
    if is_tensor(logits):
        torch = sys.modules["torch"]
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or not logits.numel()
        if logits.device.type != "cpu" or (logits.requires_grad and torch.is_grad_enabled()) or traced:
            from calibrant._logits.device import operations

            return operations.mapped(logits, shape)
    from calibrant._logits.cpu import host

    found = host.mapped(logits, shape, np.float32 if is_tensor(logits) and logits.element_size() < 8 else np.float64)
    result: Logits = torch.from_numpy(found) if is_tensor(logits) else found
    return result
