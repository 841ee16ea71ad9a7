"""What numba compiles for, and how every kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

Function = TypeVar("Function", bound=Callable[..., Any])

# Asked of numba rather than of the CPU, so that NUMBA_CPU_FEATURES selects another code path.
_, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))


def kernel(function: Function) -> Function:
    """Compiles on first use, caches on disk and releases the GIL."""
    return cast(Function, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


def inner(function: Function) -> Function:
    """Part of a kernel. It cannot allocate, and in return its arrays are not reference counted."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, error_model="numpy", forceinline=True, **options))


def sum_kernel(function: Function) -> Function:
    """A kernel whose float sums may be reordered, which lets LLVM vectorise them."""
    options = {"cache": True, "nogil": True, "error_model": "numpy"}
    return cast(Function, numba.njit(function, fastmath={"reassoc", "nsz"}, **options))
