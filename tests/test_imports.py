"""The import graph of the package, read from its source. Imports in functions count."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODELS = {"extend", "fa", "gmm", "ica", "kmeans", "pca", "zca"}
ENGINE_LAYER, MODEL_LAYER, TOOL_LAYER = range(3)


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


PATHS = {get_module_name(path): path for path in (ROOT / "jaxunsup").rglob("*.py")}


def find_imports(path):
    """Yield the package's modules that the file at `path` imports."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import."
            if node.module in PATHS:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in PATHS else node.module for name in names)


def build_import_graph():
    return {module: set(find_imports(path)) for module, path in PATHS.items()}


def get_layer(module):
    package = module.removeprefix("jaxunsup.").partition(".")[0]
    if package == "_engine":
        return ENGINE_LAYER
    return MODEL_LAYER if package in MODELS else TOOL_LAYER


def test_modules_have_no_import_cycle():
    # `static_order` raises a `CycleError` that lists the modules of a cycle.
    order = list(graphlib.TopologicalSorter(build_import_graph()).static_order())
    assert order.index("jaxunsup._engine.faults") < order.index("jaxunsup")


def test_imports_go_from_tools_to_models_to_engine():
    upward_imports = [
        (module, imported)
        for module, imports in build_import_graph().items()
        for imported in imports
        if get_layer(imported) > get_layer(module)
    ]
    assert upward_imports == []
