"""What a study file may say, and how it is refused."""

import pytest
from studies import LINES, SCRIPT, write

import jaxadapt as ja
from jaxadapt import study

VALUE = """
[family]
use = "PointedValue"
queries = 3
hard = { use = "Tent", folds = 3 }
[learner]
use = "value_agent"
eps = 0.1
[measure]
use = "sweep"
"""
AGENT = 'use = "value_agent"\neps = 0.1'


def runs(folder, text):
    return study.check(write(folder, text)).runs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[measure]", "[measures]", "measures is not a table.*Did you mean 'measure'"),
        ("[family]", "seed = 1\n[family]", "seed is not a table"),
        ('[measure]\nuse = "sweep"', "", r"needs a \[measure\]"),
        (f"[learner]\n{AGENT}", "", r"needs a \[learner\]"),
        ('use = "sweep"', "tasks = 4", "measure must be a table.*use"),
        ('"sweep"', '"compare"\nqueries = 3', "learner would be unused"),
        ('"sweep"', '"swep"', "measure.use = 'swep' is unknown. Did you mean 'sweep'"),
        ('"sweep"', '"mine.py:lines"', "measure.use = 'mine.py:lines' is unknown"),
        ('"sweep"', '"SWEEP"', "Did you mean 'sweep'"),
        ('"sweep"', "3", "measure.use must be a name"),
        ('"sweep"', '"sweep"\ntask = 4', "measure.task is not a key of sweep.*'tasks'"),
        ('"sweep"', '"sweep"\ntasks = [4, 0]', "measure.tasks = 0 is impossible"),
        ('"sweep"', '"sweep"\ntasks = 2.5', "measure.tasks = 2.5 is impossible"),
        ('"sweep"', '"sweep"\nseed = true', "measure.seed = True is impossible"),
        ('"sweep"', '"sweep"\nseed = []', "measure.seed is an empty list"),
        ('"sweep"', '"sweep"\ndtype = "half"', "measure.dtype = 'half' is impossible"),
        ('"sweep"', '"sweep"\ntasks = 1e9\ninputs = 1e9', "tasks times inputs is 1,000,"),
        ('"sweep"', '"worst_case"\ntop = 0', "top = 0 is impossible: it must be from 1 to 1,024$"),
        ('"sweep"', '"worst_case"\ntop = true', "top = True is impossible: it must be a whole"),
        ('"sweep"', '"worst_case"\nseconds = -1', "measure.seconds = -1 is impossible"),
        ('"sweep"', '"certify"\nthreshold = "low"', "'low' is impossible: it must be a number$"),
        (AGENT, 'use = "train"\nqueries = 1\nweights = 9\nadaptive = 1', "must be true or false$"),
        ('"sweep"', '"certify"\ntol = 0', "measure.tol = 0 is impossible"),
        ('"sweep"', '"certify"\nseconds = inf', "measure.seconds must be a finite number"),
        ('"sweep"', '"sweep"\nseed = 2020-01-01', "measure.seed must be a finite number"),
        ('"sweep"', '"sweep"\nseed = { same_as = "family.n" }', "seed.same_as = 'family.n'"),
        ("queries = 3", "queries = [3, 2]", r"family PointedValue\(queries=2.*queries must be"),
        ("queries = 3", "", "family.queries is missing"),
        ("queries = 3", "queries = { from = 3, to = 5 }", "family.queries must be { use"),
        ("queries = 3", "queries = 3 4", "not valid TOML.*line 4"),
        ("folds = 3", "fold = 3", "family.hard.fold is not a key of Tent"),
        ("folds = 3", "folds = 53", "folds must be at most 52"),
        ("eps = 0.1", "eps = -1", r"learner value_agent.*eps must"),
        (AGENT, 'use = "path_agent"', "path_agent.* on PointedValue"),
        (AGENT, 'use = "train"\nqueries = 999\nweights = 9', "queries must be from 0 to"),
        (AGENT, 'use = "train"\nqueries = 2', "learner.weights is missing"),
        (AGENT, 'use = "nets/*.safetensors"', "learner.use = .* matches no file"),
        (AGENT, 'use = "absent.py:zero"', "learner.use: there is no file"),
        (AGENT, 'use = "mine.py:unit"', "learner.use must name a learner"),
        (AGENT, 'use = "mine.py:zero"\nvalue = 1', "learner.value is not a key.*takes none"),
        (AGENT, 'use = "mine.py:constant"\nvalu = 1', "learner.valu is not a key"),
        (AGENT, r'use = "C:\Users\me.py:zero"', "Write paths with /"),
    ],
)
def test_a_fault_is_named_before_anything_is_written(tmp_path, old, new, message):
    assert old in VALUE
    with pytest.raises(ValueError, match=f"^study.toml: .*{message}"):
        study.run(write(tmp_path, VALUE.replace(old, new)))
    assert not list(tmp_path.glob("study.[jk]*"))


def test_too_many_runs_are_refused_with_their_number(tmp_path):
    axes = "".join(f"{key} = {list(range(1, 101))}\n" for key in ("tasks", "inputs", "seed"))
    with pytest.raises(ValueError, match="1,000,000 combinations"):
        runs(tmp_path, VALUE + axes)


def test_every_list_is_an_axis_and_same_as_ties_two_keys(tmp_path):
    text = VALUE.replace("queries = 3", "queries = [3, 4, 3]").replace("= 3 }", "= [1, 2] }")
    found = runs(tmp_path, text + 'seed = { same_as = "family.queries" }')
    assert [
        (run.settings["family"]["hard"]["folds"], run.settings["measure"]["seed"]) for run in found
    ] == [(1, 3), (2, 3), (1, 4), (2, 4)]


def test_a_list_in_a_list_is_one_value(tmp_path):
    (run,) = runs(tmp_path, LINES.replace("[1.0, 2.0]", "1").replace("[0, 0.25]", "[[1, 2]]"))
    assert run.settings["learner"]["value"] == [1, 2]


def test_spelling_out_a_default_is_the_same_run(tmp_path):
    spelled = runs(tmp_path, VALUE + "seed = 0\ninputs = 4.096e3")
    assert [run.id for run in spelled] == [run.id for run in runs(tmp_path, VALUE)]


def test_an_option_added_later_changes_no_id(tmp_path, monkeypatch):
    def ramps(slope=8, height=1.0):  # with another default too
        return ja.Family(lambda a, x: height * slope * x, (), ja.Box(0, 1))

    text = 'measure = { use = "compare", queries = 1 }\n[family]\nuse = "ramps"\n'
    (before,) = runs(tmp_path, text)
    monkeypatch.setattr(ja.gallery, "ramps", ramps)
    same, other = runs(tmp_path, text + "height = [1, 2]")
    assert before.id == same.id == runs(tmp_path, text)[0].id != other.id


def test_files_saved_on_windows_read_the_same(tmp_path):
    def ids(encoding, newline, slash):
        (tmp_path / "code").mkdir(exist_ok=True)
        text = LINES.replace('"mine.py:lines"', f"'code{slash}mine.py:lines'") + "# Größe\n"
        for name, content in {
            "study.toml": text,
            "mine.py": SCRIPT,
            "code/mine.py": SCRIPT,
        }.items():
            (tmp_path / name).write_text(content, encoding, newline=newline)
        return [run.id for run in study.check(tmp_path / "study.toml").runs]

    assert ids("utf-8-sig", "\r\n", "\\") == ids("utf-8", "\n", "/")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        ids("utf-16", "\r\n", "\\")
