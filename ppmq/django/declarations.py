"""This finds a task by its name. A message chooses that name, so it may reach only what `@task` declares."""

import ast
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ppmq.client.times import Duration
from ppmq.django.interface import base

_DECORATORS = {"django.tasks.task", "django.tasks.base.task", "django_tasks.task", "django_tasks.base.task"}

declared: dict[str, Any] = {}  # This has the tasks that a ppmq backend has validated, by their names.


@dataclass(frozen=True, slots=True, kw_only=True)
class Task(base.Task):
    """`@task` makes one of these. Its own fields override the backend's options of the same names."""

    max_attempts: int | None = None
    timeout: Duration | None = None
    result_ttl: Duration | None = None


def remember(task: Any) -> None:
    """Keep the task as it was declared, and not the copies that `using` makes."""
    if (known := declared.get(task.module_path)) is None or known.func is not task.func:
        declared[task.module_path] = task


def find(name: str) -> Any | None:
    """Importing runs a module's code, so one is imported only if its source declares this task."""
    module, _, function = name.rpartition(".")
    if name not in declared and module not in sys.modules and _source_declares(module, function):
        import_module(module)
    if name in declared:
        return declared[name]
    # A task may be declared for another backend, and come here by `using`.
    task = getattr(sys.modules.get(module), "__dict__", {}).get(function)
    return task if isinstance(task, base.Task) and task.module_path == name else None


def _source_declares(module: str, function: str) -> bool:
    if not (path := _source_of(module)):
        return False
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return False
    imported: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Import):
            imported |= {each.asname: each.name for each in node.names if each.asname}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function:
            for decorator in node.decorator_list:
                called = decorator.func if isinstance(decorator, ast.Call) else decorator
                first, dot, rest = ast.unparse(called).partition(".")
                if imported.get(first, first) + dot + rest in _DECORATORS:
                    return True
    return False


def _source_of(module: str) -> Path | None:
    """Find a module's file without importing its packages, as `find_spec` of a dotted name would."""
    top, *inner = module.split(".")
    if not all(part.isidentifier() for part in (top, *inner)):
        return None
    try:
        if not (spec := find_spec(top)):
            return None
        if inner:
            stems = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
            paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
        else:
            paths = [Path(spec.origin or "")]
        return next((path for path in paths if path.suffix == ".py" and path.is_file()), None)
    except (OSError, ValueError):  # The name is too long for a file, or a loaded module has no spec.
        return None
