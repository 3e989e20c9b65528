"""The built-in families by name."""

from collections.abc import Callable
from functools import cache

from ._continuous import gamma, gaussian, inverse_gaussian, lognormal, student_t
from ._counts import negative_binomial, negative_binomial1, poisson
from ._links import Link, get_link
from ._names import look_up
from ._ordinal import ordinal
from ._proportions import beta, beta_binomial, binomial
from ._records import Family
from ._tweedie import tweedie
from ._wrappers import truncated

_REAL = ("identity", "log", "inverse")
_POSITIVE = ("log", "identity", "sqrt", "inverse")
_PROBABILITY = ("logit", "probit", "cloglog", "cauchit")

# Each family's constructor and links, the default first.
_FAMILIES: dict[str, tuple[Callable[[Link], Family], tuple[str, ...]]] = {
    "gaussian": (gaussian, _REAL),
    "student_t": (student_t, _REAL),
    "lognormal": (lognormal, ("log",)),
    "binomial": (binomial, (*_PROBABILITY, "log", "identity")),
    "beta_binomial": (beta_binomial, _PROBABILITY),
    "poisson": (poisson, _POSITIVE),
    "negative_binomial": (negative_binomial, _POSITIVE),
    "negative_binomial1": (negative_binomial1, _POSITIVE),
    "truncated_poisson": (lambda link: truncated(get_family("poisson", link)), _POSITIVE),
    "truncated_negative_binomial": (lambda link: truncated(get_family("negative_binomial", link)), _POSITIVE),
    "truncated_negative_binomial1": (lambda link: truncated(get_family("negative_binomial1", link)), _POSITIVE),
    "gamma": (gamma, _POSITIVE),
    "inverse_gaussian": (inverse_gaussian, (*_POSITIVE, "inverse_squared")),
    "beta": (beta, _PROBABILITY),
    "tweedie": (tweedie, _POSITIVE),
    "ordinal": (ordinal, _PROBABILITY),
}
_ALIASES = {
    "normal": "gaussian",
    "bernoulli": "binomial",
    "t_family": "student_t",
    "beta_family": "beta",
    "betabinomial": "beta_binomial",
    "zigamma": "gamma",
    "nbinom2": "negative_binomial",
    "nbinom1": "negative_binomial1",
    "truncated_nbinom2": "truncated_negative_binomial",
    "truncated_nbinom1": "truncated_negative_binomial1",
}
FAMILY_LINKS = {name: links for name, (_, links) in _FAMILIES.items()}


@cache
def _build(constructor: Callable[[Link], Family], link: Link) -> Family:
    return constructor(link)


def get_family(family: str | Family, link: str | Link | None = None) -> Family:
    """The family with this name, in any letter case, under `link` or its default one. A `Family` passes through."""
    if isinstance(family, Family):
        if link is not None and get_link(link) != family.link:
            raise ValueError(f"This {family.name} family has the {family.link.name} link built in; leave link out.")
        return family
    constructor, links = look_up("family", family, _FAMILIES, _ALIASES)
    chosen = get_link(links[0] if link is None else link)
    if isinstance(link, str) and chosen.name not in links:
        raise ValueError(f"The {family} family has no {chosen.name} link. Its links are {', '.join(links)}.")
    return _build(constructor, chosen)
