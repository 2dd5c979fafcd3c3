"""`verify` under one clock, and the work that it does only once."""

import json
from collections import Counter

import pytest
from studies import command

from jaxadapt import paper
from jaxadapt.paper import lemmas, path_learners, refutation
from jaxadapt.runtime import clock


@pytest.fixture
def now(monkeypatch):
    """The time, which stands still unless a test moves it."""
    time = [0.0]
    monkeypatch.setattr(clock, "monotonic", lambda: time[0])
    return time


def says_cut_short(claim):
    return "cut short by seconds" in claim.evidence[-1]


def test_without_time_nothing_is_settled_that_needs_work():
    result = paper.verify(seconds=1e-9)
    assert (result.cut_short, result.as_documented) == (True, False)
    assert repr(result).endswith("cut short by seconds")
    for name in ("Theorem 4.3(iii)", "Lemma B.1", "Lemma C.1", "Remark 3.4"):
        assert result.claim(name).status == "undecided"
    for name in ("Theorem 4.1(i)", "Theorem 4.2(iv)"):
        assert result.claim(name).status in ("undecided", "supported")
    for claim in result.claims:
        assert says_cut_short(claim) == (claim.status != "proved")
        assert claim.status != "refuted"


def test_the_command_says_that_it_was_cut_short():
    result = command("verify", "--scenario", "address-spike", "--seconds", 1e-9, "--json")
    assert (result.exit_code, json.loads(result.stdout)["cut_short"]) == (1, True)
    assert "raise --seconds" in result.stderr


def test_a_proof_that_is_stopped_refutes_nothing(monkeypatch, now):
    maximize = refutation.maximize

    def late(*arguments, **options):
        now[0] += 2
        return maximize(*arguments, **options)

    monkeypatch.setattr(refutation, "maximize", late)
    with clock.time_limit(1):
        claim = refutation.refutation(*paper.counterexample())
    assert (claim.status, says_cut_short(claim), now) == ("undecided", True, [2])


def test_a_claim_that_had_its_time_does_not_mention_the_clock(now):
    with clock.time_limit(1):
        claim = lemmas.embedding(0)
    assert (claim.status, says_cut_short(claim)) == ("supported", False)


def test_each_path_agent_is_built_once(monkeypatch):
    build, built = path_learners.descending_agent, Counter()

    def counted(cubes, levels, *, frugal):
        built[levels, frugal] += 1
        return build(cubes, levels, frugal=frugal)

    monkeypatch.setattr(path_learners, "descending_agent", counted)
    paper.verify("cubical-path", seconds=1e-9)
    assert built == {(5, False): 1, (5, True): 1}


def test_the_clock_stops_a_large_agent_and_a_later_call_builds_it(now):
    family = paper.CubicalPath(dim=6, depth=1)
    with clock.time_limit(1) as limit:
        now[0] += 2
        assert (family.known_learners(64, None), limit.cut_short) == ({}, True)
    assert list(family.known_learners(64, None)) == ["path agent"]
