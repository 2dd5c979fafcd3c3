"""A study loses no finished run, repeats none, and mixes in nothing else."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from studies import ERRORS, LINES, SCRIPT, SWEEP, edit, write

from jaxadapt import study


@pytest.fixture
def done(tmp_path):
    """A finished study and its results."""
    return (path := write(tmp_path)), study.run(path).results


def lowers(path):
    return [record["lower"] for record in study.read(path)]


def assert_refused(path, message, results=None):
    saved = results or path.with_suffix(".jsonl")
    before = saved.read_bytes()
    with pytest.raises(ValueError, match=message):
        study.run(path, results)
    assert saved.read_bytes() == before


def test_a_longer_list_adds_only_its_new_runs(done):
    path, results = done
    before = results.read_bytes()
    assert study.run(path).ran == 0
    edit(path, "[0, 0.25]", "[0.5, 0.25, 0]")
    summary = study.run(path)
    assert summary.ran == 2
    assert [record["lower"] for record in summary.records] == [0.5, 0.75, 1, 1.5, 1.75, 2]
    assert results.read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("kept", "tail", "ran"),
    [(1, b"", 1), (30, b"", 1), (-2, b"", 1), (-1, b"", 0), (0, b"\0" * 99, 1), (9, b"\0" * 9, 1)],
)
def test_a_torn_last_line_costs_at_most_its_own_run(done, kept, tail, ran):
    path, results = done
    *whole, last = results.read_bytes().splitlines(keepends=True)
    results.write_bytes(b"".join(whole) + last[:kept] + tail)
    assert study.run(path).ran == ran
    assert [json.loads(line)["lower"] for line in results.read_text().splitlines()] == ERRORS
    assert results.read_bytes().endswith(b"}\n")


def test_a_killed_process_frees_the_lock_and_loses_nothing(tmp_path):
    dying = (
        "    if value and os.environ.get('DIE'):\n        os.kill(os.getpid(), 9)\n    if value =="
    )
    path = write(tmp_path, script="import os" + SCRIPT.replace("    if value ==", dying))
    command = [sys.executable, "-m", "jaxadapt", "run", path]
    assert subprocess.run(command, env=os.environ | {"DIE": "1"}, check=False).returncode != 0
    assert lowers(path) == ERRORS[:1]
    assert study.run(path).ran == 3
    assert lowers(path) == ERRORS


def test_a_full_disk_stops_the_study_with_whole_lines_only(tmp_path, monkeypatch):
    path, results = write(tmp_path), tmp_path / "study.jsonl"

    def fsync(_):
        if results.read_bytes().count(b"\n") > 2:
            os.truncate(results, results.stat().st_size - 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space left.*run the study again"):
            study.run(path)
    assert [json.loads(line)["lower"] for line in results.read_text().splitlines()] == ERRORS[:2]
    assert study.run(path).ran == 2
    assert lowers(path) == ERRORS


def test_a_second_writer_is_turned_away(tmp_path):
    path = write(tmp_path)
    study.run(path, on_record=lambda _: assert_refused(path, "another process is writing"))
    assert lowers(path) == ERRORS


def test_what_a_writer_without_the_lock_adds_is_not_overwritten(tmp_path):
    path, results = write(tmp_path), tmp_path / "study.jsonl"
    with pytest.raises(ValueError, match="another program changed"):
        study.run(path, on_record=lambda _: results.write_bytes(2 * results.read_bytes()))
    assert lowers(path) == [1, 1]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("study.toml", "tasks = 16", "tasks = 15", "measure.tasks was 16 and is now 15"),
        ("study.toml", "[0, 0.25]", "[0]", "learner.value was 0.25 and is now 0"),
        ("mine.py", "slope * x", "slope * x * x", "mine.py has changed"),
        ("study.jsonl", '"version": 1', '"version": 2', "format version 2"),
        ("study.jsonl", '"lower": 0.75,', '"lower": 0.75', "line 2 of .* is not a run"),
    ],
)
def test_a_change_is_named_and_refused(done, file, old, new, message):
    edit(done[0].with_name(file), old, new)
    assert_refused(done[0], message)


def test_comments_and_moving_the_folder_are_no_change(done, tmp_path):
    edit(tmp_path / "mine.py", "def lines(top=1.0):", "# Lines.\ndef lines( top = 1.0 ):")
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} moved"))
    for suffix in (".toml", ".jsonl"):
        (moved / f"study{suffix}").rename(moved / f"renamed{suffix}")
    assert study.run(moved / "renamed.toml").ran == 0
    assert study.replay(moved / "renamed.jsonl").held == 4


def test_an_imported_neighbour_counts_and_is_never_stale(tmp_path):
    path = write(tmp_path, script="import gain" + SCRIPT.replace("slope *", "gain.G * slope *"))
    (tmp_path / "gain.py").write_text("G = 1")
    study.run(path)
    (tmp_path / "gain.py").write_text("G = 2.0")
    assert_refused(path, "mine.py has changed")
    assert study.run(path, tmp_path / "new.jsonl").records[0]["lower"] == 2


def test_a_declared_file_counts(tmp_path):
    learner = '[learner]\nuse = "mine.py:from_file"\npath = { file = "*.txt" }'
    path = write(tmp_path, f'[family]\nuse = "mine.py:unit"\n{learner}{SWEEP}')
    (tmp_path / "a.txt").write_text("0.25")
    study.run(path)
    (tmp_path / "b.txt").write_text("0.5")
    found = [(record["learner.path"], record["lower"]) for record in study.run(path).records]
    assert found == [("a.txt", 0.75), ("b.txt", 0.5)]
    (tmp_path / "a.txt").write_text("0.1")
    assert_refused(path, "a.txt has changed")


def test_a_file_that_a_script_opens_by_itself_is_caught_by_a_replay(tmp_path):
    reading = "from pathlib import Path\nG = float(Path(__file__).with_name('g.txt').read_text())"
    path = write(tmp_path, script=reading + SCRIPT.replace("slope *", "G * slope *"))
    (tmp_path / "g.txt").write_text("1")
    study.run(path)
    (tmp_path / "g.txt").write_text("3")
    edit(path, "[0, 0.25]", "[0, 0.25, 0.5]")
    assert_refused(path, "no longer holds.*the target is 6.0, and 2.0 was saved")


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b'{"a": 1}', b"\xff\xfe"])
def test_a_foreign_file_is_left_alone(tmp_path, content):
    (tmp_path / "study.jsonl").write_bytes(content)
    assert_refused(write(tmp_path), "line 1 of .* is not a run")


def test_another_studys_results_are_left_alone(done, tmp_path):
    (other := tmp_path / "other.toml").write_text(LINES.replace("[0, 0.25]", "[0, 0.25, 1]"))
    assert_refused(other, "belongs to the study study.toml", done[1])
    assert_refused(other, "results must name a .jsonl file", done[0])


def test_a_failing_run_is_saved_and_the_rest_go_on(tmp_path):
    path = write(tmp_path, LINES.replace("[1.0, 2.0]", "1.0").replace("[0, 0.25]", "[13, 0]"))
    failed, fine = study.run(path).records
    assert (failed["error"], fine["lower"]) == ("RuntimeError: unlucky", 1)
    assert study.run(path).ran == 0
    assert study.run(path, retry_failed=True).ran == 1
    edit(path, "[13, 0]", "[0]")  # a failure is no result, so its setting may go
    assert not study.run(path).failed
