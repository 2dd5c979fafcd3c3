"""What a study measures and saves, its replay, and the examples."""

import json
import ntpath
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import ERRORS, SWEEP, command, edit, write

import jaxadapt as ja
from jaxadapt import paper, study
from jaxadapt.regimes.training import Trained

EXAMPLES = Path(__file__).parents[1] / "examples"


def tamper(results, change):
    records = study.read(results)
    change(records[-1])
    results.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_pandas_reads_the_results_in_one_call(tmp_path):
    table = pd.read_json(study.run(write(tmp_path)).results, lines=True, precise_float=True)
    assert list(table["lower"]) == ERRORS
    assert list(table["family.top"]) == [1, 1, 2, 2]
    assert list(table["learner.value"]) == [0, 0.25] * 2
    assert table["upper"].isna().all()
    last = table.iloc[-1]
    assert last["witness"] == {"task": 2, "x": 1, "prediction": 0.25, "target": 2}
    assert (last["measure.seed"], last["lower_strength"]) == (0, "numerical")
    assert last["versions"]["numpy"] == np.__version__
    assert last["device"]["processes"] == 1


def test_the_command_line_and_its_exit_statuses(tmp_path):
    path, results = write(tmp_path), tmp_path / "study.jsonl"
    assert command("run", path, "--dry-run").output.endswith("study.toml: 4 runs\n")
    assert command("replay", path).exit_code == 2
    assert command("run", path).exit_code == 0
    assert command("replay", results).output == "witnesses: 4 hold, 0 do not\n"
    tamper(results, lambda record: record.update(lower=1.76))
    assert command("replay", results).exit_code == 1
    edit(path, "[0, 0.25]", "[0, 0.25, 13]")
    failed = command("run", path, "--results", tmp_path / "elsewhere" / "new.jsonl")
    assert (failed.exit_code, "RuntimeError: unlucky" in failed.output) == (1, True)
    assert study.replay(tmp_path / "elsewhere" / "new.jsonl").held == 4
    edit(path, "tasks", "taks")
    assert command("run", path).exit_code == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(lower=1.750001), "error of 1.75, less than the saved 1.750001"),
        (lambda r: r["witness"].update(x=0.5), "the target is 1.0, and 2.0 was saved"),
        (lambda r: r["witness"].update(prediction=0), "the prediction is 0.25"),
        (lambda r: r["witness"].update(task=4, x=0.5), "not a point of the family"),
        (lambda r: r.pop("witness"), "KeyError"),
    ],
)
def test_replay_finds_a_witness_that_does_not_hold(tmp_path, change, message):
    results = study.run(write(tmp_path)).results
    tamper(results, change)
    report = study.replay(results)
    assert (bool(report), report.held, len(report.broken)) == (False, 3, 1)
    assert message in report.broken[0]


WAVES = """
import jax.numpy as jnp, jaxadapt as ja
waves = ja.Family(lambda _, x: (1 + x) * jnp.sin(9 * x), (), ja.Box(0, 1))
zero = ja.InContext([], lambda context, x: 0.0)
"""
ON_WAVES = '[family]\nuse = "mine.py:waves"\n[learner]\nuse = "mine.py:zero"\n[measure]\n'


def test_every_witness_of_top_is_saved_and_replayed(tmp_path):
    summary = study.run(write(tmp_path, ON_WAVES + 'use = "worst_case"\ntop = [1, 3]', WAVES))
    one, three = summary.records
    assert (one["measure.top"], "witnesses" in one, three["measure.top"]) == (1, False, 3)
    assert three["witnesses"][0] == three["witness"]
    assert len({witness["x"] for witness in three["witnesses"]}) == 3
    assert study.replay(summary.results).held == 4
    tamper(summary.results, lambda record: record["witnesses"][2].update(x=0.25))
    assert "the target is" in study.replay(summary.results).broken[0]


def test_a_line_says_whether_its_run_was_cut_short(tmp_path):
    path = write(tmp_path, ON_WAVES + 'use = "worst_case"\nseconds = [1e-9, 1e6]', WAVES)
    assert command("run", path).stdout.count("cut short by seconds") == 1
    assert [record["cut_short"] for record in study.read(path)] == [True, False]
    assert study.replay(path).held == 2


def test_a_threshold_reaches_certify(tmp_path):
    text = ON_WAVES + 'use = "certify"\ntol = 1e-12\nthreshold = 3'
    (record,) = study.run(write(tmp_path, text, WAVES)).records
    assert (record["stopped"], record["cut_short"]) == ("threshold", False)
    assert record["upper"] < 3


def test_a_task_may_be_any_pytree(tmp_path):
    script = """
import dataclasses, jax, jaxadapt as ja
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    z: object
    a: object
tasks = {10: Pair(ja.Box(1, 2), ja.Integers(3, 2)), 9: (ja.Box(5, 6),)}
odd = ja.Family(lambda t, x: t[10].z * t[10].a.sum() + t[9][0] * x, tasks, ja.Box(0, 1))
zero = ja.InContext([], lambda context, x: 0.0)
"""
    text = f'[family]\nuse = "mine.py:odd"\n[learner]\nuse = "mine.py:zero"{SWEEP}'
    assert study.run(path := write(tmp_path, text, script)).records[0]["lower"] == 14
    assert study.replay(path).held == 1


TREES = {
    "None": None,
    "{'a': None, 'b': (UNIT, None, [FIVE])}": {"a": None, "b": [1, None, [5]]},
    "{(1, 0): FIVE, (0, 2): UNIT}": {"(0, 2)": 1, "(1, 0)": 5},
    "{10: FIVE, 9: {0.5: UNIT}, 8: {None: None}}": {"8": {"null": None}, "9": {"0.5": 1}, "10": 5},
    "{b'z': FIVE, b'a': {frozenset(): UNIT}}": {"b'a'": {"frozenset()": 1}, "b'z'": 5},
    "{np.int64(3): [FIVE, UNIT]}": {"3": [5, 1]},
    "OrderedDict([('z', UNIT), (Side.LEFT, FIVE)])": {"z": 1, "Side.LEFT": 5},
    "OrderedDict([(1, UNIT), ('1', FIVE)])": [1, 5],
    "defaultdict(list, {(2,): FIVE, (1,): Pair(None, UNIT)})": {"(1,)": [None, 1], "(2,)": 5},
    "Backwards(first=FIVE, second=UNIT)": [1, 5],
}
TREE_SCRIPT = """
import enum, jax, jaxadapt as ja, numpy as np
from collections import OrderedDict, defaultdict, namedtuple
Pair, Side = namedtuple("Pair", "a b"), enum.Enum("Side", "LEFT")
class Backwards(dict):
    pass
jax.tree_util.register_pytree_node(
    Backwards,
    lambda d: ((d["second"], d["first"]), None),
    lambda _, leaves: Backwards(first=leaves[1], second=leaves[0]),
)
UNIT, FIVE = ja.Integers(2), ja.Box(4, 5)
family = ja.Family(lambda t, x: sum(jax.tree.leaves(t)) * x, TASKS, ja.Box(0, 1))
zero = ja.InContext([], lambda context, x: 0.0)
"""


@pytest.mark.parametrize(("tasks", "saved"), TREES.items(), ids=TREES)
def test_a_task_may_hold_none_and_keys_of_any_type(tmp_path, tasks, saved):
    text = '[family]\nuse = "mine.py:family"\n[learner]\nuse = "mine.py:zero"\n'
    text += f'[[measure]]\nuse = "indistinguishable"{SWEEP.replace("[measure]", "[[measure]]")}'
    path = write(tmp_path, text, TREE_SCRIPT.replace("TASKS", tasks))
    pair, swept = study.run(path).records
    assert swept["witness"]["task"] == saved
    assert [pair["lower"], swept["lower"]] == pytest.approx([1, 6] if saved else [0, 0])
    edit(path, "inputs = 16", "inputs = [16, 8]")
    assert study.run(path).ran == 1
    assert study.replay(path).held == 3


def test_compare_writes_such_a_task_as_json(tmp_path):
    write(tmp_path, script=TREE_SCRIPT.replace("TASKS", "{(0, 1): (UNIT, None), (0, 0): FIVE}"))
    family, zero = f"{tmp_path}/mine.py:family", f"{tmp_path}/mine.py:zero"
    result = command("compare", family, "--learner", zero, "--queries", 0, "--seconds", 1, "--json")
    learners = json.loads(result.stdout)["comparisons"][0]["learners"]
    (task,) = (entry["witness"]["task"] for entry in learners if entry["name"] == zero)
    assert task == {"(0, 0)": 5, "(0, 1)": [1, None]}


def test_the_results_may_be_on_another_drive(tmp_path, monkeypatch):
    relpath, results = os.path.relpath, tmp_path / "drive" / "results.jsonl"

    def on_windows(path, start=os.curdir):
        return ntpath.relpath("C:/", "D:/") if start == results.parent else relpath(path, start)

    monkeypatch.setattr(os.path, "relpath", on_windows)
    assert command("run", path := write(tmp_path), "--results", results).exit_code == 0
    assert study.read(results)[0]["study"] == path.as_posix()
    assert study.run(path, results).ran == 0
    assert study.replay(results).held == 4


TABLE = """
from jaxadapt import paper
family = paper.PointedValue(3, paper.RandomTable(7))
reader = paper.value_reader(family)
"""


def test_random_bits_are_kept_and_shared_by_a_scripts_objects(tmp_path):
    text = f'[family]\nuse = "mine.py:family"\n[learner]\nuse = "mine.py:reader"{SWEEP}seed = [0]'
    study.run(path := write(tmp_path, text, TABLE))
    edit(path, "[0]", "[0, 1]")
    first, second = study.run(path).records  # the script has drawn other bits by now
    assert max(first["lower"], second["lower"]) < 1e-12
    assert first["kept"] == second["kept"]
    assert study.replay(path).held == 2

    (kept,) = (tmp_path / "study.kept").iterdir()
    kept.write_text(paper.RandomTable(7).to_hex())
    assert "is missing or has changed" in study.replay(path).broken[0]
    with pytest.raises(ValueError, match="is missing or has changed"):
        study.run(path)


def test_a_population_compiles_once_wherever_its_zeros_are(tmp_path, compilations):
    rng, nets = np.random.default_rng(0), []

    def add_checkpoints(*densities):
        for density in densities:
            shapes = (7, 3), (7,), (1, 7), (1,)
            w, b, v, c = (rng.normal(size=s) * (rng.random(s) < density) for s in shapes)
            nets.append(ja.ReluNet.from_layers([(w, b), (v, c)]))
            ja.save(tmp_path / f"{len(nets)}.safetensors", ja.InContext([0.5], nets[-1]))

    path = write(
        tmp_path, f'[family]\nuse = "mine.py:unit"\n[learner]\nuse = "*.safetensors"{SWEEP}'
    )
    add_checkpoints(1, 0.5, 0.7, 0.3, 0.6)
    seen = []
    records = study.run(path, on_record=lambda _: seen.append(len(compilations))).records
    assert 0 < seen[0] == seen[-1]
    for net, record in zip(nets, records, strict=True):
        slope, x = record["witness"]["task"], record["witness"]["x"]
        assert record["lower"] == pytest.approx(abs(net([0.5, slope / 2, x])[0] - slope * x))
        assert record["size"] == net.size

    (tmp_path / "6.safetensors").write_bytes(b"half a file")
    assert "truncated" in study.run(path).failed[0]["error"]
    shutil.copy(tmp_path / "2.safetensors", tmp_path / "1.safetensors")
    assert "1.safetensors changed since the run" in study.replay(path).broken[0]
    with pytest.raises(ValueError, match=r"1\.safetensors has changed"):
        study.run(path)


def test_a_comparison_keeps_the_networks_that_it_trained(tmp_path, monkeypatch):
    half = ja.InContext([], ja.ReluNet.from_layers([([[0.5]], [0.0])]))
    monkeypatch.setattr("jaxadapt.regimes.compare.train_both", lambda *a, **k: Trained(half, None))
    monkeypatch.setattr("jaxadapt.regimes.compare.general_rounds", lambda *a, **k: iter(()))
    text = '[family]\nuse = "mine.py:unit"\n[measure]\nuse = "compare"\nqueries = 0\nweights = 1'
    summary = study.run(write(tmp_path, text))
    assert summary.records[0]["IC_R.upper"] == pytest.approx(0.5, rel=1e-3)
    assert study.replay(summary.results).held == 1
    tamper(summary.results, lambda record: record["comparison"]["learners"][0].update(error=0.6))
    assert not study.replay(summary.results)


def small_example(name, folder):
    """An example with the first value of each list, and short training."""
    assert len(study.check(EXAMPLES / name).runs) > 1
    text = re.sub(r"= \[([^,\]]+).*\]", r"= \1", (EXAMPLES / name).read_text())
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
    (folder / name).write_text(text.replace("steps = 1000", "steps = 100\nseeds = 2"))
    summary = study.run(folder / name)
    assert not summary.failed
    assert study.replay(folder / name)
    return summary


def test_the_example_of_a_users_family(tmp_path):
    summary = small_example("parabolas.toml", tmp_path)
    found, proved, best = summary.records
    assert found["lower"] == pytest.approx(0.25)
    assert proved["lower"] <= 0.25 <= proved["upper"] <= 0.25 + 1e-6
    assert best["lower"] == pytest.approx(0.25)
    tamper(summary.results, lambda record: record["witness"]["tasks"][0].update(b=0.123))
    assert not study.replay(summary.results)


def test_the_example_of_the_value_agent(tmp_path):
    for record in small_example("value_agent.toml", tmp_path).records:
        assert record["lower"] == pytest.approx(4.0**-4, rel=1e-3)


def test_the_example_of_a_comparison(tmp_path):
    thresholds, spikes = small_example("adaptivity.toml", tmp_path).records
    assert (thresholds["general"], thresholds["A_G.upper"]) == ("<", 0)
    assert (spikes["general"], spikes["A_G.lower"]) == ("=", 0.5)


def test_the_example_of_training_keeps_its_learner(tmp_path, monkeypatch):
    (record,) = small_example("training.toml", tmp_path).records
    (name,) = record["kept"]
    assert ja.load(tmp_path / "training.kept" / name).size == record["size"] <= 60

    # As if killed between training and measuring: the learner is not trained again.
    (tmp_path / "training.jsonl").unlink()
    monkeypatch.delattr("jaxadapt.regimes.training.Population")
    assert study.run(tmp_path / "training.toml").records[0]["lower"] == record["lower"]
