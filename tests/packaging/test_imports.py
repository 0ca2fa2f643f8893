from graphlib import TopologicalSorter

import grimp
import pytest


@pytest.mark.parametrize("package", ["qmoe_plugin", "qmoe_layers", "qmoe_kernels"])
def test_no_module_imports_itself_through_others(package):
    """import-linter compares siblings, and so misses a cycle through a package's own `__init__.py`."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
