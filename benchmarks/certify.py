"""`certify` beside PyTorch CROWN and immrax, each on one core: python benchmarks/certify.py"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from certify_peers import Layers
from timing import print_header, print_row

from jaxadapt import nets

Problem = tuple[str, Layers, Any, Any]

ACAS_BOX = [0.6, -0.5, -0.5, 0.45, -0.5], [0.679857769, 0.5, 0.5, 0.5, -0.45]
"""The inputs of ACAS Xu properties 1 and 2."""


def seeded() -> Iterator[Problem]:
    gap = nets.network(
        lambda v: nets.product(v[0], v[1], 4) - nets.product(v[0], v[1], 6), inputs=2
    )
    yield "products", gap.to_layers(), [0, 0], [1, 1]
    for dim, width, depth in (2, 64, 3), (4, 32, 6), (5, 64, 3), (3, 256, 2):
        rng, shapes = np.random.default_rng(dim), pairwise([dim, *[width] * depth, 1])
        layers = [
            (rng.normal(size=(b, a)) * (2 / a) ** 0.5, rng.normal(size=b) / 4) for a, b in shapes
        ]
        yield f"{dim}d-{depth}x{width}", layers, [0] * dim, [1] * dim


def stored(folder: Path) -> Iterator[Problem]:
    """Files of `w0, b0, w1, ...`. The box is `lower` and `upper` if they are there, else that of
    ACAS Xu if the name starts with `acas`, else the unit cube. Only output 0 is kept."""
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as file:
            depth = sum(key.startswith("w") for key in file)
            *hidden, (weights, bias) = [(file[f"w{n}"], file[f"b{n}"]) for n in range(depth)]
            dim = file["w0"].shape[1]
            lo, hi = ACAS_BOX if path.name.startswith("acas") else ([0.0] * dim, [1.0] * dim)
            box = np.asarray(file.get("lower", lo)), np.asarray(file.get("upper", hi))
        yield path.stem, [*hidden, (weights[:1], bias[:1])], *box


def main(
    folder: Annotated[Path | None, typer.Option(exists=True, help="Of .npz networks.")] = None,
    problem: Annotated[list[str] | None, typer.Option(help="Only these.")] = None,
    solver: Annotated[list[str] | None, typer.Option(help="jaxadapt, torch, immrax.")] = None,
    immrax_python: Annotated[str, typer.Option(help="A Python that has immrax.")] = sys.executable,
    seconds: Annotated[float, typer.Option(help="The limit for each run.")] = 30,
) -> None:
    """The largest output of each network over its box, to a gap of 1e-6."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the solvers inherit it
    print_header("problem", "solver", "cold s", "warm s", "boxes", "lower", "gap")
    for name, layers, lo, hi in stored(folder) if folder else seeded():
        if problem and name not in problem:
            continue
        box = [np.asarray(end, float) for end in (lo, hi)]
        text = json.dumps([layers, *box], default=np.ndarray.tolist)
        for chosen in solver or ["jaxadapt", "torch", "immrax"]:
            python = immrax_python if chosen == "immrax" else sys.executable
            command = [
                python,
                str(Path(__file__).with_name("certify_run.py")),
                chosen,
                str(seconds),
            ]
            run = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
            cold, warm, lower, upper, boxes = json.loads(run.stdout.splitlines()[-1])
            print_row(name, chosen, cold, warm or "", f"{boxes:,}", f"{lower:.7f}", upper - lower)


if __name__ == "__main__":
    typer.run(main)
