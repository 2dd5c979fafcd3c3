"""The main job, and that its verdicts change when something is broken."""

import itertools
import json
import subprocess
import sys
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxadapt as ja
from jaxadapt import nets, paper
from jaxadapt.cli import ScenarioName, app
from jaxadapt.measure.results import plain
from jaxadapt.nets import building
from jaxadapt.paper import lemmas, path_learners, theorems
from jaxadapt.paper.address_spike import relay_agent
from jaxadapt.paper.refutation import refutation
from jaxadapt.paper.theorems import theorems_on
from jaxadapt.records import to_json
from jaxadapt.regimes.comparison import Budget
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.runtime import clock


def run(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


@pytest.fixture(scope="module")
def output():
    result = run("verify", "--json", "--seconds", "600")
    assert result.exit_code == 0
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_the_four_scenarios(output):
    found = [(s["general"]["symbol"], s["realizable"]["symbol"]) for s in output["scenarios"]]
    assert found == [("=", "="), ("<", "<"), ("=", "<"), ("<", "=")]
    for scenario in output["scenarios"]:
        assert scenario["general"]["strength"] == scenario["realizable"]["strength"] == "proved"
        assert scenario["cut_short"] is False


def test_the_brackets(output):
    expected = [
        [(0, 0)] * 4,
        [(0.5, 0.5), (0, 0), (0.5, 2.5), (0, 0)],
        [(0, 0), (0, 0), (0.5, 0.5), (0, 1 / 4096)],
        [(0.5, 0.5), (0, 0), (0.5, 0.5), (0.5, 0.5)],
    ]
    for scenario, brackets in zip(output["scenarios"], expected, strict=True):
        for name, bracket in zip(["IC_G", "A_G", "IC_R", "A_R"], brackets, strict=True):
            regime = scenario["regimes"][name]
            assert (regime["lower"], regime["upper"]) == pytest.approx(bracket, abs=1e-9)
    assert output["scenarios"][2]["regimes"]["A_R"]["upper_strength"] == "estimated"


def test_the_claims(output):
    statuses = {claim["id"]: claim["status"] for claim in output["claims"]}
    parts = {"4.1": "i ii", "4.2": "i ii iii iv", "4.3": "i ii"}
    proved = [f"Theorem {n}({part})" for n, listed in parts.items() for part in listed.split()]
    proved += ["Theorem 4.1", "Theorem 4.2", "Theorem 4.3(iii), repaired", "Theorem 4.3, repaired"]
    assert statuses == {
        **dict.fromkeys([*proved, "No advantage", "Remark 3.4", "Lemma B.1"], "proved"),
        **dict.fromkeys(["Proposition 4.1", "Proposition A.1", "Lemma C.1"], "supported"),
        "Theorem 4.3(iii)": "refuted",
    }
    assert "about 2/7" in str(output["claims"])


def verdicts(family, queries, weights):
    """From what the family itself knows, which spares the searches that `compare` would add."""
    known, budget = KnownBounds(family, seed=0), Budget(queries, weights)
    known.add(family.lemmas(queries, weights), budget)
    known.add_known_learners(budget)
    claims = theorems_on(paper.Scenario("", family, known.comparison(budget)))
    return {claim.id: claim for claim in claims}


def nudged(net, by):
    *layers, (weights, bias) = net.to_layers()
    weights[0, 0] += by
    return ja.ReluNet.from_layers([*layers, (weights, bias)])


@pytest.fixture
def no_search(monkeypatch):
    """`compare` only measures the family's own learners."""
    monkeypatch.setattr("jaxadapt.regimes.compare._undecided", lambda *_: (set(), set()))
    monkeypatch.setattr(KnownBounds, "prove", lambda *_: False)


@pytest.mark.usefixtures("no_search")
def test_a_wrong_weight_fails_the_command(monkeypatch):
    build = path_learners.descending_agent

    def broken(*arguments, **options):
        agent = build(*arguments, **options)
        return ja.Agent(agent.first, agent.query, nudged(agent.predict, 1e-6), agent.budget)

    monkeypatch.setattr(path_learners, "descending_agent", broken)
    result = run("verify", "--scenario", "cubical-path", "--seconds", "600")
    assert result.exit_code == 1
    assert "Theorem 4.1(i): undecided" in result.stdout
    assert "Theorem 4.1(ii): proved" in result.stdout


@pytest.mark.usefixtures("no_search")
def test_steep_bumps_do_not_make_a_constant_exact():
    result = paper.verify("cubical-path", eta=0.499999999999, seconds=600)
    assert result.claim("Theorem 4.1(i)").status == "undecided"
    assert not result.scenarios[0].comparison.cut_short


def test_a_learner_that_there_was_no_time_for_passes_no_check(monkeypatch):
    monkeypatch.setattr(clock, "monotonic", itertools.count(step=100).__next__)
    result = run("verify", "--scenario", "cubical-path")
    printed = " ".join(result.stdout.split())
    assert result.exit_code == 1
    assert "Theorem 4.1(i): undecided" in printed
    assert "time ran out before the path agent was measured" in printed
    assert "Theorem 4.1(ii): proved" in printed
    assert "cubical path: cut short by seconds" in printed


def test_an_agent_that_is_too_large_is_skipped(monkeypatch):
    family = paper.CubicalPath(2, 3)
    monkeypatch.setattr(building, "MAX_ENTRIES", 600)
    with pytest.raises(ValueError, match="the limit is 600"):
        paper.path_agent(family)
    assert list(family.known_learners(12, 10**9)) == ["frugal agent for 1 levels"]
    assert [m.learner for m in family.lemmas(12, 10**9) if m.regime == "A_G"] == [None, None]


@pytest.mark.parametrize(
    "build",
    [
        lambda: nets.network(lambda v: nets.tent(v[0], 10**7), 1),
        lambda: nets.network(lambda v: nets.product(v[0], v[0], 10**7), 1),
        lambda: nets.pass_through(1, 10**7),
        lambda: nets.pass_through(10**9, 1),
    ],
)
def test_an_absurd_network_is_refused_before_it_is_built(build):
    with pytest.raises(ValueError, match=r"must be from \d to"):
        build()


def test_one_query_too_few_names_the_hypothesis():
    claim = verdicts(paper.AddressSpike(4, paper.Tent(45)), 3, 31)["Theorem 4.3(i)"]
    assert claim.status == "undecided"
    assert "number of hats, 4, fails" in claim.evidence[0]
    assert "A_G >= 0.5" in claim.evidence[1]


def test_a_hard_function_that_is_too_easy_proves_nothing():
    claims = verdicts(paper.PointedValue(3, paper.Tent(51)), 3, 131)
    assert claims["Theorem 4.2(iii)"].status == claims["Theorem 4.2"].status == "undecided"
    assert "hard for m fails" in claims["Theorem 4.2(iii)"].evidence[0]
    assert claims["Theorem 4.2(iv)"].status == "supported"
    assert lemmas.hardness(paper.Tent(51), 131).status == "undecided"


@pytest.mark.usefixtures("no_search")
def test_without_the_repair_the_fourth_scenario_changes():
    comparison = ja.compare(paper.counterexample()[0], queries=4, weights=31, seconds=600)
    assert comparison.relation("IC_R", "A_R").symbol == "<"
    assert comparison["A_R"].upper == pytest.approx(2 / 7)


def test_a_counterexample_that_is_not_one_refutes_nothing():
    family, agent = paper.counterexample()
    query = [agent.query[0], nudged(agent.query[1], -1e-9), agent.query[2]]
    assert refutation(family, ja.Agent(agent.first, query, agent.predict, 4)).status == "undecided"
    assert refutation(family, relay_agent(family.hats, 11)).status == "undecided"


def test_broken_gadgets_lose_their_lemmas(monkeypatch):
    monkeypatch.setattr(lemmas, "bump", lambda *arguments: 0.999 * nets.bump(*arguments))
    monkeypatch.setattr(lemmas, "product", lambda *arguments: 0.99 * nets.product(*arguments))
    assert lemmas.cubical_bump(0, 0.25).status == lemmas.multiplication().status == "undecided"


def test_a_random_table_is_kept_with_the_result():
    result = run("verify", "--scenario", "address-spike", "--weights", "40", "--json")
    (scenario,) = json.loads(result.stdout)["scenarios"]
    assert paper.RandomTable.from_hex(scenario["table_bits"]).max_weights >= 120
    assert "probability 2^-64" in scenario["regimes"]["A_R"]["lower_evidence"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "--eta", "0.5"],
        ["verify", "--scenario", "fifth"],
        ["verify", "--weights", "1000000"],
        ["compare", "missing.py:family", "--queries", "1"],
        ["compare", "jaxadapt.paper:Tent", "--queries", "1"],
    ],
)
def test_bad_usage_exits_with_2(arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")


def test_compare_from_the_shell(tmp_path):
    (script := tmp_path / "[red]steps.py").write_text(
        "import jaxadapt as ja\nprint('noise')\n"
        "family = ja.Family(lambda t, x: 1.0 * (x > t), ja.Integers(4), ja.Integers(4))\n"
    )
    (found,) = json.loads(run("compare", f"{script}:family", "--queries", "2", "--json").stdout)[
        "comparisons"
    ]
    assert found["general"]["symbol"] == "<"
    assert "[red]steps" in run("compare", f"{script}:family", "--queries", "3").stdout.replace(
        "\n", ""
    )


def test_help_does_not_load_jax():
    assert [name.value for name in ScenarioName] == list(theorems.SETTINGS)
    script = "import sys, jaxadapt, jaxadapt.cli; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_task_of_the_users_own_type_is_json():
    @jax.tree_util.register_dataclass
    @dataclass
    class Task:
        slope: float

    assert json.loads(to_json({"task": plain(Task(np.float64(2)))})) == {"task": [2.0]}
