"""The derivative of the mode, by the implicit function theorem. Knows nothing of how the mode was found."""

from functools import partial
from typing import Any

import jax

from glmm_jax.engine.curvature import Vector
from glmm_jax.engine.derivatives import perturbed
from glmm_jax.engine.integrand import Integrand, Parts
from glmm_jax.engine.tiling import Tile


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def moving_mode(integrand: Integrand, tile: Tile, values: Parts, mode: Vector) -> Vector:
    """`mode`, as a function of `values`: ∇h(m) = 0 gives dm = H⁻¹ d(∇h)."""
    return mode


def _rule(integrand: Integrand, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Vector, Vector]:
    tile, values, _ = primals
    mode = moving_mode(integrand, *primals)  # through the rule again, which makes higher derivatives right
    moving, dots, rebuild = perturbed(values, tangents[1])

    def gradient(moving: list[jax.Array]) -> tuple[Vector, Any]:
        return integrand.expand(tile, rebuild(moving), mode)[1:]

    _, change, curvature = jax.jvp(gradient, (moving,), (dots,), has_aux=True)
    return mode, integrand.algebra_on(tile).solve(curvature, change)


moving_mode.defjvp(_rule, symbolic_zeros=True)
