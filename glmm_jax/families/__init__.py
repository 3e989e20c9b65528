"""Response distributions on the linear-predictor scale, and covariance structures for random effects."""

from ._catalogue import FAMILY_LINKS, get_family
from ._covariances import Autoregressive, CompoundSymmetry, Covariance, Diagonal, Unstructured, get_covariance
from ._define import define_family
from ._links import Link, get_link
from ._records import COUNTS, NON_NEGATIVE, POSITIVE, REAL, SUCCESSES, UNIT_INTERVAL, Family, Inputs, Limit, Support
from ._wrappers import censored, hurdle, truncated, zero_inflated

__all__ = [
    "COUNTS",
    "FAMILY_LINKS",
    "NON_NEGATIVE",
    "POSITIVE",
    "REAL",
    "SUCCESSES",
    "UNIT_INTERVAL",
    "Autoregressive",
    "CompoundSymmetry",
    "Covariance",
    "Diagonal",
    "Family",
    "Inputs",
    "Limit",
    "Link",
    "Support",
    "Unstructured",
    "censored",
    "define_family",
    "get_covariance",
    "get_family",
    "get_link",
    "hurdle",
    "truncated",
    "zero_inflated",
]
