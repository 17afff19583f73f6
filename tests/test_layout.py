"""Imports run down the layers, and never use the package's own name, which ComfyUI changes."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASE_LAYERS = {"models", "imaging"}
PIPELINE_LAYERS = {"pipelines", "samplers", "image_io", *BASE_LAYERS}
ALLOWED_IMPORTS = {
    "models": set(),
    "imaging": set(),
    "image_io": BASE_LAYERS,
    "samplers": BASE_LAYERS,
    "pipelines": PIPELINE_LAYERS,
    "backends": PIPELINE_LAYERS,
    "training": {"backends", *PIPELINE_LAYERS},
    "cli": {"training", "backends", *PIPELINE_LAYERS},
    "nodes": {"backends", *PIPELINE_LAYERS},
}
# EditPipeline.from_pretrained needs a backend, and imports it inside the function.
EXCEPTIONS = {("pipelines/pipeline.py", "backends")}


def find_imported_layers(source, depth):
    """The top-level packages that `source`, `depth` directories below the root, imports. "crimedit" if by name."""
    layers = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            layers |= {alias.name.split(".")[0] for alias in node.names} & {"crimedit"}
        elif isinstance(node, ast.ImportFrom):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            first_names = {name.split(".")[0] for name in names}
            layers |= first_names if node.level == depth + 1 else first_names & {"crimedit"}
    return layers


def test_find_imported_layers_sees_every_form_of_import():
    assert find_imported_layers("import torch, crimedit.training.loop", depth=1) == {"crimedit"}
    assert find_imported_layers("from .. import cli, nodes\nfrom . import boxes", depth=1) == {"cli", "nodes"}
    assert find_imported_layers("def f():\n    from ...training.loop import run", depth=2) == {"training"}


@pytest.mark.parametrize("package", list(ALLOWED_IMPORTS))
def test_package_imports_only_lower_layers(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    violations = set()
    for path in paths:
        relative_path = path.relative_to(ROOT)
        layers = find_imported_layers(path.read_text(encoding="utf-8"), depth=len(relative_path.parts) - 1)
        violations |= {(relative_path.as_posix(), layer) for layer in layers - ALLOWED_IMPORTS[package] - {package}}
    assert violations <= EXCEPTIONS


def test_importing_the_package_imports_no_dependency():
    program = "import sys, crimedit; print(sorted({'torch', 'numpy', 'PIL', 'scipy'} & set(sys.modules)))"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "[]"


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["packages"]
    directories = [path.parent for package in ALLOWED_IMPORTS for path in (ROOT / package).rglob("__init__.py")]
    expected = {".".join(("crimedit", *directory.relative_to(ROOT).parts)) for directory in directories}
    assert set(listed) == {"crimedit", *expected}
