"""Keep batched LAPACK calls small enough to run on the calling thread.

On a CPU, jaxlib can spread a batch of more than 200,000 operations over XLA's thread pool. That has hung processes on
two cores, and crashed them on hundreds, where OpenBLAS starts threads of its own inside each task.
"""

import sys

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.terms import Term

FACTORISATIONS = frozenset({"cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd"})
_CALLS = FACTORISATIONS | {"triangular_solve"}
_INLINE_OPERATIONS = 200_000


def max_batch(side: int, effects: int = 1) -> int:
    """How many matrices of this side one call may take, with the right-hand sides that derivatives add."""
    cost = 4 * side**2 * max(side, effects**2)
    return max(_INLINE_OPERATIONS // cost, 1) if side and on_cpu() else sys.maxsize


def largest_side(term: Term) -> int:
    """Of the matrices that the term hands to LAPACK for each subject or row; 0 if there are none."""
    steps = [*part.steps for part in (term.fixed, term.hoisted, term.inner)]
    nodes = [node for step in steps if step.operation.primitives & _CALLS for node in (*step.inputs, *step.outputs)]
    return max((max(term.inner.types[node].shape, default=1) for node in nodes), default=0)
