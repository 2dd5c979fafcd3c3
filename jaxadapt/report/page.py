"""The page: a template, filled with a verification and its pictures."""

import base64
import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from jaxadapt import paper, plots
from jaxadapt.core.bounds import Strength
from jaxadapt.core.region import Region
from jaxadapt.paper.scenarios import Scenario
from jaxadapt.paper.verification import Verification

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
        PROVED=Strength.PROVED,
    )


def _pictures(scenario: Scenario) -> Iterator[Picture]:
    family, comparison = scenario.family, scenario.comparison
    if type(family) in _PAPER_FIGURES:
        yield _picture(*_PAPER_FIGURES[type(family)])
    yield _picture(partial(plots.regimes, comparison), "The brackets. Lower is better.")
    if Region.of(family.domain).dim:
        for name, (learner, result) in comparison.measured.items():
            size = "" if learner.size is None else f", size {learner.size}"
            yield _picture(
                partial(plots.witness, family, learner, result),
                f"{name} ({learner.budget} queries{size}), on the worst task that was found.",
            )


def _picture(draw: Callable[..., object], caption: str) -> Picture:
    figure, image = Figure(_SIZE, layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    # With a fixed salt and no date, the same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "jaxadapt", "svg.image_inline": True}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return Picture(f"data:image/svg+xml;base64,{encoded}", caption)
