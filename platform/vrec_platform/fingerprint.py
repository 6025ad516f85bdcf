"""Digests of what a result depends on: settings, file contents, source code and library versions."""

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import vrec
import vrec_platform
from vrec.errors import VrecError

# Libraries whose version can change a result, by the name under which they are imported.
_NUMERICAL = {
    name: name for name in ("deepspeed", "duckdb", "numpy", "peft", "polars", "scipy", "tokenizers", "torch")
}
_NUMERICAL |= {"transformers": "transformers", "sklearn": "scikit-learn"}


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def sources() -> dict[str, str]:
    """Both packages' files by path, as this process first saw them. Workers are sent exactly these."""
    folders = [Path(package.__path__[0]) for package in (vrec, vrec_platform)]
    files = [(folder, file) for folder in folders for file in folder.rglob("[!.]*.py")]
    return {file.relative_to(folder.parent).as_posix(): file.read_text("utf-8") for folder, file in files}


def require_unchanged_sources() -> None:
    """Modules load lazily, so after an edit a process could run one code and record another."""
    if sources() != sources.__wrapped__():
        raise VrecError("The source code changed after this process first ran it. Restart Python.")


def code_digest(modules: Iterable[str]) -> str:
    """Of `modules` and all that they import. Comments, docstrings and layout do not count."""
    trees: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in trees:
            trees[module], imports = _parsed(module)
            pending += imports
    return digest({module: tree for module, tree in trees.items() if tree})


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in sorted([*_NUMERICAL.values(), "mlflow", "ray", "vrec"])}


@cache
def _parsed(module: str) -> tuple[str, list[str]]:
    """What stands for a module in a digest, and the modules that it imports."""
    path = module.replace(".", "/")
    source = sources().get(f"{path}.py", sources().get(f"{path}/__init__.py"))
    if source is None:
        return version(_NUMERICAL[module]) if module in _NUMERICAL else "", []
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
    package = module if f"{path}/__init__.py" in sources() else module.rpartition(".")[0]
    return digest(ast.dump(tree)), list(_imports(tree, package))


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names = [parent, *(f"{parent}.{alias.name}" for alias in node.names)]  # a name may be a module
        for name in names:
            library = name.partition(".")[0]
            yield library if library in _NUMERICAL else name
