"""Reads the text of a formula into a tree, with R's operator precedence.

The grammar has names, numbers, quoted text, operators and calls of a plain name, and nothing else. The text never
reaches Python's compiler, so a formula cannot run code.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from glmm_jax.formula.errors import FormulaError

MAX_DEPTH = 50
MAX_CHARACTERS = 100_000

_NAME = r"(?:[^\W\d]|\.)[\w.]*"
_TOKEN = re.compile(
    r"(?P<space>\s+)"
    r"|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    rf"|(?P<name>{_NAME})|(?P<backticked>`[^`]+`)"
    r"""|(?P<string>'[^']*'|"[^"]*")"""
    r"|(?P<symbol>\*\*|\|\||[<>=!]=|%in%|%/%|%%|[-+*/^:~|&!<>=(),])"
    r"|(?P<other>.)"
)
_CONSTANTS = {"TRUE": True, "True": True, "FALSE": False, "False": False, "Inf": float("inf")}
_SUM, _POWER = 6, 11
_PREFIX = {"~": 1, "!": 4, "-": 10, "+": 10}
_INFIX = {
    "~": 1,
    **dict.fromkeys(["|", "||"], 2),
    "&": 3,
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], 5),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/"], 7),
    **dict.fromkeys(["%in%", "%%", "%/%"], 8),
    ":": 9,
    **dict.fromkeys(["^", "**"], _POWER),
}


@dataclass(frozen=True)
class Node:
    """A piece of a formula. Two pieces are equal when they read the same.

    `value` depends on `kind`: the column ("name"), the Python value ("constant"), the function ("call"), the
    argument's name ("keyword"), the operator ("prefix", "infix"), one sign per argument ("sum") or None ("brackets").
    """

    kind: str
    text: str
    value: Any = field(compare=False)
    args: tuple[Node, ...] = field(default=(), compare=False, repr=False)
    depth: int = field(default=0, compare=False, repr=False)

    @property
    def label(self) -> str:
        """The name that results carry: the text, less the backticks of a bare column."""
        return str(self.value) if self.kind == "name" else self.text

    def is_call(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def is_infix(self, *operators: str) -> bool:
        return self.kind == "infix" and self.value in operators

    def walk(self) -> Iterator[Node]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def names(self) -> list[str]:
        """The columns that this piece mentions."""
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "name"))


def parse(text: str) -> Node:
    """The tree of a formula or of one expression in it."""
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(f"The formula has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    parser = _Parser(text)
    tree = parser.expression(0, 0)
    if parser.peek().kind != "end":
        parser.fail("this ')' closes nothing" if parser.peek().text == ")" else "expected an operator such as '+'")
    return tree


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


class _Parser:
    """Precedence climbing. A whole sum is one node, so a thousand terms make a shallow tree."""

    def __init__(self, text: str) -> None:
        self.text = text
        found = (_Token(str(match.lastgroup), match.group(), match.start()) for match in _TOKEN.finditer(text))
        self.tokens = [token for token in found if token.kind != "space"] + [_Token("end", "", len(text))]
        self.position = 0

    def peek(self) -> _Token:
        return self.tokens[self.position]

    def take(self) -> _Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def fail(self, cause: str) -> NoReturn:
        token = self.peek()
        if token.kind == "other":
            quote = token.text in "`'\""
            cause = "this quote is empty or never closed" if quote else "formulas do not use this character"
            cause += "" if quote else " (put a column name that holds it in `backticks`)"
        place = "at its end" if token.kind == "end" else f"at {token.text!r} (character {token.start + 1})"
        raise FormulaError(f"The formula {self.text!r} is malformed {place}: {cause}.")

    def limit(self, depth: int) -> int:
        if depth > MAX_DEPTH:
            self.fail(f"it is nested more than {MAX_DEPTH} deep")
        return depth

    def node(self, kind: str, text: str, value: Any, *args: Node) -> Node:
        return Node(kind, text, value, args, self.limit(1 + max((arg.depth for arg in args), default=0)))

    def close(self) -> None:
        if self.peek().text != ")":
            self.fail("a '(' is never closed" if self.peek().kind == "end" else "expected an operator or ')'")
        self.take()

    def expression(self, floor: int, depth: int) -> Node:
        """The longest expression whose operators all bind tighter than `floor`."""
        left = self.operand(self.limit(depth + 1))
        while (strength := _INFIX.get(self.peek().text, 0)) > floor:
            if strength == _SUM:
                signs, parts = ["+"], [left]
                while self.peek().text in ("+", "-"):
                    signs.append(self.take().text)
                    parts.append(self.expression(_SUM, depth + 1))
                text = " ".join(f"{sign} {part.text}" for sign, part in zip(signs, parts, strict=True))
                left = self.node("sum", text.removeprefix("+ "), tuple(signs), *parts)
            else:
                operator = self.take().text
                right = self.expression(strength - (strength == _POWER), depth + 1)  # powers group from the right
                joint = operator if operator == ":" else f" {operator} "
                left = self.node("infix", left.text + joint + right.text, operator, left, right)
        return left

    def operand(self, depth: int) -> Node:
        kind, text, _ = self.peek()
        if kind in ("end", "other") or (kind == "symbol" and text != "(" and text not in _PREFIX):
            self.fail("expected a column, a number or '('")
        self.take()
        if text in _PREFIX:
            inner = self.expression(_PREFIX[text], depth)
            return self.node("prefix", text + inner.text, text, inner)
        if text == "(":
            inner = self.expression(0, depth)
            self.close()
            return self.node("brackets", f"({inner.text})", None, inner)
        if kind == "number":
            number = int(text) if text.isdigit() and len(text) < 20 else float(text)
            return Node("constant", repr(number), number)
        if kind == "string":
            return Node("constant", repr(text[1:-1]), text[1:-1])
        if text in _CONSTANTS:
            return Node("constant", text, _CONSTANTS[text])
        if kind == "name" and self.peek().text == "(":
            return self.call(text, depth)
        name = text.strip("`")
        return Node("name", name if re.fullmatch(_NAME, name) and name not in _CONSTANTS else text, name)

    def call(self, function: str, depth: int) -> Node:
        self.take()
        args = [] if self.peek().text == ")" else [self.argument(depth)]
        while self.peek().text == ",":
            self.take()
            args.append(self.argument(depth))
        self.close()
        return self.node("call", f"{function}({', '.join(arg.text for arg in args)})", function, *args)

    def argument(self, depth: int) -> Node:
        if self.peek().kind != "name" or self.tokens[self.position + 1].text != "=":
            return self.expression(0, depth)
        keyword, _ = self.take().text, self.take()
        inner = self.expression(0, depth)
        return self.node("keyword", f"{keyword}={inner.text}", keyword, inner)
