"""What `train` reaches, and what it refuses."""

import subprocess
import sys
from threading import Event
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadapt as ja
from jaxadapt.regimes import training
from jaxadapt.regimes.training import can_train, population, train_both
from jaxadapt.regimes.training.population import Candidate, Population
from jaxadapt.runtime import clock

UNIT = ja.Box(0, 1)
QUICK = {"steps": 400, "seeds": 2}


def lines(start=0.0, width=1.0, level=0.0, height=1.0):
    """Rising lines on any interval and at any level. All share one compiled program."""
    shape = np.array([start, width, level, height], float)

    def line(slope, x):
        start, width, level, height = jnp.asarray(shape)
        return level + height * slope * (x - start) / width

    return ja.Family(line, UNIT, ja.Box(start, start + width))


def grid_error(family, learner):
    return ja.sweep(family, learner, tasks=64, inputs=64).lower


@pytest.fixture
def machine(monkeypatch):
    """A clock on which each round of training takes one second, and all else no time."""
    machine, advance = SimpleNamespace(now=0.0), Population.advance

    def timed(self, index, rounds):
        advance(self, index, rounds)
        machine.now = index + 1.0

    monkeypatch.setattr(clock, "monotonic", lambda: machine.now)
    monkeypatch.setattr(Population, "advance", timed)
    return machine


def test_adaptive_queries_pay_on_the_ramp():
    """Four fixed queries leave a gap that holds two whole ramps, so they cannot beat 1/2."""
    ramp = ja.Family(lambda a, x: jnp.clip(16 * (x - a) + 0.5, 0, 1), UNIT, UNIT)
    agent = ja.train(ramp, queries=4, weights=300)
    assert isinstance(agent, ja.Agent)
    assert agent.budget == 4
    assert agent.size <= 300
    assert ja.worst_case(ramp, agent).lower <= 0.25


def test_adaptive_queries_pay_when_one_answer_points_to_another():
    """Four fixed queries miss some hat, whose height is then anything from 0 to 1."""

    def signpost(task, x):
        place, height = task
        hat = jax.nn.relu(1 - 16 * abs(x - 0.3 - 0.6 * place))
        return place * jnp.clip(2 - 10 * x, 0, 1) + height * hat

    family = ja.Family(signpost, (UNIT, UNIT), UNIT)
    agent = ja.train(family, queries=4, weights=300, seeds=6)
    assert agent.size <= 300
    assert ja.worst_case(family, agent).lower <= 0.25


def test_fixed_queries_find_narrow_features():
    centres = np.array([0.13, 0.71])
    hats = ja.Family(
        lambda heights, x: heights @ jax.nn.relu(1 - 32 * abs(x - centres)), ja.Box(0, [1, 1]), UNIT
    )
    learner = ja.train(hats, queries=2, weights=150, adaptive=False, steps=2000, seeds=6)
    assert isinstance(learner, ja.InContext)
    assert np.sort(learner.points) == pytest.approx(centres, abs=1 / 32)
    assert grid_error(hats, learner) < 0.4  # 1/2 if either hat is missed


@pytest.mark.parametrize(
    "units", [(0, 1, 0, 1), (1e6, 1e-2, -1e9, 1e3), (-1e150, 1e150, 0, 1e-150), (3, 1, 7, 0)]
)
def test_scale_and_offset_do_not_matter(units):
    family, height = lines(*units), units[-1]
    learner = ja.train(family, queries=1, weights=20, **QUICK)
    assert learner.size <= 20
    assert grid_error(family, learner) <= 0.2 * height  # the best affine predictor errs by 1/4


def test_a_seed_fixes_the_result_and_a_new_one_compiles_nothing(compilations):
    options = {"queries": 1, "weights": 20, **QUICK}
    both = train_both(lines(), **options)
    compilations.clear()
    chex.assert_trees_all_equal(both.agent, ja.train(lines(), **options))
    chex.assert_trees_all_equal(both.in_context, ja.train(lines(), adaptive=False, **options))
    other = ja.train(lines(), seed=1, **options)
    assert not np.array_equal(other.predict.layers[0][0], both.agent.predict.layers[0][0])
    assert compilations == []


def test_a_run_that_only_just_finishes_is_the_run_without_a_limit(machine):
    options = {"queries": 1, "weights": 20, **QUICK}
    limited = train_both(lines(), seconds=16.5, **options)
    assert machine.now == 16
    assert not limited.cut_short
    assert repr(limited.agent) == f"Agent(budget=1, size={limited.agent.size})"
    chex.assert_trees_all_equal(limited, train_both(lines(), **options))


@pytest.mark.parametrize(("own", "enclosing"), [(20.5, None), (None, 20.5), (99, 20.5)])
def test_a_time_limit_stops_training_and_keeps_a_pruned_learner(machine, own, enclosing):
    """The schedule never comes near its pruning, which starts after a fifth of the steps."""
    with clock.time_limit(enclosing) as outer:
        both = train_both(lines(), queries=1, weights=40, steps=10**9, seeds=2, seconds=own)
    assert machine.now == 21
    assert both.cut_short
    assert outer.cut_short
    for learner in both:
        assert repr(learner).endswith("cut_short=True)")
        assert learner.size <= 40
        assert grid_error(lines(), learner) < 0.25  # the best affine predictor errs by 1/4


@pytest.mark.parametrize("seconds", [0.5, 7.5, 15.5])
def test_nothing_is_compiled_or_measured_after_the_deadline(machine, monkeypatch, seconds):
    """Tasks that no query tells apart leave the choice of the constant to `worst_case`."""
    late = []

    def listen(event, duration, **details):
        late.extend([event] if "compile" in event and machine.now > seconds else [])

    monkeypatch.setattr(training, "worst_case", lambda *_: pytest.fail("it measured"))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        learner = ja.train(lines(), queries=0, weights=12, seconds=seconds, **QUICK)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert learner.cut_short
    assert (machine.now, late) == (seconds + 0.5, [])


def test_a_compilation_that_outlasts_the_limit_is_not_waited_for(machine, monkeypatch):
    returned, ended = Event(), Event()

    def compile_for_long(*_):
        machine.now = 100.0
        returned.wait(60)
        ended.set()
        raise clock.OutOfTime

    monkeypatch.setattr(population, "_descend", compile_for_long)
    learner = ja.train(lines(), queries=1, weights=20, seconds=1, **QUICK)
    assert not ended.is_set()
    returned.set()
    assert learner.cut_short


@pytest.mark.parametrize("predictor", ["relu", "transformer"])
def test_with_no_time_left_the_result_is_the_midrange(machine, monkeypatch, predictor):
    monkeypatch.delattr(population, "population_errors")
    with clock.time_limit(1):
        machine.now = 2.0
        agent = ja.train(lines(level=2), queries=3, weights=20, predictor=predictor)
    assert (agent.cut_short, agent.budget) == (True, 3)
    assert agent(ja.rollout(lines(level=2), agent, 0.9), 0.3) == 2.5


def test_a_family_with_two_linear_solves_does_not_deadlock():
    """Not even with both learners in threads at once. A deadlock would outlive this process."""
    script = """
import jax.numpy as jnp, numpy as np, jaxadapt as ja
from jaxadapt.regimes import training
training.runs_alone = lambda family: False
training.beats = lambda family, challenger, holder: challenger.error < holder.error
def solved(t, x):
    return sum(jnp.linalg.solve(k * np.eye(20) + t * x / 20, np.ones(20))[0] for k in (1, 2))
family = ja.Family(solved, ja.Box(0, 1), ja.Box(0, 1))
print(ja.sweep(family, ja.train(family, queries=2, weights=40, steps=100, seeds=2), 32, 32).lower)
"""
    output = subprocess.check_output([sys.executable, "-c", script], timeout=200)
    assert float(output) < 1 / 3  # the values run from 5/6 to 3/2


def test_without_queries_one_weight_gives_the_midrange():
    learner = ja.train(lines(level=2), queries=0, weights=1, steps=50, seeds=2)
    assert (learner.budget, learner.size) == (0, 1)
    assert learner.predict([0.3]).tolist() == [2.5]


def test_integer_tasks_and_inputs_with_five_weights():
    """Only the query at 3 tells the level. A constant errs by 2, the best affine map by 5/3."""
    family = ja.Family(lambda level, x: level * (x == 3), ja.Integers(5), ja.Integers(4))
    agent = ja.train(family, queries=2, weights=5, **QUICK)
    assert agent.size <= 5
    assert 3 in ja.rollout(family, agent, 2).x
    assert ja.sweep(family, agent, tasks=np.arange(5), inputs=np.arange(4)).lower < 1.8


def test_an_agent_that_only_looked_better_is_not_returned():
    exact = ja.InContext([1.0], lambda context, x: context.y[0] * x)
    flawed = ja.InContext([1.0], lambda context, x: context.y[0] * x + 0.3 * x)
    assert not training.beats(lines(), Candidate(flawed, error=0.01), Candidate(exact, error=0.02))
    assert training.beats(lines(), Candidate(exact, error=0.01), Candidate(flawed, error=0.3))


def test_a_value_that_is_not_finite_is_reported():
    with pytest.raises(ja.MeasurementError, match=r"on task .* at x = .* value is nan"):
        ja.train(lines(width=0), queries=1, weights=20)


CUBE = ja.Family(lambda task, x: x.sum(), (), ja.Box(1, np.full(3, 2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": np.sin}, "family must be a Family"),
        ({"queries": -1}, "queries must be from 0 to 128"),
        ({"queries": 2.0}, "queries must be a whole number"),
        ({"queries": 10**6}, "queries must be from 0 to 128"),
        ({"weights": 0}, "weights must be at least 1"),
        ({"weights": None}, "weights must be a whole number"),
        ({"family": CUBE, "weights": 2}, "weights must be at least 3 for an agent"),
        ({"family": ja.Family(max, (), ja.Box(0, np.ones(999)))}, "1 to 256 coordinates"),
        ({"adaptive": "no"}, "adaptive must be True or False"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"seeds": 0}, "seeds must be from 1"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"seconds": float("nan")}, "seconds must lie"),
        ({"predictor": "lstm"}, "predictor must be 'relu' or 'transformer'"),
        ({"predictor": "transformer", "queries": 0}, "queries must be from 1"),
        ({"predictor": "transformer", "weights": 5}, "weights must be at least 16"),
    ],
)
def test_the_impossible_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.train(**{"family": lines(), "queries": 2, "weights": 20, **options})


def test_the_limits_can_be_asked_for():
    assert can_train(CUBE, 128)
    assert not can_train(CUBE, 129)


def test_a_transformer_trains_and_survives_a_file(tmp_path):
    learner = ja.train(
        lines(), queries=2, weights=80, adaptive=False, predictor="transformer", **QUICK
    )
    assert isinstance(learner.predict, ja.nets.TransformerPredictor)
    assert learner.size <= 80
    ja.save(tmp_path / "agent", learner.as_agent())
    assert grid_error(lines(), ja.load(tmp_path / "agent")) < 0.25


def test_subnormal_values_are_as_good_as_zero():
    table = np.array([[0, 5e-324], [1e-310, 0]])
    family = ja.Family(lambda t, x: jnp.asarray(table)[t, x], ja.Integers(2), ja.Integers(2))
    learner = ja.train(family, queries=1, weights=20, steps=25, seeds=1)
    assert ja.worst_case(family, learner).lower <= 1e-310
