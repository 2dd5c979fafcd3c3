"""A verification as one self-contained HTML page, beside its JSON."""

import base64
import io
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from jaxadapt import paper, plots
from jaxadapt.core.bounds import Strength
from jaxadapt.core.spaces import Region
from jaxadapt.paper.theorems import Scenario
from jaxadapt.paper.verification import Verification
from jaxadapt.records import to_json, verification_record
from jaxadapt.regimes.comparison import PAIRS, learner_title
from jaxadapt.runtime.files import write_atomically

_PAPER_FIGURES = {
    paper.CubicalPath: (plots.cubical_path, "The paper's Figure 1, redrawn with d = 2 and L = 3."),
    paper.PointedValue: (plots.pointed_value, "The paper's Figure 2, redrawn with N = 6."),
    paper.AddressSpike: (plots.address_spike, "The paper's Figure 3, redrawn with N = 6."),
}
_SIZE = (5.4, 3.8)


class Picture(NamedTuple):
    """Names stand in the caption, never in the image, so that any script can be shown."""

    source: str
    caption: str


def page(verification: Verification, versions: Mapping[str, str]) -> str:
    """The page, after its doctype. Every value is escaped, and it loads and runs nothing."""
    templates = Environment(
        loader=PackageLoader("jaxadapt.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["number"] = lambda value: f"{value:.6g}" if value < math.inf else "∞"
    return templates.get_template("page.html.jinja").render(
        verification=verification,
        counts=Counter(claim.status for claim in verification.claims),
        pictures=[list(_pictures(scenario)) for scenario in verification.scenarios],
        versions=versions,
        PAIRS=PAIRS,
        PROVED=Strength.PROVED,
    )


def _pictures(scenario: Scenario) -> Iterator[Picture]:
    family, comparison = scenario.family, scenario.comparison
    if type(family) in _PAPER_FIGURES:
        yield _picture(*_PAPER_FIGURES[type(family)])
    yield _picture(partial(plots.regimes, comparison), "The brackets. Lower is better.")
    if Region.of(family.domain).dim:
        for name, (learner, result) in comparison.measured.items():
            yield _picture(
                partial(plots.witness, family, learner, result),
                f"{learner_title(name, learner)}, on the worst task that was found.",
            )


def _picture(draw: Callable[..., object], caption: str) -> Picture:
    figure, image = Figure(_SIZE, layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    # With a fixed salt and no date, the same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "jaxadapt", "svg.image_inline": True}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return Picture(f"data:image/svg+xml;base64,{encoded}", caption)


PAGE, DATA = "report.html", "report.json"

_FORMAT = "jaxadapt-report"
_OPENINGS = {
    PAGE: f"<!doctype html>\n<!-- {_FORMAT} -->\n",
    DATA: to_json({"format": _FORMAT}).removesuffix("\n}"),
}
"""How each file begins, which is how a later run knows that it may replace it."""


def prepare(folder: str | os.PathLike[str]) -> Path:
    """Make `folder`, and raise now if `write` would refuse it or could not write there."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryDirectory(dir=folder).cleanup()
        foreign = [name for name in _OPENINGS if not _replaceable(folder / name)]
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"cannot write a report in {folder}: {reason}") from error
    if foreign:
        raise FileExistsError(
            f"{folder / foreign[0]} is not from a jaxadapt report: move it, or use another folder"
        )
    return folder


def write(folder: str | os.PathLike[str], verification: Verification) -> Path:
    """Write `report.html` and `report.json` in `folder`, and return the page's path.

    Args:
        folder: It is made if need be. An earlier report in it is replaced.
        verification: What `paper.verify` returns.

    Raises:
        FileExistsError: A file of either name is there, and is not from a report.
        OSError: The folder cannot be written.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write(folder, Verification(scenarios=[], claims=[])).name
    'report.html'
    """
    if not isinstance(verification, Verification):
        raise TypeError(f"verification must come from paper.verify, got {verification!r}")
    versions = {name: version(name) for name in ("jaxadapt", "jax", "numpy")}
    record = {"format": _FORMAT, "versions": versions} | verification_record(verification)
    texts = {DATA: to_json(record) + "\n", PAGE: _OPENINGS[PAGE] + page(verification, versions)}
    folder = prepare(folder)
    write_atomically(
        {folder / name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    )
    return folder / PAGE


def _replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    opening = _OPENINGS[path.name].encode()
    with path.open("rb") as file:
        return file.read(len(opening)) == opening
