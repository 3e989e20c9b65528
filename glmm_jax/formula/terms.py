"""Expands a formula's tree into its response, fixed terms, offsets and random terms. Needs no data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from glmm_jax.formula.errors import FormulaError
from glmm_jax.formula.syntax import Node, parse

COVARIANCES = ("us", "diag", "cs", "ar1")
MAX_TERMS = 2_000
MAX_ORDER = 8

type Term = tuple[Node, ...]  # a product of variables; the empty product is the intercept


@dataclass(frozen=True)
class Bar:
    """One random term on one grouping factor, which is the interaction of the variables in `group`."""

    text: str
    terms: tuple[Term, ...]
    group: Term
    covariance: str


@dataclass(frozen=True)
class Formula:
    response: Node | None
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...]
    bars: tuple[Bar, ...]

    def variables(self) -> list[Node]:
        """Every expression on the right of the tilde."""
        products = [*self.terms, self.offsets, *(term for bar in self.bars for term in (*bar.terms, bar.group))]
        return list(dict.fromkeys([*product for product in products]))


def term_name(term: Term) -> str:
    return ":".join(variable.label for variable in term) or "Intercept"


def parse_formula(text: str, argument: str = "formula") -> Formula:
    """Reads `response ~ terms` or `~ terms`. Errors call the text by the name `argument`."""
    if not isinstance(text, str):
        raise FormulaError(f"{argument} must be text with a '~' in it, not {type(text).__name__}.")
    tree = parse(text)
    if tree.value != "~" or tree.kind not in ("prefix", "infix") or sum(map(_is_tilde, tree.walk())) != 1:
        raise FormulaError(f"{argument}={text!r} needs exactly one '~', before the predictors.")
    fixed: list[tuple[bool, Node]] = [(True, parse("1"))]
    offsets: list[Node] = []
    bars: list[Bar] = []
    if _is_bar(tree.args[-1]):
        raise FormulaError(f"In {text!r}, a random term needs brackets of its own, as in y ~ x + (1 | g).")
    for added, node in _summands(tree.args[-1]):
        if not _is_special(node):
            fixed.append((added, node))
        elif not added:
            raise FormulaError(f"{node.text!r} cannot be subtracted from a formula.")
        elif node.is_call("offset"):
            offsets.append(_only_argument(node))
        else:
            bars.extend(_bars(node))
    response = _unbracketed(tree.args[0]) if tree.kind == "infix" else None
    return Formula(response, _by_order(_combine(fixed)), tuple(dict.fromkeys(offsets)), tuple(bars))


def _is_tilde(node: Node) -> bool:
    return node.kind in ("prefix", "infix") and node.value == "~"


def _is_bar(node: Node) -> bool:
    return node.is_infix("|", "||")


def _is_special(node: Node) -> bool:
    return _is_bar(node) or node.is_call("offset", *COVARIANCES)


def _is_number(node: Node, *numbers: int) -> bool:
    return node.kind == "constant" and type(node.value) is int and node.value in numbers


def _unbracketed(node: Node) -> Node:
    return _unbracketed(node.args[0]) if node.kind == "brackets" else node


def _only_argument(call: Node) -> Node:
    if len(call.args) != 1 or call.args[0].kind == "keyword":
        raise FormulaError(f"In {call.text!r}, {call.value}() takes exactly one argument, without a name.")
    return _unbracketed(call.args[0])


def _summands(node: Node) -> Iterator[tuple[bool, Node]]:
    """The parts of a sum, each with whether it is added or taken away."""
    node = _unbracketed(node)
    if node.kind == "sum" or (node.kind == "prefix" and node.value in ("+", "-")):
        for sign, part in zip(node.value, node.args, strict=True):
            part = _unbracketed(part)
            # A bracketed difference stays whole: a + (b - a) keeps a.
            whole = part.kind == "sum" and "-" in part.value and not any(map(_is_special, part.args))
            if sign == "-" or (whole and not any(_is_number(arg, 0, 1) for arg in part.args)):
                yield sign == "+", part
            else:
                yield from _summands(part)
    else:
        yield True, node


def _combine(summands: Iterable[tuple[bool, Node]]) -> list[Term]:
    terms: dict[frozenset[Node], Term] = {}
    for added, node in summands:
        zero = _is_number(node, 0)  # + 0 is - 1
        for term in [()] if zero else _expand(node):
            if added != zero:
                terms.setdefault(frozenset(term), term)
            else:
                terms.pop(frozenset(term), None)
        _check_count(len(terms), MAX_TERMS)
    return list(terms.values())


def _by_order(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(sorted(terms, key=len))


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise FormulaError(f"The formula expands to more than {MAX_TERMS:,} terms, which is the limit.")


def _distinct(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[Node], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
        _check_count(len(found), MAX_TERMS)
        if len(term) > MAX_ORDER:
            raise FormulaError(f"{term_name(term)!r} joins more than {MAX_ORDER} variables, which is the limit.")
    return list(found.values())


def _cross(left: list[Term], right: list[Term]) -> list[Term]:
    _check_count(len(left) * len(right), 50 * MAX_TERMS)
    return _distinct(tuple(dict.fromkeys(first + second)) for first in left for second in right)


def _joined(terms: list[Term]) -> Term:
    return tuple(dict.fromkeys([*term for term in terms]))


def _expand(node: Node) -> list[Term]:
    """Wilkinson and Rogers' algebra of terms."""
    node = _unbracketed(node)
    if _is_special(node):
        raise FormulaError(f"{node.text!r} must be added to the formula on its own, not inside another term.")
    if node.text == ".":
        raise FormulaError("'.' does not stand for the other columns here: name each predictor.")
    if node.kind in ("name", "call"):
        return [(node,)]
    if _is_number(node, 1):
        return [()]
    if node.kind == "sum":
        return _combine(_summands(node))
    if node.is_infix("^", "**"):
        base, power = _expand(node.args[0]), node.args[1]
        if len(base) > 1 and _is_number(power, *range(1, MAX_ORDER + 1)):
            terms = base
            for _ in range(power.value - 1):
                terms = _cross(terms, base)
            return terms
    elif node.is_infix(":", "*", "/", "%in%"):
        left, right = map(_expand, node.args)
        if node.value == ":":
            return _cross(left, right)
        if node.value == "*":
            return _distinct(left + right + _cross(left, right))
        if node.value == "/":
            return _distinct(left + _cross([_joined(left)], right))
        return _cross(left, [_joined(right)])
    raise FormulaError(f"{node.text!r} is not a model term. Arithmetic goes inside I(), as in I(x^2) or I(2 * x).")


def _bars(node: Node) -> list[Bar]:
    bar = node if _is_bar(node) else _only_argument(node)
    text = f"({node.text})" if bar is node else node.text
    if not _is_bar(bar) or (bar is not node and bar.value == "||"):
        raise FormulaError(f"{text!r} needs a single bar, as in {node.value}(0 + f | g).")
    covariance = {"|": "us", "||": "diag"}.get(node.value, node.value)
    terms = _by_order(_combine([(True, parse("1")), *_summands(bar.args[0])]))
    if not terms:
        raise FormulaError(f"The random term {text!r} has no effects before its bar.")
    if covariance == "ar1" and [len(term) for term in terms] != [1]:
        raise FormulaError(f"{text!r} needs one factor and no intercept, as in ar1(0 + factor(time) | g).")
    return [Bar(text, terms, group, covariance) for group in _groups(bar.args[1])]


def _groups(node: Node) -> list[Term]:
    """The grouping factors, outermost first: a/b/c gives a, b:a and c:b:a."""
    node = _unbracketed(node)
    if node.kind in ("name", "call"):
        return _expand(node)
    if not node.is_infix(":", "/"):
        raise FormulaError(
            f"{node.text!r} is not a grouping factor. After the bar, write a column, a:b or a/b; "
            "crossed factors take a term each, as in (1 | a) + (1 | b)."
        )
    left, right = map(_groups, node.args)
    return _cross(left, right) if node.value == ":" else _distinct(left + _cross(right, left[-1:]))
