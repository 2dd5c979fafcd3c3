"""Results as strict JSON: plain values only, with `null` for an unbounded end."""

import json
import math
from collections import OrderedDict, defaultdict
from dataclasses import asdict
from typing import Any

import jax

from jaxadapt.core.bounds import CUT_SHORT, Bracket, Strength
from jaxadapt.measure.results import Witness, plain
from jaxadapt.paper.hard import RandomTable
from jaxadapt.paper.theorems import Scenario
from jaxadapt.paper.verification import Verification
from jaxadapt.regimes.comparison import PAIRS, Comparison, Relation

Record = dict[str, Any]


def to_json(record: Any, indent: int | None = 2) -> str:
    """A task that is a pytree of the user's own type is written as the list of its leaves."""
    return json.dumps(record, indent=indent, allow_nan=False, default=jax.tree.leaves)


def point_record(tree: Any) -> Any:
    """A task or an input, with its numbers in the order of its leaves, which replay relies on.

    >>> point_record({(0, 1): 0.5, (0, 0): None})
    {'(0, 0)': None, '(0, 1)': 0.5}
    """
    return _as_json(plain(tree))


def _as_json(node: Any) -> Any:
    if node is None or isinstance(node, int | float):
        return node
    if type(node) in (dict, defaultdict, OrderedDict):
        entries = {_key_text(key): _as_json(value) for key, value in node.items()}
        if len(entries) == len(node):  # or two keys read alike
            return entries
    elif type(node) in (list, tuple) or (isinstance(node, tuple) and hasattr(node, "_fields")):
        return [_as_json(item) for item in node]
    return jax.tree.leaves(node)  # even of a subclass of dict, which may flatten in its own order


def _key_text(key: Any) -> str:
    return json.dumps(key) if isinstance(key, int | float | None) else str(key)


def bracket_record(bracket: Bracket) -> Record:
    record: Record = {}
    for end, bound in (("lower", bracket.lower_bound), ("upper", bracket.upper_bound)):
        record[end] = bound.value if bound.value < math.inf else None
        record |= {f"{end}_strength": bound.strength, f"{end}_evidence": bound.evidence}
    return record


def witness_record(witness: Witness) -> Record:
    place = {"task": point_record(witness.task), "x": point_record(witness.x)}
    return place | {"prediction": witness.prediction, "target": witness.target}


def comparison_record(comparison: Comparison) -> Record:
    return {
        "queries": comparison.queries,
        "weights": comparison.weights,
        "cut_short": comparison.cut_short,
        **{
            kind: {"symbol": found.symbol, "strength": found.strength, "evidence": found.evidence}
            for kind, found in comparison.relations().items()
        },
        "regimes": {
            name: bracket_record(regime)
            | {"proved": bracket_record(regime.at_least(Strength.PROVED))}
            for name, regime in comparison.items()
        },
        "learners": [
            {"name": name, "queries": learner.budget, "size": learner.size}
            | {"error": result.lower, "witness": witness_record(result.witness)}
            | {"cut_short": result.cut_short}
            for name, (learner, result) in comparison.measured.items()
        ],
    }


def comparison_line(record: Record) -> str:
    """The relations of a `comparison_record`, on one line."""
    titles = [
        Relation(**record[kind], first=first, second=second).title
        for kind, (first, second) in PAIRS.items()
        if kind in record
    ]
    return ", ".join(titles + [CUT_SHORT] * record.get("cut_short", False))


def scenario_record(scenario: Scenario) -> Record:
    record: Record = {"name": scenario.name, "family": repr(scenario.family)}
    if isinstance(table := getattr(scenario.family, "hard", None), RandomTable):
        record["table_bits"] = table.to_hex()
    return record | comparison_record(scenario.comparison)


def verification_record(verification: Verification) -> Record:
    return {
        "scenarios": [scenario_record(scenario) for scenario in verification.scenarios],
        "claims": [asdict(claim) for claim in verification.claims],
        "cut_short": verification.cut_short,
    }
