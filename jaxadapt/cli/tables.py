"""Results as tables in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from jaxadapt.core.bounds import CUT_SHORT, Bound, Strength
from jaxadapt.paper.claims import Status
from jaxadapt.paper.verification import Verification
from jaxadapt.regimes.comparison import Comparison

_STYLES = {Status.PROVED: "green", Status.SUPPORTED: "cyan", Status.UNDECIDED: "yellow"}


def _console() -> Console:
    """Users' names are text, not markup."""
    return Console(markup=False, emoji=False, highlight=False)


def show_verification(verification: Verification) -> None:
    console = _console()
    for claim in verification.claims:
        console.print(
            f"{claim.id}: {claim.status}", style=f"bold {_STYLES.get(claim.status, 'red')}"
        )
        lines = Table.grid(padding=(0, 1))
        lines.add_row(" ", claim.statement)
        for evidence in claim.evidence:
            lines.add_row("-", evidence, style="dim")
        console.print(lines)

    table = _table("scenario", "regime", "lower end", "upper end", "relation")
    for scenario in verification.scenarios:
        comparison = scenario.comparison
        labels = [scenario.name, f"N = {comparison.queries}", f"m = {comparison.weights}", ""]
        for label, row in zip(labels, _rows(comparison), strict=True):
            table.add_row(label, *row)
        table.add_section()
    console.print(table)
    for scenario in verification.scenarios:
        if scenario.comparison.cut_short:
            console.print(f"{scenario.name}: {CUT_SHORT}", style="yellow")
    console.print("Brackets are on a regime's least worst-case error; a < b means that a is worse.")
    if unexpected := [claim.id for claim in verification.claims if not claim.as_documented]:
        console.print(f"Not as the manual says: {'; '.join(unexpected)}", style="bold red")


def show_comparison(title: str, comparison: Comparison) -> None:
    weights = "" if comparison.weights is None else f", m = {comparison.weights}"
    table, console = _table("regime", "lower end", "upper end", "relation"), _console()
    evidence = Table.grid(padding=(0, 1))
    for row, (name, regime) in zip(_rows(comparison), comparison.items(), strict=True):
        table.add_row(*row)
        evidence.add_row(f"{name} >=", regime.lower_bound.evidence, style="dim")
        evidence.add_row(f"{name} <=", regime.upper_bound.evidence, style="dim")
    console.print(f"{title}: N = {comparison.queries}{weights}", style="bold")
    console.print(table, evidence)
    for note in comparison.notes:
        console.print(note, style="yellow")
    console.print()


def _table(*headers: str) -> Table:
    return Table(*headers, box=box.HORIZONTALS, pad_edge=False, collapse_padding=True)


def _rows(comparison: Comparison) -> list[list[str]]:
    rows = []
    for relation in comparison.relations().values():
        said = {relation.first: relation.statement, relation.second: relation.qualifier}
        for name, words in said.items():
            regime = comparison[name]
            upper, proved = (
                _end(regime.upper_bound, "upper"),
                regime.at_least(Strength.PROVED).upper_bound,
            )
            if proved.value > regime.upper and proved.strength == Strength.PROVED:
                upper += f"\n{_end(proved, 'upper')}"
            rows.append([name, _end(regime.lower_bound, "lower"), upper, words])
    return rows


def _end(bound: Bound, end: str) -> str:
    return f"{bound.rounded(end, 3):g} {bound.strength}" if bound.value < float("inf") else "inf"
