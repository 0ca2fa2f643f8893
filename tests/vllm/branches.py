"""Finds where vLLM's loading code asks about a tensor's dtype, a scale or the quantization method.

`python -m tests.vllm.branches [FILE ...]` prints the conditions.
"""

import ast
import gc
import re
import sys
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(find_spec("vllm").origin).parent
FOLDERS = ROOT / "models", ROOT / "model_executor"
# qmoe builds none of vLLM's quantization methods, kernels or loaders.
UNUSED = re.compile(r"model_executor/(layers/quantization/|kernels/|model_loader/(?!weight_utils))")
LOADER = re.compile(r"def (\w*(?:load_\w*weight|weight_loader)\w*)\(")
QUESTION = re.compile(
    r"dtype|is_floating_point|element_size|itemsize|scale|quant|qweight|qzeros|weight_packed|fp[48]|float8",
    re.IGNORECASE,
)


def _is_used(path):
    return any(map(path.is_relative_to, FOLDERS)) and not UNUSED.search(str(path))


@cache
def _parse(path):
    """A file's functions by name, and the file and name that each imported name comes from."""
    functions, imports = defaultdict(list), {}
    statements = ast.parse(path.read_bytes()).body
    for node in statements:
        if isinstance(node, ast.FunctionDef):
            functions[node.name].append(node)
        elif isinstance(node, ast.ImportFrom) and node.module:
            base = path.parents[node.level - 1] if node.level else ROOT.parent
            source = f"{base}/{node.module.replace('.', '/')}.py"
            imports |= {alias.asname or alias.name: (source, alias.name) for alias in node.names}
        statements += [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
    return functions, imports


def _conditions(node):
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        return [node.test]
    if isinstance(node, ast.Assign | ast.Return) and isinstance(node.value, ast.Compare | ast.BoolOp):
        return [node.value]
    return node.ifs if isinstance(node, ast.comprehension) else []


def _functions_used(path, node):
    functions, imports = _parse(path)
    name = node.id if isinstance(node, ast.Name) else node.attr
    if name in functions:
        return [] if name == "__init__" else [(path, name)]
    if isinstance(node, ast.Name) and name in imports:
        source, name = Path(imports[name][0]), imports[name][1]
        return [(source, name)] if _is_used(source) and source.exists() else []
    return []


def find_branches():
    """File -> the conditions in its weight loaders, and in the functions that loaders use."""
    files = [path for folder in FOLDERS for path in folder.rglob("*.py") if _is_used(path)]
    pending = [(path, name) for path in files for name in set(LOADER.findall(path.read_text()))]
    seen, found = set(pending), defaultdict(set)
    gc.disable()  # Collections among so many syntax trees would take most of the time.
    try:
        for path, name in pending:
            for node in (node for function in _parse(path)[0].get(name, ()) for node in ast.walk(function)):
                for condition in filter(QUESTION.search, map(ast.unparse, _conditions(node))):
                    found[str(path.relative_to(ROOT))].add(condition)
                if isinstance(node, ast.Name | ast.Attribute):
                    new = [used for used in _functions_used(path, node) if used not in seen]
                    seen.update(new)
                    pending += new
    finally:
        _parse.cache_clear()
        gc.enable()
    return found


if __name__ == "__main__":
    for file, conditions in sorted(find_branches().items()):
        if file in sys.argv[1:] or not sys.argv[1:]:
            print(f"{file}: {len(conditions)}", *sorted(conditions), sep="\n    ")
