"""The package's layering, and what importing it does."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["engine", "families", "fitting", "inference", "formula"]
LAZY = ["formulaic", "matplotlib", "narwhals", "optax", "pandas", "scipy.optimize", "scipy.stats", "tqdm"]
FOLDERS = sorted(path.parent.name for path in ROOT.glob("glmm_jax/*/__init__.py"))


def imports(layer):
    """(file, dotted name) for everything that a layer imports, inside functions too."""
    for path in (ROOT / "glmm_jax" / layer).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path.name, f"{module}.{alias.name}") for alias in node.names)


def output_of(code):
    """What a new interpreter prints, word by word."""
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()


@pytest.mark.parametrize("layer", FOLDERS)
def test_layers_import_one_way(layer):
    allowed = tuple(f"glmm_jax.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    own = [(file, name) for file, name in imports(layer) if name.split(".")[0] == "glmm_jax"]
    assert [(file, name) for file, name in own if not f"{name}.".startswith(allowed)] == []


@pytest.mark.parametrize("layer", FOLDERS)
def test_no_private_name_is_imported(layer):
    own = [(file, name) for file, name in imports(layer) if name.startswith("glmm_jax.")]
    assert own
    assert [(file, name) for file, name in own if name.rpartition(".")[2].startswith("_")] == []


def test_engine_imports_no_data_frames():
    packages = {name.split(".")[0] for _, name in imports("engine")}
    assert "jax" in packages
    assert packages.isdisjoint(["formulaic", "narwhals", "pandas", "polars"])


def test_import_loads_no_lazy_dependency():
    modules = set(output_of("import sys, glmm_jax; print(*sys.modules)"))
    assert "glmm_jax.engine" in modules
    assert modules.intersection(LAZY) == set()


@pytest.mark.parametrize("layer", FOLDERS)
def test_scipy_loads_a_submodule_only_when_it_is_used(layer):
    """Each takes a tenth of a second to import. `import scipy` loads them on first use."""
    for path in (ROOT / "glmm_jax" / layer).glob("*.py"):
        assert not re.search(r"^(from scipy|import scipy\.)", path.read_text(), re.MULTILINE), path


def test_import_leaves_jax_configuration_alone():
    code = """
import jax
before = dict(jax.config.values)
import glmm_jax
print(*[name for name, value in before.items() if jax.config.values[name] != value])
"""
    assert output_of(code) == []


def test_a_plain_formula_fit_loads_neither_formulaic_nor_scipy_submodules():
    code = """
import sys, pandas, glmm_jax
frame = pandas.read_csv("examples/data/toenail.csv")
str(glmm_jax.glmm("outcome ~ treatment + (1 | patientID)", frame, "binomial", method=glmm_jax.Laplace()).summary())
print(*sys.modules)
"""
    modules = set(output_of(code))
    assert "glmm_jax.formula.report" in modules
    assert modules.isdisjoint(["formulaic", "scipy.sparse", "scipy.special", "scipy.stats"])
