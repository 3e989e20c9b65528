"""The kind of processor that code is traced for."""

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
