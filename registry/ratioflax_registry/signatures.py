"""Inspecting the parameters of a user's function."""

import inspect
import sys
from collections.abc import Callable


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Returns the signature, also if an annotation names an import under `TYPE_CHECKING`."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)
