"""Values exchanged between the processes of one `jax.distributed` job. Each must make the same calls in turn."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import jax
import numpy as np
lazy from jax.experimental.multihost_utils import live_devices, process_allgather

_FIRST_ROUND = 4096  # bytes; most messages fit, and so take one round of one compiled program
_KNOWN = "_known_to_all_processes"


def from_each_process[Result](compute: Callable[[], Result], several: bool = True) -> list[Result]:
    """Every process's result, in the order of their numbers; or just this one's unless there are `several`.

    An error in one is raised in all, so that none is left waiting.
    """
    if not several:
        return [compute()]
    with _announcing_errors():
        message = pickle.dumps((None, compute()))
    answers = [pickle.loads(answer) for answer in _exchange(message)]
    for number, (failure, text) in enumerate(answers):
        if failure is not None:
            raise _known_to_all(failure(f"In process {number}: {text}"))
    return [result for _, result in answers]


@contextmanager
def failing_together(several: bool) -> Iterator[None]:
    """An error in one process, between the exchanges of this block, reaches the others at their next one."""
    with _announcing_errors() if several else nullcontext():
        yield
    from_each_process(lambda: None, several)


@contextmanager
def _announcing_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if not hasattr(error, _KNOWN):
            kind = next((k for k in (KeyboardInterrupt, TypeError, ValueError) if isinstance(error, k)), RuntimeError)
            _exchange(pickle.dumps((kind, str(error) or repr(error))))
            _known_to_all(error)
        raise


def _known_to_all(error: BaseException) -> BaseException:
    """Announcing it again would wait for processes that have left."""
    vars(error)[_KNOWN] = True
    return error


def _exchange(message: bytes) -> list[bytes]:
    heads = _gather(len(message).to_bytes(8) + message[: _FIRST_ROUND - 8], _FIRST_ROUND)
    lengths = [int.from_bytes(head[:8]) for head in heads]
    if max(lengths) <= _FIRST_ROUND - 8:
        return [head[8 : 8 + length] for head, length in zip(heads, lengths, strict=True)]
    return [x[:length] for x, length in zip(_gather(message, 1 << max(lengths).bit_length()), lengths, strict=True)]


def _gather(message: bytes, size: int) -> list[bytes]:
    try:
        _wait_for_all()
        gathered: Any = process_allgather(np.frombuffer(message.ljust(size), np.uint8))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise _known_to_all(RuntimeError(f"Lost contact with another process of this job: {error}")) from None
    return [row.tobytes() for row in gathered]


@cache
def _wait_for_all() -> None:
    """CPUs connect at their first exchange and allow 30 s for it, but one process may take longer to load its data."""
    with live_devices(jax.devices()):
        pass
