"""The examples, and the code in the docs and the docstrings."""

import doctest
import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path
from typing import Annotated

import jax.numpy as jnp
import pytest

import ratioflax as rf
from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.datasets.interface import resolve_data_path
from support.processes import run_process_pair

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
CODE_BY_PAGE = {
    path.name: code
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "\n".join(PYTHON_BLOCK.findall(path.read_text("utf-8"))))
}
SCRIPTS = [  # tests/experiment runs the examples that have a config
    path
    for path in sorted(ROOT.glob("examples/**/*.py"))
    if path.name != "multi_host.py" and not path.with_name("config.yaml").exists()
]
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    for root, package in [(ROOT, "ratioflax"), (ROOT / "registry", "ratioflax_registry")]
    for path in sorted(root.glob(f"{package}/**/*.py"))
    if ">>>" in path.read_text("utf-8")
]
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (rf, rf.transforms, rf.losses)
    for name in module.__all__
    if name != "Transform"  # a type alias has no docstring at run time
}
PUBLIC_FUNCTIONS = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]


@pytest.mark.slow
@pytest.mark.parametrize("page", CODE_BY_PAGE)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(page + ".py").write_text(CODE_BY_PAGE[page], "utf-8")
    assert "rf" in runpy.run_path(page + ".py")


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_example_runs(script, capsys):
    runpy.run_path(str(script), run_name="__main__")  # each script asserts its result
    assert capsys.readouterr().out


@pytest.mark.slow
def test_multi_host_example_prints_only_in_process_0(tmp_path):
    script = [sys.executable, ROOT / "examples/multi_host.py", tmp_path]
    first, second = run_process_pair(lambda address, rank: [*script, address, "2", rank])
    assert "on 2 device(s)" in first
    assert not second.strip()


def test_demo_config_locates_its_table():
    assert resolve_data_path(load_config(ROOT / "examples/diamonds.yaml").data.path).is_file()


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES_WITH_DOCTESTS)
def test_docstring_examples_pass(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"rf": rf, "jnp": jnp, "Annotated": Annotated}
    result = doctest.testmod(importlib.import_module(module), extraglobs=names)
    assert result.attempted
    assert not result.failed


def test_api_page_lists_every_public_name():
    lines = (ROOT / "docs/api.md").read_text("utf-8").splitlines()
    assert [name for name in rf.__all__ if f"::: ratioflax.{name}" not in lines] == []


def test_public_objects_have_docstrings():
    assert [name for name, value in PUBLIC_OBJECTS.items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_documents_arguments_result_and_example(name):
    function = PUBLIC_OBJECTS[name]
    sections = ["Returns:", ">>>"] + ["Args:"] * bool(inspect.signature(function).parameters)
    assert [section for section in sections if section not in inspect.getdoc(function)] == []


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["render_pages"]()
    actual = {name: (ROOT / "docs" / name).read_text("utf-8") for name in pages}
    assert actual == pages, "Run `make docs`."
