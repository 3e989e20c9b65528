"""Summaries that read well as text and in a notebook."""

import html
import textwrap
from dataclasses import dataclass

import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.rules import Laplace
from glmm_jax.fitting.records import Estimate

_MAX_ROWS = 200


@dataclass(frozen=True)
class Table:
    """Text cells. The first column holds names, and the first row headings."""

    rows: list[list[str]]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]).rstrip()
            for name, *cells in self.rows
        )

    def html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            name, *rest = map(html.escape, cells)
            return (
                f'<tr><th style="text-align:left">{name}</th>{"".join(f"<{tag}>{cell}</{tag}>" for cell in rest)}</tr>'
            )

        return f"<table>{row(self.rows[0], 'th')}{''.join(row(cells, 'td') for cells in self.rows[1:])}</table>"


class Summary(str):
    """The text of a summary. A prompt shows it without quotes, and a notebook as tables."""

    _parts: tuple[list[str], list[Table], list[str]]

    def __new__(cls, heading: list[str], tables: list[Table], notes: list[str]) -> Summary:
        paragraphs = ["\n".join(heading), *(table.text() for table in tables)]
        paragraphs += [textwrap.fill(f"Note: {note}", 120, break_on_hyphens=False) for note in notes]
        summary = super().__new__(cls, "\n\n".join(paragraphs))
        summary._parts = heading, tables, notes
        return summary

    def __getnewargs__(self) -> tuple[list[str], list[Table], list[str]]:  # type: ignore[override]
        return self._parts

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        heading, tables, notes = self._parts
        return "".join([
            f"<p>{'<br>'.join(map(html.escape, heading))}</p>",
            *(table.html() for table in tables),
            *(f"<p><b>Note:</b> {html.escape(note)}</p>" for note in notes),
        ])  # fmt: skip


def number(value: float) -> str:
    return "" if np.isnan(value) else f"{value:#.4g}".rstrip(".")


def describe_method(estimate: Estimate, data: GroupedData) -> str:
    error = "not measured" if np.isnan(estimate.integration_error) else f"about {estimate.integration_error:.1g}"
    if data.crossed:
        return f"{estimate.rule}, the only rule for crossed factors; integration error {error}"
    nested = len(data.level_tables) > 1 and not isinstance(estimate.rule, Laplace)
    if isinstance(estimate.settings.method, Laplace):
        error += " (gj.Auto() measures it)"
    return f"{estimate.rule}{', level by level' * nested}; integration error {error}"


def facts(estimate: Estimate, data: GroupedData) -> list[str]:
    levels = [f"{len(table.labels):,} levels of {name}" for name, table in data.level_tables]
    prior = f"; log prior {estimate.log_prior:.4f}" if estimate.log_prior else ""
    verdict = "converged" if estimate.converged else "NOT converged"
    return [
        f"Data: {data.n_rows:,} rows in {', '.join(levels) or f'{data.n_subjects:,} subjects'}",
        f"Method: {describe_method(estimate, data)}",
        f"Log likelihood: {estimate.log_likelihood:.4f}{prior} ({verdict})",
    ]


def parameter_table(
    names: list[str], values: np.ndarray, errors: np.ndarray, lower: np.ndarray, upper: np.ndarray, free: np.ndarray
) -> Table:
    rows = [["Parameter", "Estimate", "Std. error", "2.5%", "97.5%"]]
    for k, name in enumerate(names[:_MAX_ROWS]):
        spread = [number(column[k]) for column in (errors, lower, upper)] if free[k] else ["fixed", "", ""]
        rows.append([name, number(values[k]), *spread])
    if len(names) > _MAX_ROWS:
        rows.append([f"({len(names) - _MAX_ROWS:,} more)", "", "", "", ""])
    return Table(rows)
