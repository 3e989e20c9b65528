"""Single precision that is really single."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np


def full_products(dtype: np.dtype) -> AbstractContextManager[Any]:
    """For tracing. By default a GPU rounds the factors of a float32 matrix product to 11 bits."""
    return jax.default_matmul_precision("highest") if dtype == np.float32 else nullcontext()
