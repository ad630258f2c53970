"""What importing jfqi does, and which way its parts depend on each other."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import jfqi
from jfqi._base.checks import optional_import

LAYERS = [
    ["_base"],
    ["_model"],
    ["_planning", "_search", "problems"],
    ["_exact", "_fqi", "_grid", "definitions"],
    ["_classes", "regressors"],
    ["bounds", "_online", "_sharp"],
    ["_theory", "_trust"],
    ["_replicate"],
    ["plots", "_io"],
    ["_learn"],
    ["_cli"],
    ["__init__", "__main__"],
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def test_imports_point_one_way():
    root = Path(jfqi.__file__).parent
    upward = []
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "jfqi":
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(path.name, part) for part in used if part != own and RANK[part] >= RANK[own]]
    assert upward == []


def test_importing_loads_no_heavy_library_and_changes_no_setting():
    script = """
import sys, chex, jax, jaxtyping, optax
loaded, settings = set(sys.modules), dict(jax.config.values)
import jfqi
added = {name.split(".")[0] for name in set(sys.modules) - loaded} - set(sys.stdlib_module_names)
assert added <= {"jfqi", "jax", "numpy"}, added
assert jax.config.values == settings
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_shapes_in_the_annotations_are_true():
    command = [sys.executable, "-m", "tests.checked_shapes"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert run.returncode == 0, run.stderr


def test_every_signature_can_be_read():
    """Annotations are evaluated only when `jax.jit` or `help` asks for them."""
    names = [module.name for module in pkgutil.walk_packages(jfqi.__path__, "jfqi.") if "__main__" not in module.name]
    things = [thing for name in names for thing in vars(importlib.import_module(name)).values()]
    classes = [thing for thing in things if inspect.isclass(thing) and thing.__module__.startswith("jfqi")]
    things += [inspect.unwrap(getattr(member, "fget", member)) for cls in classes for member in vars(cls).values()]
    functions = [thing for thing in things if inspect.isfunction(thing) and thing.__module__.startswith("jfqi")]
    assert len([inspect.signature(function) for function in functions]) > 1000
    assert sum(len(inspect.get_annotations(cls)) for cls in classes) > 100


def test_a_missing_optional_package_comes_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.setattr(sys, "executable", "/my work/.venv/bin/python")
    with pytest.raises(ModuleNotFoundError, match=r'"/my work/\.venv/bin/python" -m pip install scikit-learn$'):
        optional_import("sklearn.base", "sklearn")
