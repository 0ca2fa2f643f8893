"""Code from vLLM's folder, without importing vLLM, which needs its compiled ops and many packages."""

import ast
import importlib.util
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any


def _find(name: str) -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'vllm'")
    return Path(next(iter(spec.submodule_search_locations)), name)


def define_functions(file: str, names: Collection[str], scope: dict[str, Any]) -> None:
    """Run a file's definitions of these functions, and none of its imports, with `scope` as their globals."""
    path = _find(file)
    tree = ast.parse(path.read_bytes())
    found = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if missing := set(names) - set(found):
        raise ImportError(f"{path} has no function {missing.pop()}; use the files of vLLM 0.36")
    tree.body = [found[name] for name in names]
    scope["__file__"] = str(path)
    exec(compile(tree, path, "exec"), scope)


def import_bundled(package: str) -> None:
    """Make a package that vLLM bundles importable by its own name, as vLLM does."""
    if package not in sys.modules:
        spec = importlib.util.spec_from_file_location(package, _find(f"third_party/{package}/__init__.py"))
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[package] = module
