"""Benchmarks. They import the tests' reference losses as `support.reference_losses`."""

import sys
from pathlib import Path

# `tests.support` could resolve elsewhere, since some libraries install a package named `tests`.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
