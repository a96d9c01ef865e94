"""The package's imports form no cycle, and a class's name has one meaning."""

import ast
import collections
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in (ROOT / "tfmulti").rglob("*.py")
}


def imported(tree):
    """Also inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_no_module_imports_one_that_imports_it():
    graph = {module: TREES.keys() & imported(tree) for module, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == TREES.keys()


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    counts = collections.Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
