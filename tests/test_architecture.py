"""The structure that docs/architecture.md describes: layers, no cycles, and small packages."""

import ast
import collections
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAX_MODULES_PER_PACKAGE = 12

# Each package may import only itself and those on earlier lines.
LAYERS = [
    ["ratioflax_registry"],
    ["errors"],
    ["utils"],
    ["migrations", "loss", "parallel"],
    ["losses", "transforms", "storage", "data"],
    ["tabular", "models", "objective"],
    ["metrics"],
    ["training"],
    ["experiment"],
    ["ratioflax"],
    ["cli"],
    ["__main__"],
]
LAYER_INDEX = {package: index for index, layer in enumerate(LAYERS) for package in layer}


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("registry", "__init__"))


PATHS = {
    get_module_name(path): path
    for pattern in ("ratioflax/**/*.py", "registry/**/*.py")
    for path in ROOT.glob(pattern)
}


def get_package(module):
    """Returns `loss` for `ratioflax.loss.core`."""
    return module.removeprefix("ratioflax.").partition(".")[0]


def find_imports(source, package):
    """Returns the project's modules that `source` imports, in functions and for typing too."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{parent}.{alias.name}" for alias in node.names)
            modules |= {name if name in PATHS else parent for name in names}
    return modules & PATHS.keys()


IMPORTS = {
    module: find_imports(path.read_text("utf-8"), get_module_name(path.with_name("__init__.py")))
    for module, path in PATHS.items()
}


@pytest.mark.parametrize(
    "source",
    [
        "from ratioflax.experiment import run",
        "import ratioflax.experiment.run as run",
        "from ..experiment import run",
        "def load_run():\n    from ..experiment.run import Run",
        "if TYPE_CHECKING:\n    from ratioflax.experiment.run import Run",
    ],
)
def test_find_imports_detects_every_form(source):
    assert find_imports(source, "ratioflax.training") == {"ratioflax.experiment.run"}


def test_packages_import_only_lower_layers():
    violations = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if get_package(imported) != get_package(module)
        and LAYER_INDEX[get_package(imported)] >= LAYER_INDEX[get_package(module)]
    ]
    assert violations == []


def test_import_graph_has_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == PATHS.keys()


def test_packages_have_few_modules():
    counts = collections.Counter(p.parent for p in PATHS.values() if p.stem != "__init__")
    assert {path: count for path, count in counts.items() if count > MAX_MODULES_PER_PACKAGE} == {}


def test_format_version_is_read_only_by_migrations():
    pattern = re.compile(
        r"""(\[|\.(get|pop)\()["']format["']|started_in|\b(RUN|CHECKPOINT)_FORMAT"""
    )
    readers = [name for name, path in PATHS.items() if pattern.search(path.read_text("utf-8"))]
    assert {get_package(name) for name in readers} == {"migrations"}


def test_source_parses_as_python_3_12():
    for path in PATHS.values():
        assert ast.parse(path.read_text("utf-8"), path, feature_version=(3, 12))
