"""The cores that a fit may use, and a limit that keeps NumPy's linear algebra off them.

Its products here are tall and thin, and gain nothing from more than one thread. But once woken, OpenBLAS's threads
spin for a tenth of a second, on the cores that the tiles need.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock, _limit, _users = threading.Lock(), ExitStack(), 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _controller(with_scipy: bool) -> ThreadpoolController:
    """It knows the libraries that were loaded when it was made, and SciPy brings its own."""
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it is set by the first of several callers and lifted by the last."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_controller("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
