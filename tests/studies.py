"""Small studies that share their compiled code."""

from typer.testing import CliRunner

from jaxadapt.cli import app

SCRIPT = """
import jaxadapt as ja
import numpy as np

def lines(top=1.0):
    return ja.Family(lambda slope, x: slope * x, ja.Box(0, top), ja.Box(0, 1))

def constant(value):
    if value == 13:
        raise RuntimeError("unlucky")
    value = np.array([float(value)])
    return ja.InContext([], lambda context, x: value.repeat(2) @ (x * np.zeros(2) + 0.5))

def from_file(path):
    return constant(path.read_text())

unit = lines()
zero = constant(0)
"""

SWEEP = """
[measure]
use = "sweep"
tasks = 16
inputs = 16
"""

LINES = f"""
[family]
use = "mine.py:lines"
top = [1.0, 2.0]

[learner]
use = "mine.py:constant"
value = [0, 0.25]
{SWEEP}"""

ERRORS = [1.0, 0.75, 2.0, 1.75]


def write(folder, text=LINES, script=SCRIPT):
    (folder / "mine.py").write_text(script)
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
