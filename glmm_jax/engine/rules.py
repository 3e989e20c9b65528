"""The three integration rules. Each is a small immutable value that supplies points and log weights."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np

from glmm_jax.engine import sobol
from glmm_jax.engine.arguments import check_choice, check_count
from glmm_jax.engine.factors import Order
from glmm_jax.engine.points import MAX_NODES, REPLICATES, Draws, Grid, Points, gauss_hermite, sinh_trapezoid
from glmm_jax.engine.proposals import Mixture, Proposal, StudentT

MAX_GRID = 2**20
INNER_DRAWS = 16  # for each nested level, under each draw of its parent
MAX_DRAWS = REPLICATES * 2**sobol.INDEX_BITS


@jax.tree_util.register_static
@dataclass(frozen=True)
class Laplace:
    """Laplace's approximation, log L = h(m) + (q/2) log 2π - ½ log|H|, with the observed curvature H."""

    def prepare(self, size: int, dtype: np.dtype) -> None:
        """No points to visit: the only one is the mode, where h is already known."""

    def __str__(self) -> str:
        return "Laplace approximation"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Quadrature:
    """Adaptive quadrature on a product grid that follows each subject's mode and curvature.

    Args:
        nodes: points in each dimension. One Gauss-Hermite node is Laplace's approximation.
        grid: "hermite" for Gauss-Hermite, or "sinh" for a trapezoid rule that converges faster on heavy tails.
    """

    nodes: int = 15
    grid: Literal["hermite", "sinh"] = "hermite"

    def __post_init__(self) -> None:
        check_choice("grid", self.grid, ("hermite", "sinh"))
        check_count("nodes", self.nodes, 1 if self.grid == "hermite" else 3, MAX_NODES)

    def prepare(self, size: int, dtype: np.dtype) -> Grid:
        count = int(self.nodes) ** size
        if count > MAX_GRID:
            raise ValueError(
                f"Quadrature with {self.nodes} nodes in {size} dimensions needs a grid of about "
                f"1e{math.log10(count):.0f} points for each subject; the limit is {MAX_GRID:,}. "
                "Use fewer nodes, or gj.Importance."
            )
        tables = (gauss_hermite if self.grid == "hermite" else sinh_trapezoid)(self.nodes)
        locations, log_weights = (np.pad(table, (0, MAX_NODES - self.nodes)).astype(dtype) for table in tables)
        return Grid(np.int32(self.nodes), np.int32(count), locations, log_weights, size, count)

    def __str__(self) -> str:
        return f"adaptive {'Gauss-Hermite' if self.grid == 'hermite' else 'sinh'} quadrature, {self.nodes} nodes"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Importance:
    """Importance sampling around each subject's mode.

    A subject's draws depend only on the key and its label, so the estimate is a smooth function of the parameters.

    Args:
        draws: points for each subject. Sobol points do best with a power of two.
        key: a JAX random key; that of seed 0 if not given.
        proposal: `StudentT()`, `Gaussian()`, a `Mixture` or your own `Proposal`.
        points: "sobol" for eight independent scrambles of Sobol's sequence, or "independent".
    """

    draws: int = field(default=1024, metadata={"static": True})
    key: jax.Array | None = None
    _: KW_ONLY
    proposal: StudentT | Mixture | Proposal = field(default=StudentT(), metadata={"static": True})
    points: Literal["sobol", "independent"] = field(default="sobol", metadata={"static": True})

    def __post_init__(self) -> None:
        check_count("draws", self.draws, REPLICATES, MAX_DRAWS)
        check_choice("points", self.points, ("sobol", "independent"))
        if not isinstance(self.proposal, StudentT | Mixture | Proposal):
            raise TypeError(
                f"proposal must be gj.StudentT(), gj.Gaussian(), gj.Mixture(...) or gj.Proposal(...), "
                f"not {self.proposal!r}."
            )

    def prepare(self, size: int, dtype: np.dtype) -> Draws:
        uniforms, bits = self.proposal.uniforms(size), ((int(self.draws) - 1) // REPLICATES).bit_length()
        return Draws(
            count=dtype.type(self.draws),
            key=key_words(self.key),
            directions=sobol.directions(uniforms, bits) if self.points == "sobol" else None,
            sampler=self.proposal.sampler(size, dtype),
            uniforms=uniforms,
            absolute=self.proposal.absolute,
            static_count=int(self.draws),
        )

    def __str__(self) -> str:
        return f"importance sampling, {self.draws} {'Sobol' if self.points == 'sobol' else 'independent'} draws"


Rule = Laplace | Quadrature | Importance


def points_for(rule: Rule, order: Order | None, size: int, dtype: np.dtype) -> Points | None:
    """The points for `size` effects in all: of one factor, or level by level for nested factors in this `order`."""
    points = rule.prepare(size, dtype) if order is None or isinstance(rule, Quadrature) else None
    if order is None or isinstance(rule, Laplace):
        return points
    if order.crossed:
        raise ValueError(
            f"The factors {', '.join(map(repr, sorted(order.names)))} are not all nested in one another, so their "
            "integral does not split into small ones. Use gj.Laplace(), or gj.Auto() in a fit."
        )
    if isinstance(rule, Importance) and rule.proposal.absolute:
        raise ValueError("With nested factors the proposal must follow the modes: use gj.StudentT() or gj.Gaussian().")
    points, inner = None, replace(rule, draws=INNER_DRAWS) if isinstance(rule, Importance) else rule
    for k, q in enumerate(order.sizes, 1):
        points = replace((rule if k == order.depth else inner).prepare(q, dtype), inner=points)
    return points


def count_points(rule: Rule, size: int, depth: int = 1) -> int:
    """At how many points each row is evaluated."""
    return (
        rule.draws * INNER_DRAWS ** (depth - 1) if isinstance(rule, Importance) else getattr(rule, "nodes", 1) ** size
    )


def key_words(key: Any) -> Any:
    if key is None:
        return np.zeros(2, np.uint32)
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key such as jax.random.key(0), not {key!r}.")
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"key must be a single random key, but has shape {key.shape}. Use jax.vmap for several.")
    return words


def check_rule(method: Any) -> None:
    if not isinstance(method, Rule):
        hint = " gj.Auto() is for gj.fit; the rule it chose is fit.method." if type(method).__name__ == "Auto" else ""
        raise TypeError(
            f"method must be gj.Laplace(), gj.Quadrature(nodes) or gj.Importance(draws, key), not {method!r}.{hint}"
        )
