"""Runs test functions in one other process, where Triton interprets its kernels.

Triton reads TRITON_INTERPRET when it is imported, so this process never sets it.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, wraps
from importlib import import_module
from multiprocessing import get_context

import pytest


def interpreted(test):
    """Its arguments must pickle. Plain asserts are not rewritten there, so prefer np.testing."""

    @wraps(test)
    def send(**arguments):
        _process().submit(_call, test.__module__, test.__name__, arguments).result()

    return pytest.mark.triton(send)


@cache
def _process():
    return ProcessPoolExecutor(1, get_context("spawn"), _start)


def _start():
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # Half of the interpreter's time goes into overflow checks that it then ignores, and into
    # patching Triton's language again for each call within a kernel.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    InterpretedFunction.__call__ = lambda self, *values, **named: self.rewrite()(*values, **named)


def _call(module, name, arguments):
    getattr(import_module(module), name).__wrapped__(**arguments)
