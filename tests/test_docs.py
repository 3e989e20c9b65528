"""The manual's code runs, its links lead somewhere, and it covers every public name."""

import inspect
import re

import pytest

import glmm_jax as gj
from tests.test_examples import ROOT, as_a_new_user

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
ANY_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text()


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run(page):
    """Run a page's blocks in one namespace. Tracebacks give the page's own line numbers."""
    text, namespace = read(page), {"__name__": "__main__"}
    with as_a_new_user():
        for block in PYTHON_BLOCK.finditer(text):
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), namespace)
    return namespace


def test_readme_quotes_what_its_example_gives():
    fit = run(PAGES[0])["fit"]
    assert f"{fit.log_likelihood:.2f} and an SD of {fit.params['sd']:.2f}" in read(PAGES[0])


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if PYTHON_BLOCK.search(read(page))], ids=name_of)
@pytest.mark.slow
def test_code_runs_without_errors_or_warnings(page):
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", ANY_BLOCK.sub("", read(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    assert [name for name in map(name_of, ROOT.glob("docs/*.md")) if f"({name})" not in read(PAGES[0])] == []


def test_reference_has_every_public_name_and_no_other():
    assert set(re.findall(r"`gj\.(\w+)", read(ROOT / "docs/reference.md"))) == set(gj.__all__)


def test_reference_lists_real_arguments_in_their_order():
    calls = re.findall(r"`(gj|fit)\.(\w+)\(([^`]*)\)`", read(ROOT / "docs/reference.md"))
    assert len(calls) > 20
    for owner, name, arguments in calls:
        real = inspect.signature(getattr(gj if owner == "gj" else gj.FormulaFit, name)).parameters
        listed = re.findall(r"(?:^|, )(\w+)", arguments)
        assert listed == [argument for argument in real if argument in listed], name


def test_every_status_code_is_explained():
    rows = re.findall(r"^\| (\d+) \| `(\w+)`", read(ROOT / "docs/status.md"), re.MULTILINE)
    assert rows == [(str(code.value), code.name) for code in gj.Status]
