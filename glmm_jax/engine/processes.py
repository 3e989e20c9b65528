"""Values exchanged between the processes of one `jax.distributed` job. Each must make the same calls in turn."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

Result = TypeVar("Result")
_FIRST_ROUND = 4096  # bytes; most messages fit, and so take one round of one compiled program


def from_each_process(compute: Callable[[], Result], several: bool = True) -> list[Result]:
    """Every process's result, in the order of their numbers; or just this one's unless there are `several`.

    An error in one is raised in all, so that none is left waiting.
    """
    if not several:
        return [compute()]
    try:
        message = pickle.dumps((None, compute()))
    except (Exception, KeyboardInterrupt) as error:
        kind = next(k for k in (KeyboardInterrupt, TypeError, ValueError, BaseException) if isinstance(error, k))
        _exchange(pickle.dumps((RuntimeError if kind is BaseException else kind, str(error) or repr(error))))
        raise
    answers = [pickle.loads(answer) for answer in _exchange(message)]
    for number, (failure, text) in enumerate(answers):
        if failure is not None:
            raise failure(f"In process {number}: {text}")
    return [result for _, result in answers]


def _exchange(message: bytes) -> list[bytes]:
    heads = _gather(len(message).to_bytes(8) + message[: _FIRST_ROUND - 8], _FIRST_ROUND)
    lengths = [int.from_bytes(head[:8]) for head in heads]
    if max(lengths) <= _FIRST_ROUND - 8:
        return [head[8 : 8 + length] for head, length in zip(heads, lengths, strict=True)]
    return [x[:length] for x, length in zip(_gather(message, 1 << max(lengths).bit_length()), lengths, strict=True)]


def _gather(message: bytes, size: int) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    try:
        gathered: Any = process_allgather(np.frombuffer(message.ljust(size), np.uint8))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise RuntimeError(f"Lost contact with another process of this job: {error}") from None
    return [row.tobytes() for row in gathered]
