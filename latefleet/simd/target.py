"""The CPU features that numba compiles for, and the decorators that compile every kernel."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

Function = TypeVar("Function", bound=Callable[..., Any])

# Asked of numba rather than of the CPU, so that NUMBA_CPU_FEATURES selects another code path.
_, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))


def kernel(function: Function) -> Function:
    """Compiles on first use, caches on disk and releases the GIL."""
    return _cached(function)


def sum_kernel(function: Function) -> Function:
    """A kernel whose float sums may be reordered, which lets LLVM vectorise them."""
    return _cached(function, fastmath={"reassoc", "nsz"})


def brief_kernel(function: Function) -> Function:
    """A sum kernel that keeps the GIL. Handing it over would cost more than the work."""
    return _cached(function, fastmath={"reassoc", "nsz"}, nogil=False)


def inner(function: Function) -> Function:
    """Inlined into kernels. It cannot allocate, and so its arrays need no reference counting."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, error_model="numpy", forceinline=True, **options))


def with_fixed_types(compiled: Function) -> Function:
    """For a kernel whose arguments always have the same types, and are many.

    numba would work those types out at each call, which takes longer than passing them.
    """
    entry_point = None

    def call(*arguments: Any) -> Any:
        nonlocal entry_point
        entry_point = entry_point or cast(Any, compiled).compile(
            tuple(map(numba.typeof, arguments))
        )
        return entry_point(*arguments)

    return cast(Function, call)


def _cached(function: Function, nogil: bool = True, **options: Any) -> Function:
    # numba notices a change to a kernel's own file, but not to the files of what it calls. It names
    # its cache files after the function, so the name carries a digest of those.
    folders = {Path(__file__).parent, Path(function.__code__.co_filename).parent}
    # Nor does it notice that a named tuple's fields have moved.
    fields = [getattr(kind, "_fields", ()) for kind in function.__annotations__.values()]
    state = repr([*map(_digest, sorted(folders)), fields]).encode()
    function.__qualname__ += "_" + sha256(state).hexdigest()[:16]
    compiled = numba.njit(function, cache=True, nogil=nogil, error_model="numpy", **options)
    return cast(Function, compiled)


@cache
def _digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))
    return sha256(sources).hexdigest()
