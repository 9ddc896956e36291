"""Numba's decorators, with the options that Calibrant uses and with types that mypy can follow."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def compiled(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk for later processes."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:  # no folder for the cache can be written, so each process compiles it again
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def compiled_helper(function: F) -> F:
    """Compile a function that only compiled code calls. It has no wrappers or reference counts, and so is faster."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, numba.njit(error_model="numpy", **options)(function))


def intrinsic(function: Callable[..., object]) -> Any:
    """Register a function that emits LLVM instructions."""
    return numba.extending.intrinsic(function)


def overload(stand_in: Callable[..., object], **options: object) -> Callable[[F], F]:
    """Return a decorator for the function that picks a compiled form of `stand_in` by the types of its arguments."""
    return cast(Callable[[F], F], numba.extending.overload(stand_in, jit_options=options))
