"""Each feature through the interface that users call: python benchmarks/interfaces.py

Every row runs in a fresh process. Cold is its first call, after the imports; warm is its second.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer
from timing import print_header, print_row, timed

import jaxadapt as ja
from jaxadapt import paper

Call = Callable[[], Any]

COMMANDS = {
    "`import jaxadapt`": ["-c", "import jaxadapt"],
    "`jaxadapt --help`": ["-m", "jaxadapt", "--help"],
    "`jaxadapt verify`": ["-m", "jaxadapt", "verify"],
    "`jaxadapt verify --scenario pointed-value`": [
        "-m",
        "jaxadapt",
        "verify",
        "--scenario",
        "pointed-value",
    ],
}


def on_path(measure: Any, dim: int, depth: int, **options: Any) -> Call:
    family = paper.CubicalPath(dim, depth)
    return partial(measure, family, paper.path_agent(family), **options)


def on_value(measure: Any, queries: int, **options: Any) -> Call:
    family = paper.PointedValue(queries, paper.Tent(52))
    return partial(measure, family, paper.value_agent(family, 4.0**-7), **options)


def with_random_queries(family: ja.Family, count: int) -> Call:
    points = np.random.default_rng(0).uniform(
        family.domain.lower, family.domain.upper, (count, *family.domain.shape)
    )
    return partial(ja.indistinguishable, family, ja.InContext(points, lambda context, x: 0.0))


def linear(dim: int) -> ja.Family:
    cube = ja.Box(-np.ones(dim), 1)
    return ja.Family(lambda w, x: w @ x, cube, cube)


def steps(count: int) -> ja.Family:
    return ja.Family(lambda t, x: 1.0 * (x * count > t + 0.5), ja.Integers(count), ja.Box(0, 1))


CALLS: dict[str, Callable[[], Call]] = {
    "build the path agent, d = 3, L = 6": lambda: partial(
        paper.path_agent, paper.CubicalPath(3, 6)
    ),
    "build the value agent, N = 64": lambda: partial(on_value, print, 64),
    "`rollout`, value agent, N = 64": lambda: on_value(
        ja.rollout, 64, task={"s": np.ones(62) / 3, "address": 0.8}
    ),
    "`sweep`, value agent, N = 8, 10^7 pairs": lambda: on_value(
        ja.sweep, 8, tasks=10**3, inputs=10**4
    ),
    "`sweep`, value agent, N = 8, 10^8 pairs": lambda: on_value(
        ja.sweep, 8, tasks=10**4, inputs=10**4
    ),
    "`sweep`, value agent, N = 80, 10^8 pairs": lambda: on_value(
        ja.sweep, 80, tasks=10**4, inputs=10**4
    ),
    "`worst_case`, value agent, N = 3": lambda: on_value(ja.worst_case, 3),
    "`worst_case`, value agent, N = 64": lambda: on_value(ja.worst_case, 64),
    "`worst_case`, path agent, d = 2, L = 4": lambda: on_path(ja.worst_case, 2, 4),
    "`worst_case`, path agent, d = 3, L = 6": lambda: on_path(ja.worst_case, 3, 6),
    "`indistinguishable`, path, d = 3, L = 12, 10^5 queries": lambda: with_random_queries(
        paper.CubicalPath(3, 12), 10**5
    ),
    "`indistinguishable`, linear, 20 dimensions, 10 queries": lambda: with_random_queries(
        linear(20), 10
    ),
    "`compare`, 16 steps, 4 queries": lambda: partial(ja.compare, steps(16), 4),
    "`compare`, 160 steps, 8 queries": lambda: partial(ja.compare, steps(160), 8),
}


def main(matching: str = "", row: Annotated[str | None, typer.Option(hidden=True)] = None) -> None:
    """Seconds of wall time, for the rows whose names hold `matching`."""
    if row:
        call = CALLS[row]()
        print_row(row, timed(call)[0], timed(call)[0])
        return
    print_header("call", "cold", "warm")
    for name, arguments in COMMANDS.items():
        if matching in name:
            command = partial(subprocess.check_output, [sys.executable, *arguments])
            print_row(name, timed(command)[0], "")
    for name in CALLS:
        if matching in name:
            subprocess.run([sys.executable, __file__, "--row", name], check=True)


if __name__ == "__main__":
    typer.run(main)
