"""The shape of the source, where lint-imports does not hold it."""

from collections import Counter
from functools import cache
from pathlib import Path

import grimp

import ppmq


def test_no_circle_of_imports_has_more_than_three_files():
    graph = grimp.build_graph("ppmq", cache_dir=None)
    imported_by = cache(graph.find_upstream_modules)
    circles = {
        frozenset({module, *(other for other in imported_by(module) if module in imported_by(other))})
        for module in graph.modules
    }
    assert [sorted(circle) for circle in circles if len(circle) > 3] == []


def test_no_folder_but_that_of_the_verbs_has_more_than_twenty_modules():
    root = Path(ppmq.__file__).parent
    sizes = Counter(path.parent for path in root.rglob("*.py") if path.name != "__init__.py")
    assert [folder for folder, size in sizes.items() if size > 20] == [root / "cli"]
