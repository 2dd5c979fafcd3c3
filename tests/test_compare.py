"""How `compare` turns evidence into brackets and relations."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt import nets, paper
from jaxadapt.records import comparison_line, comparison_record
from jaxadapt.regimes import known_bounds
from jaxadapt.regimes.compare import PROOF_STEPS
from jaxadapt.regimes.comparison import Budget
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.runtime import clock

UNIT = ja.Box(0, 1)
AMPLE = 600
ZERO = ja.InContext([], lambda context, x: 0.0)


def told(*facts, dim=1, at=(4, 10), asked=(4, 10)):
    """The comparison that follows from `(regime, end, value, strength)` facts alone."""
    known = KnownBounds(ja.Family(lambda t, x: t, UNIT, ja.Box([0] * dim, 1)), seed=0)
    lemmas = [ja.Lemma(regime, end, ja.Bound(*bound, "given")) for regime, end, *bound in facts]
    known.add(lemmas, Budget(*at))
    return known.comparison(Budget(*asked))


def ends(comparison):
    return {name: (regime.lower, regime.upper) for name, regime in comparison.items()}


def test_bounds_flow_only_along_the_orderings():
    inf = float("inf")
    assert ends(told(("IC_G", "lower", 1, "proved"), ("IC_G", "upper", 2, "proved"))) == {
        "IC_G": (1, 2), "A_G": (0, 2), "IC_R": (1, inf), "A_R": (0, inf),
    }  # fmt: skip
    assert ends(told(("A_R", "lower", 1, "proved"), ("A_R", "upper", 2, "proved"))) == {
        "IC_G": (0, inf), "A_G": (0, 2), "IC_R": (1, inf), "A_R": (1, 2),
    }  # fmt: skip


def test_proposition_4_1_needs_a_weight_for_each_coordinate():
    assert told(("IC_R", "upper", 2, "proved"), dim=10)["A_R"].upper == 2
    assert told(("IC_R", "upper", 2, "proved"), dim=11)["A_R"].upper == float("inf")
    assert told(("A_R", "lower", 2, "proved"), dim=11)["IC_R"].lower == 0


@pytest.mark.parametrize(
    ("asked", "expected"),
    [((5, 11), (0, 2)), ((3, 9), (1, float("inf"))), ((5, 9), (0, float("inf")))],
)
def test_bounds_flow_between_budgets(asked, expected):
    facts = ("A_R", "lower", 1, "proved"), ("A_R", "upper", 2, "proved")
    assert ends(told(*facts, asked=asked))["A_R"] == expected


@pytest.mark.parametrize(
    ("fixed", "adaptive", "expected"),
    [
        ((0.5, 1, "proved"), (0, 0.4, "proved"), ("<", "proved")),
        ((0.5, 1, "proved"), (0, 0.4, "estimated"), ("<", "estimated")),
        ((0.5, 1, "numerical"), (0, 0.4, "proved"), ("<", "numerical")),
        ((0.5, 1, "proved"), (0, 0.5, "proved"), ("?", "estimated")),
        ((0.5, 0.5, "proved"), (0.5, 0.5, "proved"), ("=", "proved")),
        ((0.5, 0.5, "numerical"), (0.5 - 1e-14, 0.5 - 1e-14, "proved"), ("=", "numerical")),
        ((0.5, 0.5, "proved"), (0.4999, 0.4999, "proved"), ("<", "proved")),
        ((0.5, 0.5, "estimated"), (0.4999, 0.4999, "estimated"), ("?", "estimated")),
        ((0.5, 0.5, "estimated"), (0.5, 0.5, "estimated"), ("=", "estimated")),
        ((0, 2**-45, "proved"), (0, 0, "proved"), ("?", "estimated")),
        ((2**-45, 2**-45, "proved"), (0, 0, "proved"), ("<", "proved")),
        ((2**-45, 2**-45, "numerical"), (0, 0, "numerical"), ("?", "estimated")),
        ((0.5, 0.5 + 2**-50, "proved"), (0.5, 0.5, "proved"), ("=", "numerical")),
    ],
)
def test_relations_follow_from_the_ends(fixed, adaptive, expected):
    comparison = told(
        *(
            (regime, end, value, strength)
            for regime, (lower, upper, strength) in (("IC_G", fixed), ("A_G", adaptive))
            for end, value in (("lower", lower), ("upper", upper))
        )
    )
    relation = comparison.relation("IC_G", "A_G")
    assert (relation.symbol, relation.strength) == expected
    assert comparison.relation("A_G", "IC_G").symbol == expected[0].replace("<", ">")


def test_an_estimate_gives_way_and_bounds_that_cross_are_an_error():
    assert ends(told(("A_G", "lower", 2, "estimated"), ("A_G", "upper", 1, "estimated")))[
        "A_G"
    ] == (0, 1)
    assert ends(told(("A_G", "lower", 2, "proved"), ("A_G", "upper", 1, "estimated")))["A_G"] == (
        2,
        2,
    )
    with pytest.raises(ja.Contradiction, match="at least 2"):
        told(("A_G", "lower", 2, "proved"), ("IC_R", "upper", 1, "numerical"))


def test_a_certificate_finds_what_the_search_missed():
    class Needle(ja.Family):
        def known_learners(self, queries, weights):
            return {"zero": ja.InContext([], nets.affine([[0.0]]))}

    family = Needle(lambda _, x: jnp.maximum(1 - abs(x - 0.4321987) * 1e11, 0), (), UNIT)
    known, budget = KnownBounds(family, seed=0), Budget(0, 1)
    known.add_known_learners(budget)
    assert str(known.comparison(budget)["IC_R"].upper_bound) == "0 (estimated)"
    known.prove([budget], PROOF_STEPS)
    regime = known.comparison(budget)["IC_R"]
    assert (regime.upper, regime.upper_bound.strength) == (pytest.approx(1, 1e-3), "proved")


def test_curves_with_a_users_learner():
    family = paper.CubicalPath(1, 3)
    own = ja.InContext([[0.25]], lambda context, x: 0.0)
    curve = ja.compare(family, queries=[1, 2], learners={"mine": own}, seconds=AMPLE)
    assert [(c["IC_G"].lower, c["A_G"].upper) for c in curve] == [(1, 1), (0.5, 0.5)]
    assert curve[0].measured["mine"][1].lower == pytest.approx(3)
    assert curve[1]["IC_G"].learner.budget == 2
    with pytest.raises(KeyError, match="weights="):
        curve[0]["A_R"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": -1}, "queries"),
        ({"queries": []}, "at least one"),
        ({"queries": 1, "weights": 0}, "weights"),
        ({"queries": 1, "seconds": 0}, "seconds"),
        ({"queries": 1, "seconds": float("nan")}, "seconds"),
        ({"queries": [1.5]}, "queries"),
        ({"queries": range(10**9)}, "at most 4,096 budgets"),
        ({"queries": 1, "candidates": 10**9}, "candidates must number at most"),
        ({"queries": 1, "candidates": [0.5, 2]}, r"candidates\[1\]"),
        ({"queries": 1, "learners": [print]}, r"learners\[0\]"),
        ({"queries": 0, "learners": [ja.InContext([0.5], print)]}, "asks 1 queries"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ja.compare(ja.gallery.thresholds(16), **options)


def test_a_shared_offset_does_not_hide_a_gap():
    family = ja.Family(lambda k, x: 1e12 * (x == 0) + (x >= k), ja.Integers(8), ja.Integers(8))
    comparison = ja.compare(family, queries=3)
    assert (comparison.relation("IC_G", "A_G").symbol, comparison["IC_G"].lower) == ("<", 0.5)


def steps(fn, inputs=8):
    """A step in one of 8 places takes 3 adaptive queries, or 7 fixed ones."""
    tasks = {"t": ja.Integers(8), "b": ja.Integers(2)}
    return ja.Family(lambda k, x: fn(k["b"], x, 1.0 * (x >= k["t"])), tasks, ja.Integers(inputs))


def test_large_values_elsewhere_do_not_hide_a_gap():
    comparison = ja.compare(steps(lambda b, x, step: b * 2.0**x + step, inputs=41), queries=3)
    assert str(comparison.relation("IC_G", "A_G")) == "< (numerical)"
    assert ends(comparison) == {"IC_G": (0.5, 0.5), "A_G": (0, 0)}


@pytest.mark.parametrize(
    ("fn", "fixed"),
    [
        (lambda b, x, step: 1e15 + step, 0.5),
        (lambda b, x, step: 1e17 + step, 0.5),
        (lambda b, x, step: (b + 1) * 2.0**60 + step, 0.5),
        (lambda b, x, step: 1 + 2.0**-44 * step, 2.0**-45),
        (lambda b, x, step: 5e-324 * 8 * step, 5e-324 * 4),
    ],
    ids=["coarse", "absorbed", "absorbed beside a gap", "tiny", "subnormal"],
)
def test_a_gap_that_floats_blur_is_no_equality(fn, fixed):
    comparison = ja.compare(steps(fn), queries=3, seconds=AMPLE)
    assert comparison.relation("IC_G", "A_G").symbol in "<?"
    assert comparison["IC_G"].lower <= fixed <= comparison["IC_G"].upper
    assert comparison["A_G"].lower == 0


@pytest.mark.parametrize(
    "options", [{"candidates": [7]}, {"learners": [ja.InContext([], lambda context, x: 1e17)]}]
)
def test_an_absorbed_error_is_not_zero(options):
    comparison = ja.compare(steps(lambda b, x, step: 1e17 + step), 3, seconds=AMPLE, **options)
    assert comparison.relation("IC_G", "A_G").symbol == "?"


def test_answers_that_only_rounding_tells_apart_identify_nothing():
    def noisy(t, x):  # (x / 10)^2 and a step
        return (x / 10 + 30 * t) ** 2 - (30 * t) ** 2 - 2 * (30 * t) * (x / 10) + (x >= t)

    comparison = ja.compare(ja.Family(noisy, ja.Integers(8), ja.Integers(8)), 3, seconds=AMPLE)
    assert comparison.relation("IC_G", "A_G").symbol in "<?"
    assert comparison["IC_G"].at_least("numerical").upper >= 0.5


def test_an_open_relation_says_how_far_the_regimes_can_differ():
    comparison = told(("IC_G", "upper", 0.75, "proved"), ("A_G", "lower", 0.5, "proved"))
    assert "IC_G ? A_G (they can still differ by up to 0.25)" in str(comparison)


def test_identifying_a_task_bounds_nothing_where_it_has_no_value():
    with pytest.raises(ja.MeasurementError, match=r"at x = 0\.0"):
        ja.compare(ja.Family(lambda t, x: t / x, ja.Integers(4), ja.Box(-1, 1)), queries=1)
    for weight in 1, 1e-40:  # no float shows the fainter pole, so only the prover can tell
        pole = ja.Family(lambda t, x, w=weight: t * (1 + w / (x * x - 0.3)), ja.Integers(4), UNIT)
        regime = ja.compare(pole, queries=1, candidates=[0.25], seconds=AMPLE)["IC_G"]
        assert regime.at_least("numerical").upper == np.inf
    assert "not proved finite" in regime.upper_bound.evidence


@pytest.mark.parametrize(
    ("fn", "why"),
    [
        (lambda x: jax.lax.lgamma(x + 1), "no rule for `lgamma`"),
        (lambda x: jax.lax.fori_loop(0, 30_000, lambda _, s: s / 2, x), "20,000 operations"),
        (lambda x: jnp.sin(40 * x) - jnp.sin(41 * x), "allowance of steps was spent"),
    ],
)
def test_a_proof_that_was_not_obtained_says_why(fn, why):
    known, budget = KnownBounds(ja.Family(lambda _, x: fn(x), (), UNIT), seed=0), Budget(0, None)
    known.add_learner("mine", ZERO)
    assert known.prove([budget], steps=1) == ("steps" in why)
    comparison = known.comparison(budget)
    assert why in comparison["IC_G"].upper_bound.evidence
    assert why in str(comparison).partition("not proved for mine: ")[2]


@pytest.mark.parametrize(
    "call",
    [
        lambda family: ja.certify(family, ja.InContext([], lambda context, x: 0.0)),
        lambda family: ja.compare(family, 1),
        lambda family: ja.train(family, queries=1, weights=9),
        lambda family: paper.verify(),
    ],
)
def test_a_measurement_under_jit_is_refused_in_one_line(call):
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(lambda: call(ja.gallery.ramps()))()


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_is_no_seed(key):
    with pytest.raises(TypeError, match=r"^seed must be a whole number, got [^\n]*$"):
        ja.compare(paper.SingleTask(), 1, seed=key(0))


def test_a_constant_table_hides_nothing():
    for byte in ("00", "ff"):
        table = paper.RandomTable.from_hex(byte * 17)
        family = paper.AddressSpike(4, table)
        points = [*family.hats.nodes[:3], family.address(np.zeros(3))]
        assert ja.indistinguishable(family, ja.InContext(points, print)).lower == 0
        assert [lemma for lemma in family.lemmas(4, 31) if lemma.end == "lower"] == []
    # With g = 0, one query leaves only the address's own hat unknown, which errs by 1/6.
    lemmas = paper.PointedValue(3, paper.RandomTable.from_hex("00" * 17)).lemmas(1, None)
    assert [lemma for lemma in lemmas if lemma.end == "lower"] == []


def test_a_regimes_learner_attains_its_upper_end_or_is_none():
    constant = ja.InContext([], nets.affine([[0.0]]))
    known, budget = KnownBounds(paper.SingleTask(), seed=0), Budget(1, None)
    loose, tight = ja.Bound(1, "proved", ""), ja.Bound(0.5, "proved", "")
    known.add([ja.Lemma("A_G", "upper", tight), ja.Lemma("IC_G", "upper", loose, constant)], budget)
    assert [regime.learner for regime in known.comparison(budget).values()] == [constant, None]
    assert [a.budget for a in paper.CubicalPath(1, 5).known_learners(5, 20).values()] == [5, 1]


def test_nothing_is_proved_about_an_unknown_address():
    lemmas = paper.AddressSpike(4, lambda u: u[0]).lemmas(4, 31)
    assert {lemma.bound.strength for lemma in lemmas} == {"estimated"}
    with pytest.raises(ValueError, match=r"hard must map into \[0, 1\]"):
        paper.AddressSpike(4, lambda u: jnp.sin(20 * u[0]))


def test_a_lemmas_learner_must_be_in_its_regime():
    agent, zero = ja.Agent(0.0, print, print, 2), ja.Bound(0, "proved", "")
    for regime, queries in (("IC_G", 2), ("A_R", 2), ("A_G", 1)):
        lemmas = [ja.Lemma(regime, "upper", zero, agent)]
        with pytest.raises(ValueError, match="which is not in it"):
            KnownBounds(paper.SingleTask(), seed=0).add(lemmas, Budget(queries, 9))


def test_proved_ends_print_rounded_outwards():
    bound = ja.Bound(0.4999996, "proved", "")
    assert f"{bound:lower} {bound:upper}" == "0.499999 (proved) 0.5 (proved)"


def test_a_regime_is_a_value_that_a_string_stands_for():
    lemma = ja.Lemma("A_R", "lower", ja.Bound(1, "proved", ""))
    assert lemma.regime is ja.RegimeName.A_R
    assert [(name, name.adaptive, name.realizable) for name in told()] == [
        ("IC_G", False, False), ("A_G", True, False), ("IC_R", False, True), ("A_R", True, True),
    ]  # fmt: skip
    with pytest.raises(ValueError, match=r"one of \('IC_G', 'A_G', 'IC_R', 'A_R'\), got 'A'"):
        ja.Lemma("A", "lower", lemma.bound)


def tick(monkeypatch, step):
    """A clock that gains `step` seconds each time that it is read. It gives the next reading."""
    readings = itertools.count(step=step)
    monkeypatch.setattr(clock, "monotonic", readings.__next__)
    return readings.__next__


STEPS = ja.Family(lambda t, x: 1.0 * (x >= t), ja.Integers(8), ja.Integers(8))


@pytest.mark.parametrize("family", [STEPS, ja.gallery.thresholds()], ids=["finite", "sampled"])
def test_a_run_that_finishes_is_the_same_on_a_slow_machine(family, monkeypatch):
    now = tick(monkeypatch, 1)
    fast = comparison_record(ja.compare(family, 2, seconds=1e9))
    needed = now()
    tick(monkeypatch, 1)
    slow = comparison_record(ja.compare(family, 2, seconds=needed))
    assert slow == fast
    assert not slow["cut_short"]


def test_wherever_time_runs_out_the_ends_hold_and_the_result_says_so(monkeypatch):
    now = tick(monkeypatch, 1)
    truth = ends(ja.compare(STEPS, 3, seconds=1e9))
    assert truth == {"IC_G": (0.5, 0.5), "A_G": (0, 0)}
    found = []
    for seconds in np.linspace(0.5, now() - 3, 12):
        comparison = ja.compare(STEPS, 3, seconds=seconds)
        assert comparison.cut_short
        assert str(comparison).endswith("cut short by seconds")
        assert comparison_line(comparison_record(comparison)).endswith("cut short by seconds")
        assert all(r.lower <= truth[name][0] <= r.upper for name, r in comparison.items())
        found.append(comparison["A_G"].upper)
    assert (found[0], found[-1]) == (np.inf, 0)  # what was found in time is kept


def test_nothing_is_compiled_or_trained_after_the_deadline(monkeypatch):
    tick(monkeypatch, 100)
    monkeypatch.setattr("jaxadapt.regimes.compare.train_both", None)
    chex.clear_trace_counter()
    untraced = ja.InContext([], chex.assert_max_traces(lambda context, x: 0.0, n=0))
    comparison = ja.compare(paper.CubicalPath(1, 3), 1, 9, learners={"mine": untraced})
    assert (comparison["IC_G"].lower, comparison.measured, comparison.cut_short) == (1, {}, True)
    assert "before it was measured" in comparison.unproved["mine"]


def test_a_search_that_was_cut_short_gives_no_upper_end(monkeypatch):
    def late(*arguments, **options):
        tick(monkeypatch, 100)
        clock.monotonic()
        return ja.worst_case(*arguments, **options)

    monkeypatch.setattr(clock, "monotonic", lambda: 0)
    monkeypatch.setattr(known_bounds, "worst_case", late)
    comparison = ja.compare(ja.gallery.ramps(), 2, learners={"mine": ZERO})
    assert comparison.measured["mine"][1].cut_short
    assert comparison_record(comparison)["learners"][0]["cut_short"]
    assert (comparison["A_G"].upper, comparison["A_G"].learner) == (np.inf, None)
    assert "gives no upper end" in comparison.unproved["mine"]


def test_an_estimate_says_that_no_time_was_left_for_its_proof(monkeypatch):
    def last(*arguments, **options):
        result = ja.worst_case(*arguments, **options)
        monkeypatch.setattr(clock, "monotonic", lambda: 100)
        return result

    monkeypatch.setattr(clock, "monotonic", lambda: 0)
    monkeypatch.setattr(known_bounds, "worst_case", last)
    comparison = ja.compare(ja.gallery.ramps(), 2, learners={"mine": ZERO})
    assert str(comparison["IC_G"].upper_bound) == "1 (estimated)"
    assert "not proved for mine: no time was left" in str(comparison)
