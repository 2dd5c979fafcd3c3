"""What each picture holds, read back from its artists and compared with closed forms."""

import io
import json
import math
from itertools import combinations

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxadapt as ja
from jaxadapt import paper, plots, study
from jaxadapt.core.bounds import UNBOUNDED, Bracket
from jaxadapt.plots import brackets

UNIT = ja.Box(0, 1)
PARABOLAS = ja.Family(lambda a, x: a * x**2, UNIT, UNIT)
CHORD = ja.InContext([1.0, 0.0], lambda context, x: context.y[0] * x)
STEPS = ja.Family(lambda t, x: 1.0 * (x >= t), ja.Integers(8), ja.Integers(8))
SQUARE = ja.Family(lambda a, x: a * x[0] + 2 * x[1], UNIT, ja.Box(0, [1, 1]))
CORNERS = ja.InContext([[0, 0], [1, 0], [1, 0]], lambda context, x: context.y[1] * x[0] + x[1])


def new_axes():
    return Figure().subplots()


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label() == label)
    return found.get_xydata().T


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def numbers(ax):
    return {text.get_text(): tuple(text.xy) for text in ax.texts if hasattr(text, "xy")}


def shades(ax):
    return np.asarray(ax.collections[0].get_array())


def marks(ax, marker):
    return sorted(
        tuple(p) for x in ax.lines if x.get_marker() == marker for p in x.get_xydata().tolist()
    )


def test_a_witness_over_a_line():
    result = ja.sweep(PARABOLAS, CHORD, tasks=np.array([1.0]), inputs=np.array([0.5]))
    ax = new_axes()
    assert plots.witness(PARABOLAS, CHORD, result, ax=ax) is ax
    x, task = line(ax, "task")
    assert (x[0], x[-1]) == (0, 1)
    assert np.array_equal(task, x**2)
    assert np.array_equal(line(ax, "prediction")[1], x)
    assert line(ax, "error 0.25").tolist() == [[0.5, 0.5], [0.25, 0.5]]
    assert numbers(ax) == {"1": (1, 1), "2": (0, 0)}
    assert ax.lines[0].get_linestyle() != ax.lines[1].get_linestyle()


def test_a_zoom_on_the_error_leaves_out_what_is_beyond_it():
    ax = plots.task(PARABOLAS, 1, CHORD, x=0.5, show="error", within=ja.Box(0.6, 2), ax=new_axes())
    x, error = line(ax, "error")
    assert (x[0], x[-1]) == (0.6, 1)
    assert error == pytest.approx(x - x**2, abs=1e-15)
    assert legend(ax) == ["error", "queries, 1 not in view"]
    assert list(numbers(ax)) == ["1"]


def test_a_spike_between_the_samples_shows_if_it_is_marked_and_in_float64():
    needles = ja.Family(lambda c, x: jnp.maximum(1 - abs(x - c) * 1e12, 0), UNIT, UNIT)
    assert line(plots.task(needles, 0.3, ax=new_axes()), "task")[1].max() == 0
    assert line(plots.task(needles, 0.3, x=0.3, ax=new_axes()), "task")[1].max() == 1


def test_crowded_numbers_stay_apart_and_inside():
    crowd = ja.InContext(np.linspace(1, 0.999, 40), lambda context, x: 0.0)
    ax = plots.task(PARABOLAS, 1, crowd, ax=new_axes())
    ax.figure.draw_without_rendering()
    boxes = [matplotlib.text.Text.get_window_extent(text) for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(ax.bbox.x0 <= box.x0 and box.x1 <= ax.bbox.x1 for box in boxes)
    assert f"queries, the first {len(boxes)} numbered" in legend(ax)


def test_a_query_outside_the_domain_is_counted():
    stray = ja.InContext([1.5, 0.0], CHORD.predict)
    assert "queries, 1 not in view" in legend(plots.task(PARABOLAS, 1, stray, ax=new_axes()))


def test_a_coordinate_without_width_is_passed_over():
    edge = ja.Family(SQUARE.fn, UNIT, ja.Box([1, 0], [1, 1]))
    x, task = line(plots.task(edge, 0.5, ax=new_axes()), "task")
    assert np.array_equal(task, 0.5 + 2 * x)
    point = plots.task(ja.Family(PARABOLAS.fn, UNIT, ja.Box(1, 1)), 0.5, ax=new_axes())
    assert set(marks(point, "s")) == {(1, 0.5)}


def test_a_plane_has_the_first_coordinate_across():
    ax = plots.task(SQUARE, 0.5, CORNERS, x=[0.25, 1], ax=new_axes())
    assert shades(ax)[[0, 0, -1], [0, -1, 0]].tolist() == [0, 0.5, 2]
    assert numbers(ax) == {"1": (0, 0), "2,3": (1, 0)}
    assert line(ax, "error 1").tolist() == [[0.25], [1]]
    assert legend(ax) == ["prediction", "error 1", "queries"]


def test_a_slice_goes_through_x_and_says_that_queries_are_projected():
    ax = plots.task(SQUARE, 0.5, CORNERS, x=[0.25, 1], along=1, ax=new_axes())
    x, task = line(ax, "task")
    assert np.array_equal(task, 0.125 + 2 * x)
    assert ax.get_xlabel() == "x[1] (a slice of 2 coordinates)"
    assert "queries, projected" in legend(ax)


def test_two_tasks_on_integers_agree_at_the_queries():
    learner = ja.InContext([0, 1, 5, 6], lambda context, x: 0.0)
    pair = ja.TwoTasks(UNBOUNDED, UNBOUNDED, (2, 5), 3, (1.0, 0.0), 0.0)
    ax = plots.two_tasks(STEPS, learner, pair, ax=new_axes())
    x, gap = line(ax, "one task")[0], line(ax, "one task")[1] - line(ax, "the other")[1]
    assert x.tolist() == list(range(8))
    assert gap.tolist() == [0, 0, 1, 1, 1, 0, 0, 0]
    assert line(ax, "gap 1").tolist() == [[3, 3], [1, 0]]


def test_two_tasks_over_a_plane():
    pair = ja.TwoTasks(UNBOUNDED, UNBOUNDED, (0.0, 1.0), [1, 0], (0.0, 1.0), 0.0)
    ax = plots.two_tasks(SQUARE, ja.InContext([], lambda context, x: 0.0), pair, ax=new_axes())
    assert shades(ax)[-1] == pytest.approx(np.linspace(0, 1, len(shades(ax))))
    assert legend(ax) == ["gap 1"]


def test_a_new_figure_changes_no_setting():
    pyplot.switch_backend("agg")
    before = dict(matplotlib.rcParams)
    ax = plots.task(PARABOLAS, 1)
    pyplot.close(ax.figure)
    assert dict(matplotlib.rcParams) == before


def test_the_figures_of_the_paper():
    assert shades(plots.cubical_path(ax=new_axes())).max() == 3
    for draw, heights in (
        (plots.pointed_value, [0.82, 0.35, 0.6, 0.25, 0.5, 0.4]),
        (plots.address_spike, [0.45, 0.7, 0.3, 0.6, 0.4, 1]),
    ):
        tops = [xy for name, xy in numbers(draw(ax=new_axes())).items() if name]
        assert [y for _, y in tops] == pytest.approx(heights)
        assert 2 / 3 <= tops[-1][0] <= 1


class Known(ja.Family):
    """Its lemmas decide every relation, so `compare` has nothing to measure."""

    def lemmas(self, queries, weights):
        ends = {"IC_G": (4, 5), "A_G": (1, 2), "IC_R": (8, 9), "A_R": (2, 3)}
        for regime, (lower, upper) in ends.items():
            if weights or regime.endswith("G"):
                scale = 1 / queries + (1 / weights if regime.endswith("R") else 0)
                yield ja.Lemma(regime, "lower", ja.Bound(lower * scale, "proved", ""))
                yield ja.Lemma(regime, "upper", ja.Bound(upper * scale, "proved", ""))


KNOWN = Known(PARABOLAS.fn, UNIT, UNIT)


def test_brackets_against_each_budget():
    ax = plots.against_queries(ja.compare(KNOWN, [2, 1]), ax=new_axes())
    assert marks(ax, "s") == [(1, 4), (1, 5), (2, 2), (2, 2.5)]
    assert marks(ax, "o") == [(1, 1), (1, 2), (2, 0.5), (2, 1)]
    assert legend(ax) == ["IC_G", "A_G", "proved end"]
    assert ax.get_ylim()[0] < 0 < 5 < ax.get_ylim()[1]
    assert ax.get_xlim()[0] < 1 < 2 < ax.get_xlim()[1]

    comparisons = ja.compare(KNOWN, 1, [1, 128])
    ax = plots.against_weights(comparisons, ax=new_axes())
    assert marks(ax, "^") == [(1, 4), (1, 6), (128, 2 + 2 / 128), (128, 3 + 3 / 128)]
    assert ax.get_xscale() == "log"
    assert ax.get_xlim()[0] < 1 < 128 < ax.get_xlim()[1]
    assert "IC_R < A_R (proved)" in plots.regimes(comparisons[0], ax=new_axes()).get_xlabel()
    with pytest.raises(ValueError, match=r"share one budget of weights, got \[1, 128\]"):
        plots.against_queries(comparisons)


def test_series_and_strengths_differ_without_colour():
    ax = new_axes()
    ends = [ja.Bound(n, strength, "") for n, strength in enumerate(ja.Strength)]
    points = [(0, Bracket(ends[0], ends[1])), (1, Bracket(ends[2], UNBOUNDED))]
    brackets.draw(ax, {str(n): points for n in range(brackets.MAX_SERIES)})
    *series, proved, numerical, estimated, unbounded = ax.get_legend().legend_handles
    assert len({handle.get_marker() for handle in series}) == brackets.MAX_SERIES
    fills = {(h.get_fillstyle(), h.get_mfc() == "white") for h in (proved, numerical, estimated)}
    assert len(fills) == 3
    assert set(marks(ax, unbounded.get_marker())) == {(1, 2)}
    assert math.isfinite(ax.get_ylim()[1])


def run(lower, **columns):
    settings = {"family": "f", "learner": "a", "measure": "sweep"}
    settings |= {name.replace("_", "."): value for name, value in columns.items()}
    ends = {"lower": lower, "lower_strength": "numerical", "upper_strength": "estimated"}
    return {"id": str(settings), "status": "ok", "upper": None} | ends | settings


def test_a_study_chooses_its_axis_and_series():
    runs = [
        run(n * eps, learner_eps=eps, family_n=n, learner_n=n, measure_seed=seed)
        for eps in (1, 0.1, 0.001)
        for n in (1, 2)
        for seed in range(5)
    ]
    retried, failed = runs[0] | {"status": "failed"}, run(0, family_n=9) | {"status": "failed"}
    ax = plots.study([retried, *runs, failed], ax=new_axes())
    assert (ax.get_xlabel(), ax.get_xscale(), ax.get_yscale()) == ("learner.eps", "log", "log")
    assert legend(ax)[:3] == ["family.n = 1", "family.n = 2", "numerical end"]
    assert marks(ax, "o") == sorted([(1, 2), (0.1, 0.2), (0.001, 0.002)] * 5)
    assert ax.get_title("right") == "runs not shown: 1 failed"
    ax = plots.study(runs, "family.n", where={"learner.eps": 1}, ax=new_axes())
    assert set(marks(ax, "s")) == {(1, 1), (2, 2)}


def test_long_names_slant_above_the_legend():
    ax = plots.study([run(1, learner=f"runs/{n}.safetensors") for n in range(40)], ax=new_axes())
    labels = ax.get_xticklabels()
    assert len(marks(ax, "s")) == 40
    assert len(labels) <= 16
    assert all(label.get_rotation() for label in labels)
    assert ax.get_legend().get_window_extent().y1 < min(x.get_window_extent().y0 for x in labels)


def test_a_real_results_file_while_it_is_written(tmp_path):
    (tmp_path / "s.toml").write_text(
        '[family]\nuse = "SingleTask"\n[measure]\nuse = "compare"\nqueries = [1, 2]\nweights = 16\n'
    )
    results = study.run(tmp_path / "s.toml").results
    with results.open("a") as file:
        file.write(json.dumps(study.read(results)[0])[:50])
    ax = plots.study(results, ax=new_axes())
    assert legend(ax)[:4] == ["IC_G", "A_G", "IC_R", "A_R"]
    assert set(marks(ax, "^")) == {(1, 0), (2, 0)}
    assert marks(plots.study(tmp_path / "s.toml", ax=new_axes()), "^") == marks(ax, "^")
    results.write_text("notes\n")
    with pytest.raises(ValueError, match="is not a run of a study"):
        plots.study(results)


def test_lines_from_before_an_option_share_the_series_of_later_ones():
    settings = {"measure": {"use": "worst_case", "seed": 0}}
    runs = [run(1, family_n=1), run(2, family_n=2, measure_top=1), run(3, family_n=2)]
    runs = [line | {"settings": settings} for line in runs]
    assert not any("top" in text for text in legend(plots.study(runs, ax=new_axes())))


@pytest.mark.parametrize("name", [r"$\oops{$", "a $1 or $2 model", r"\$_<b>"])
def test_names_are_text(name):
    runs = [run(1, family=family, learner=learner) for family in (name, "g") for learner in "ab"]
    for x in ("family", "learner"):
        ax, svg = plots.study(runs, x, ax=new_axes()), io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg, format="svg")
        assert name.replace("<b>", "&lt;b&gt;") + "</text>" in svg.getvalue()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.task(CHORD, 1), "family must be a Family"),
        (lambda: plots.task(PARABOLAS, [1, 2]), "task must have shape"),
        (lambda: plots.task(PARABOLAS, 1, x=[0, 1]), "x must have shape"),
        (lambda: plots.task(PARABOLAS, 1, show="gap"), "show must be one of"),
        (lambda: plots.task(PARABOLAS, 1, show="error"), "needs a learner"),
        (lambda: plots.task(PARABOLAS, 1, along=1), "along must be from 0 to 0"),
        (lambda: plots.task(SQUARE, 1, along=(0, 0)), "two different ones"),
        (lambda: plots.task(PARABOLAS, 1, within=(0, 1)), "within must be a Box"),
        (lambda: plots.task(PARABOLAS, 1, within=ja.Box(2, 3)), "within must overlap"),
        (lambda: plots.task(STEPS, 1, within=ja.Box(2.2, 2.8)), "within must overlap"),
        (lambda: plots.task(PARABOLAS, 1, ax=Figure()), "ax must be one"),
        (lambda: plots.witness(PARABOLAS, CHORD, 0.5), "result must come from"),
        (lambda: plots.two_tasks(PARABOLAS, CHORD, (0, 1)), "pair must come from"),
        (lambda: plots.regimes([]), "use against_queries"),
        (lambda: plots.against_queries([0.5]), "must be the list"),
        (lambda: plots.against_weights(ja.compare(KNOWN, [1, 2])), "must have a weight budget"),
        (lambda: plots.study([]), "at least one run"),
        (lambda: plots.study(paper), "records as study.read gives"),
        (lambda: plots.study([run(1) | {"status": "failed"}]), "all 1 failed"),
        (lambda: plots.study([run(1)], "eps"), "x must name a column"),
        (lambda: plots.study([run(1)], where={"family": "g"}), "family is never 'g'"),
        (lambda: plots.study([run(1, learner=n) for n in range(13)], "family"), "with where="),
    ],
)
def test_bad_arguments_leave_no_figure(draw, message):
    before = pyplot.get_fignums()
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
    assert pyplot.get_fignums() == before
