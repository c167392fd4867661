import os
import subprocess
import sys
from pathlib import Path

import pytest

import ratioflax as rf


def test_version_option_prints_package_version(run_command):
    assert run_command("--version") == (0, f"ratioflax {rf.__version__}\n")


def test_list_prints_matching_losses(run_command):
    _, *lines = run_command("list")[1].splitlines()
    assert [line.split()[0] for line in lines] == rf.list_losses()
    assert "lpre " not in run_command("list bounded differentiable")[1]


@pytest.mark.parametrize(
    "expected", ["H(z; log α)", "reconstructed", "> 1; default 3", "convex_in_log", "2605.05808"]
)
def test_describe_prints_registry_entry(run_command, expected):
    status, output = run_command("describe huber_log")
    assert status == 0
    assert expected in output


@pytest.mark.slow
def test_plot_writes_image_in_new_directory(workdir, run_command):
    assert run_command("plot lpre smape huber --out new/curves.svg")[0] == 0
    assert "smape" in Path("new/curves.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("describe lprr", "Did you mean 'lpre'"),
        ("plot lpre --out a.bmp", ".png"),
        ("train", "data.path=FILE"),
        ("train houses.csv", "data.path=houses.csv"),
        ("train absent.yaml", "absent.yaml"),
        ("train data.path=absent.csv data.target=price", "no file"),
        ("train data.path=houses.csv data.target=prise", "Did you mean 'price'"),
        ("train data.path=houses.csv data.target=town", "'town'"),
        ("train data.path=package://absent/a.csv data.target=a", "not installed"),
        ("compare data.path=houses.csv data.target=price --losses lpre,mapee", "'mape'"),
        ("evaluate absent houses.csv", "not a run"),
    ],
)
def test_invalid_command_prints_one_line_error(workdir, run_command, command_line, message):
    status, output = run_command(command_line)
    assert status == 1
    assert output.startswith("error: ")
    assert message in output
    assert output.count("\n") == 1


@pytest.mark.slow
def test_describe_escapes_formula_on_ascii_stdout():
    process = subprocess.run(
        [sys.executable, "-m", "ratioflax", "describe", "hampel_lare"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert b"H(x; \\u03b4)" in process.stdout
