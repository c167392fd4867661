"""The format version of `run.json`, and the upgrade of earlier formats to it."""

from collections.abc import Callable
from typing import Any

from ratioflax.errors import DataError
from ratioflax.migrations import run_format_1, run_format_3

RUN_FORMAT = 4


def upgrade_run(
    document: dict[str, Any], source_name: object, find_last_step: Callable[[], int]
) -> dict[str, Any]:
    """Returns a parsed `run.json` of any format in the current schema, without its version.

    Args:
        document: The parsed JSON, which is not modified.
        source_name: Where the document was read from, for the error message.
        find_last_step: Returns a finished run's final step, which format 1 didn't record.

    Raises:
        DataError: If a later release wrote the document.
    """
    if (version := document["format"]) > RUN_FORMAT:
        raise DataError(f"{source_name} has format {version}. Upgrade ratioflax to open it.")
    if version == 1:
        document = run_format_1.upgrade_document(document, find_last_step)
    if version < RUN_FORMAT:
        document = run_format_3.upgrade_document(document)
    return {key: value for key, value in document.items() if key != "format"}


def add_run_format(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a document in the current schema with its version, as `run.json` stores it."""
    return {"format": RUN_FORMAT, **document}
