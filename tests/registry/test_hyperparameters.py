"""Declarations in signatures whose annotations name an import under `TYPE_CHECKING`."""

import sys
from typing import Annotated

import pytest

import ratioflax as rf
from ratioflax.utils.validation import call_with_config_arguments

needs_deferred_annotations = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs PEP 649")


@pytest.fixture(
    params=[
        pytest.param("", marks=needs_deferred_annotations, id="deferred"),
        pytest.param("from __future__ import annotations\n", id="strings"),
    ]
)
def define_function(request):
    """Returns a function that defines `function` in a module in which `Missing` is undefined."""

    def execute_source(source):
        namespace = {"rf": rf, "Annotated": Annotated}
        namespace["Positive"] = Annotated[float, rf.Range(gt=0)]
        exec(request.param + source, namespace)
        return namespace["function"]

    return execute_source


@pytest.mark.parametrize(
    "annotation",
    ["Positive", "Annotated[Missing, rf.Range(gt=0)]", "Annotated[Missing.Array, rf.Range(gt=0)]"],
)
def test_register_loss_keeps_range_beside_undefined_name(define_function, annotation):
    function = define_function(
        f"def function(r: Missing, mean: Missing, a: {annotation} = 2, b: Missing = 1) -> Missing:"
        "return a * b * mean(r.error)"
    )
    predicate = define_function("def function(a: Missing): return a > 1")
    rf.register_loss("custom", per_sample=True, symmetric=predicate)(function)
    assert rf.get_loss("custom").properties.symmetric
    assert rf.get_loss("custom")([4.0], [1.0]) == 6
    with pytest.raises(rf.ConfigError, match="a must be a finite number > 0"):
        rf.get_loss("custom", a=-1)


def test_register_loss_rejects_undefined_range(define_function):
    function = define_function("def function(r, a: Annotated[float, Missing.Range(gt=0)] = 1): ...")
    with pytest.raises(rf.ConfigError, match="outside TYPE_CHECKING"):
        rf.register_loss("custom")(function)


def test_config_arguments_and_wrapped_function_accept_undefined_name(define_function):
    function = define_function("def function(p: Missing, y: Missing) -> Missing: return p - y")
    assert call_with_config_arguments(function, "function", {"p": 3, "y": 1}) == 2
    assert rf.get_loss(function)(3.0, 1.0) == 2
