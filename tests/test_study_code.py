"""The code that runs is the code in the user's files, and a fault in it is named."""

import importlib
import json
import os
import py_compile
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
from studies import SWEEP, command, edit

import jaxadapt as ja
from jaxadapt import study

RELEASED = Path(__file__).parent / "data" / "study_v1"

# Each gives the family G * x, whose error against 0 is G, and a learner that answers -G.
BODIES = {
    "at the top": "import helper\ndef gain():\n    return helper.G",
    "at trace time": "def gain():\n    import helper\n    return helper.G",
    "in a package": "def gain():\n    from tools.deep import gain\n    return gain()",
    "in a namespace": "def gain():\n    import space.lazy\n    return space.lazy.gain()",
}
OBJECTS = """
import jaxadapt as ja
family = ja.Family(lambda task, x: gain() * x, (), ja.Box(0, 1))
learner = ja.InContext([], lambda context, x: -gain())
zero = ja.InContext([], lambda context, x: 0.0)
def factory():
    import helper
    return ja.Family(lambda task, x: helper.G * x, (), ja.Box(0, 1))
"""


def project(folder, gain, body=BODIES["at trace time"]):
    lazy = "def gain():\n    import helper\n    return helper.G"
    files = {"mine.py": body + OBJECTS, "helper.py": f"G = {gain}", "space/lazy.py": lazy}
    for name, text in (files | {"tools/__init__.py": "", "tools/deep.py": lazy}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def plan(folder, family="mine.py:family", learner="mine.py:zero"):
    text = f"[family]\nuse = {json.dumps(family)}\n[learner]\nuse = {json.dumps(learner)}{SWEEP}"
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


def errors(path, results="study.jsonl"):
    summary = study.run(path, path.with_name(results))
    assert not summary.failed, summary.failed[0]["error"]
    return [record["lower"] for record in summary.records]


def edit_unseen(path, old, new):
    """With the size and the time that a `.pyc` of the old text expects."""
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = path.stat()
    edit(path, old, new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.fixture
def own_imports():
    """Forget what a test imports for itself."""
    yield
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_each_folder_has_its_own_helper_within_one_measurement(tmp_path, body):
    for name, gain in {"a": 1.0, "b": 10.0, "c": 100.0}.items():
        project(tmp_path / name, gain, body)
    families = ["a/mine.py:family", "b/mine.py:family", "a/mine.py:factory", "b/mine.py:factory"]
    path = plan(tmp_path, families, "c/mine.py:learner")
    assert errors(path) == [101, 110, 101, 110]
    assert study.replay(path).held == 4


def test_compare_gives_each_folder_its_own_helper(tmp_path):
    a, b = project(tmp_path / "a", 1.0), project(tmp_path / "b", 10.0)
    learner = f"{b}/mine.py:learner"
    options = ["--learner", learner, "--queries", 0, "--seconds", 1, "--json"]
    (comparison,) = json.loads(command("compare", f"{a}/mine.py:family", *options).stdout)[
        "comparisons"
    ]
    assert {entry["name"]: entry["error"] for entry in comparison["learners"]}[learner] == 11


@pytest.mark.parametrize(
    "body",
    [
        "def gain():\n    import importlib\n    return importlib.import_module('helper').G",
        "import sys\nsys.path.append(__file__[:-7] + 'tools')\nfrom deep import gain",
    ],
    ids=["by name", "from an added folder"],
)
def test_a_study_leaves_no_module_for_the_next(tmp_path, body):
    path = sys.path.copy()
    for gain in (1.0, 2.0):
        assert errors(plan(project(tmp_path / str(gain), gain, body))) == [gain]
    assert sys.path == path
    assert not {"helper", "deep"} & sys.modules.keys()


@pytest.mark.parametrize("place", ["code", "site-packages"])
@pytest.mark.parametrize("source", ["mine.py", "mine"])
def test_an_edit_counts_though_the_process_and_a_pyc_hold_the_old_code(
    tmp_path, monkeypatch, own_imports, place, source
):
    folder = project(tmp_path / place, 1.0, "def gain():\n    return 2.0")
    monkeypatch.syspath_prepend(folder)
    imported = importlib.import_module("mine")
    path = plan(folder, f"{source}:family", f"{source}:zero")
    assert errors(path) == [2]
    edit_unseen(folder / "mine.py", "2.0", "3.0")
    with pytest.raises(ValueError, match=f"{source} has changed"):
        study.run(path)
    assert "the target is 3.0, and 2.0 was saved" in study.replay(path).broken[0]
    assert errors(path, "new.jsonl") == [3]
    assert sys.modules["mine"] is imported


@pytest.mark.parametrize("source", ["mine.py", "mine"])
def test_an_edited_helper_counts(tmp_path, monkeypatch, own_imports, source):
    monkeypatch.syspath_prepend(project(tmp_path, 2.0))
    importlib.import_module("helper")
    edit_unseen(tmp_path / "helper.py", "2.0", "3.0")
    assert errors(plan(tmp_path, f"{source}:family", f"{source}:zero")) == [3]


def test_a_script_sees_the_new_code_of_a_module_that_the_study_names(
    tmp_path, monkeypatch, own_imports
):
    folder = project(tmp_path / "code", 0, "def gain():\n    return 2.0")
    monkeypatch.syspath_prepend(folder)
    importlib.import_module("mine")
    edit_unseen(folder / "mine.py", "2.0", "3.0")
    (tmp_path / "script.py").write_text("from mine import family")
    assert errors(plan(tmp_path, "script.py:family", "mine:learner")) == [6]


def test_an_edit_while_the_study_runs_does_not_reach_a_late_import(tmp_path):
    project(tmp_path / "a", 1.0), project(tmp_path / "b", 2.0)
    path = plan(tmp_path, ["a/mine.py:family", "b/mine.py:family"], "a/mine.py:zero")
    summary = study.run(path, on_record=lambda _: (tmp_path / "b/helper.py").write_text("G = 9.0"))
    assert [record["lower"] for record in summary.records] == [1, 2]


def test_a_data_folder_may_have_a_librarys_name(tmp_path):
    for name in ("numpy", "json"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.py").touch()
    body = "import json, numpy\ndef gain():\n    return numpy.sqrt(json.loads('4'))"
    assert errors(plan(project(tmp_path, 0, body))) == [2]


def test_a_script_may_put_a_checkout_beside_it_on_the_path(tmp_path):
    (package := tmp_path / "clone" / "clone").mkdir(parents=True)
    (package / "__init__.py").write_text("G = 4.0")
    body = "import sys\nsys.path.insert(0, __file__[:-7] + 'clone')\n"
    body += "def gain():\n    from clone import G\n    return G"
    assert errors(plan(project(tmp_path, 0, body), learner="mine.py:learner")) == [8]


def test_code_in_no_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cells", ModuleType("cells"))
    with pytest.raises(ValueError, match="cells is in no file"):
        study.check(plan(project(tmp_path, 1), "cells:family"))


def test_a_study_that_version_0_1_saved_resumes_and_replays(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    path = tmp_path / "study.toml"
    assert study.run(path).ran == 0
    assert study.replay(path).held == 2
    edit(path, "inputs = 16", "inputs = [16, 8]")
    summary = study.run(path)
    assert (summary.ran, [record["lower"] for record in summary.records]) == (2, [3.5, 3.5, 2, 2])
    assert len(list((tmp_path / "study.kept").iterdir())) == 1


def test_a_released_study_of_every_measure_repeats_nothing(tmp_path, monkeypatch):
    shutil.copytree(RELEASED.with_name("study_v1_measures"), tmp_path, dirs_exist_ok=True)
    monkeypatch.delattr("jaxadapt.regimes.training.Population")
    path, kept = tmp_path / "study.toml", tmp_path / "study.kept"
    files = {file: file.read_bytes() for file in kept.iterdir()}
    assert sorted(file.suffix for file in files) == [".hex", ".safetensors"]
    summary = study.run(path)
    assert (summary.ran, len(summary.records), summary.failed) == (0, 9, [])
    report = study.replay(path)
    assert (report.broken, report.held >= 8) == ([], True)

    path.write_text(path.read_text() + '[[measure]]\nuse = "worst_case"\ntop = [1, 2]')
    summary = study.run(path)
    assert (summary.ran, summary.failed) == (2, [])
    assert {file: file.read_bytes() for file in kept.iterdir()} == files


def test_every_released_default_keeps_its_id():
    folder = RELEASED.with_name("study_v1_measures")
    plans = [study.check(folder / name) for name in ("defaults.toml", "path.toml")]
    ids = [run.id for plan in plans for run in plan.runs]
    assert ids == (folder / "ids.txt").read_text().split()


SLIPS = {
    "missing": "NameError: name 'missing' is not defined",
    "{}['slope']": "KeyError: 'slope'",
    "(1).slope": "AttributeError: 'int' object has no attribute 'slope'",
    "1 / 0": "ZeroDivisionError: division by zero",
    "open('absent.txt')": "FileNotFoundError",
    "__import__('absent')": "ModuleNotFoundError",
    "__import__('numpy').linalg.inv([[0.0]])": "LinAlgError",
    "len(1)": "has no len()",
}


def assert_named(result, cause, place):
    assert (result.exit_code, type(result.exception)) == (2, SystemExit)
    line = result.stderr.partition("\n")[0]
    assert cause in line
    assert place in line


@pytest.mark.parametrize("when", ["import", "trace"])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_one_line_with_its_place_and_status_2(tmp_path, monkeypatch, slip, when):
    project(tmp_path, 1, "from helper import gain")
    first = "def gain():" if when == "trace" else "if True:"
    (tmp_path / "helper.py").write_text(f"{first}\n    {slip}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    project(tmp_path / "sound", 1)
    named = SLIPS[slip], f"helper.py, line 2: `{slip}`"
    for arguments in (
        ["mine.py:family"],
        ["mine:family"],
        ["sound/mine.py:family", "--learner", "mine.py:learner"],
    ):
        result = command("compare", *arguments, "--queries", 0, "--seconds", 1)
        assert_named(result, *named)
        assert result.stderr.count("\n") == 1
    assert_named(command("run", plan(tmp_path)), *named)


@pytest.mark.parametrize(
    ("new", "cause", "place"),
    [
        ("G = missing", "NameError", "helper.py, line 1"),
        ("G = (", "SyntaxError", "helper.py, line 1"),
    ],
)
@pytest.mark.parametrize("body", ["at the top", "at trace time"])
def test_replay_tells_broken_code_from_a_broken_witness(tmp_path, body, new, cause, place):
    study.run(path := plan(project(tmp_path, 1.0, BODIES[body])))
    edit(tmp_path / "helper.py", "G = 1.0", new)
    result = command("replay", path)
    assert result.exit_code == 2
    assert cause in result.stdout
    assert place in result.stdout


def test_a_slip_in_a_factory_or_a_hook_is_named(tmp_path):
    script = "import jaxadapt as ja\ndef factory():\n    return missing\nclass Odd(ja.Family):\n"
    script += "    def lemmas(self, *_):\n        return missing\n"
    script += "odd = Odd(lambda task, x: x, (), ja.Box(0, 1))"
    (project(tmp_path, 1) / "odd.py").write_text(script)
    assert_named(command("run", plan(tmp_path, "odd.py:factory")), "NameError", "odd.py, line 3")
    result = command("compare", f"{tmp_path}/odd.py:odd", "--queries", 0)
    assert_named(result, "NameError", "odd.py, line 6")


def test_a_script_that_exits_is_no_success(tmp_path):
    (tmp_path / "mine.py").write_text("import sys\nsys.exit()")
    assert_named(command("run", plan(tmp_path)), "SystemExit", "mine.py, line 2")


def test_in_python_an_error_keeps_its_type_and_gains_its_line():
    def sloped(task, x):
        return task["slope"]

    with pytest.raises(KeyError) as caught:
        ja.Family(sloped, {}, ja.Box(0, 1))({}, 0.5)
    (note,) = (note for note in caught.value.__notes__ if "cannot trace" in note)
    assert note.startswith("JAX cannot trace sloped (test_study_code.py, line ")


def test_a_fault_of_jaxadapt_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.delattr("jaxadapt.regimes.compare.general_rounds")
    result = command("compare", f"{project(tmp_path, 1)}/mine.py:family", "--queries", 0)
    assert type(result.exception) is NameError
