"""Numba's decorators, with the options that Calibrant uses and with types that mypy can follow."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

from calibrant._base.errors import CalibrantError

F = TypeVar("F", bound=Callable[..., object])


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk, which a run does without if it cannot be written, as on a full disk."""

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def compiled(function: F, *, allocates: bool = True) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk for later processes.

    One that allocates no arrays needs no reference counts, which are slow where a loop passes many arrays around.
    """
    if numba.config.DISABLE_JIT:
        raise CalibrantError(
            "the kernels are written for Numba's compiler, which is turned off; unset NUMBA_DISABLE_JIT"
        )
    kernel = numba.njit(nogil=True, error_model="numpy", _nrt=allocates)(function)
    with suppress(RuntimeError):  # If no folder for the cache can be written, each process compiles it again.
        kernel._cache = _OptionalCache(function)  # noqa: SLF001 (Numba has no public way to give a cache)
    return cast(F, kernel)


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
