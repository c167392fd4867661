import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ratioflax import cli


@pytest.fixture(scope="session")
def houses():
    rng = np.random.default_rng(0)
    area, town = rng.lognormal(4.5, 0.5, 400).round(1), rng.choice(["Ely", "None", "York"], 400)
    price = 2000 * area * np.where(town == "York", 2, 1) * rng.lognormal(0, 0.1, 400)
    return pd.DataFrame({"area": area, "town": town, "price": price.round()})


@pytest.fixture
def workdir(tmp_path, monkeypatch, houses):
    """Changes to a directory that contains houses.csv, and own_code.py as the module `nets`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    houses.to_csv("houses.csv", index=False)
    shutil.copy(Path(__file__).with_name("own_code.py"), "nets.py")
    yield tmp_path
    sys.modules.pop("nets", None)


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Returns a function from a command line to its exit status and its output."""
    logger = logging.getLogger("ratioflax")
    for name in ("handlers", "propagate"):  # restored afterwards, since `cli.main` sets them
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def call_main(command_line):
        with pytest.raises(SystemExit) as exit_info:
            cli.main(command_line.split())
        captured = capsys.readouterr()
        return exit_info.value.code, captured.out + captured.err

    return call_main
