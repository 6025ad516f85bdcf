"""Imports run downward only."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ENGINES = ("ray", "deepspeed", "optuna", "mlflow", "vrec_platform")
FORBIDDEN = {
    "vrec": ENGINES,
    "vrec/data": ("vrec.model", "vrec.methods", "vrec.evaluation"),
    "vrec/model": ("vrec.data", "vrec.methods", "vrec.evaluation"),
    "vrec/methods": ("vrec.evaluation",),
    # The platform knows no method by name.
    "platform": tuple(
        f"vrec.methods.{path.stem}"
        for path in (ROOT / "vrec/methods").glob("[!_]*")
        if path.stem != "interface"
    ),
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_a_layer_imports_nothing_above_it(folder):
    found = [(file.name, name) for file in (ROOT / folder).rglob("*.py") for name in imports(file)]
    assert found
    assert [
        (file, name)
        for file, name in found
        if any(f"{name}.".startswith(f"{above}.") for above in FORBIDDEN[folder])
    ] == []


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "vrec.model.reasoner, vrec.model.beams, vrec.model.beam_search",
            {"polars", "duckdb", "sklearn", "pyarrow", *ENGINES},
        ),
        ("vrec_platform.train.loop", {"ray", "mlflow", "polars", "duckdb"}),
        ("vrec_platform.cli", {"torch", "ray", "mlflow", "pydantic"}),
    ],
)
def test_light_modules_stay_light(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert absent.isdisjoint(loaded)


def test_pythons_platform_module_is_not_hidden():
    assert not (ROOT / "platform/__init__.py").exists()
