"""Applying a map of surprisal to logits, on whichever device they lie."""

import sys
from typing import Any

import numpy as np

from calibrant._base.arrays import Logits, is_tensor
from calibrant._logits.records import MapParameters
from calibrant._logits.rows import as_logits


def apply_map(logits: Logits, parameters: MapParameters) -> Logits:
    """Return the log-probabilities under a map: in float64 for an array, and in at least float32 for a tensor."""
    logits = as_logits(logits, "logits")
    if is_tensor(logits) and _needs_torch_operations(logits):
        from calibrant._logits.device import operations

        return operations.apply_map(logits, parameters)
    from calibrant._logits.cpu import host

    if not is_tensor(logits):
        return host.apply_map(logits, parameters, np.float64)
    dtype = np.float32 if logits.element_size() < 8 else np.float64
    tensor: Logits = sys.modules["torch"].from_numpy(host.apply_map(logits, parameters, dtype))
    return tensor


def _needs_torch_operations(tensor: Any) -> bool:
    """Return whether the compiled kernel cannot take a tensor: it is on a device, traced, empty or needs a gradient."""
    torch = sys.modules["torch"]
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return bool(is_traced or not tensor.numel() or tensor.device.type != "cpu" or needs_gradient)
