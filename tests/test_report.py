"""The report: what it says, that it stands alone, and that it harms no other file."""

import base64
import errno
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import jaxadapt as ja
from jaxadapt import paper, report
from jaxadapt.cli import app
from jaxadapt.core.bounds import UNBOUNDED

MARKUP = """</td><script>alert(1)</script>"'><img src=x> & {{ 7 * 7 }} $x^$ 任务"""
EMPTY = paper.Verification([], [])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def verify(*arguments):
    arguments = ["verify", "--scenario", "no-advantage", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_the_command_writes_a_page_that_stands_alone(tmp_path):
    folder = tmp_path / "new" / "folder"
    result = verify("--json", "--report", folder)
    printed, page = json.loads(result.stdout), Page(folder / "report.html")
    assert result.exit_code == 0
    assert str(folder / "report.html") in result.stderr
    assert sorted(contents(folder)) == ["report.html", "report.json"]
    assert json.loads((folder / "report.json").read_text()).items() >= printed.items()

    (claim,), (scenario,) = printed["claims"], printed["scenarios"]
    said = [claim["id"], claim["statement"], *claim["evidence"], scenario["family"]]
    said += [scenario["regimes"]["A_R"]["upper_evidence"], "IC_R = A_R", "Every verdict"]
    assert [text for text in said if text not in page.text] == []
    assert set(page.values("href")) <= {"report.json", *(f"#{id}" for id in page.values("id"))}
    assert page.values("src")
    for source in page.values("src"):
        image = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(image).tag.endswith("svg")

    first = contents(folder)
    (folder / "report.html").write_bytes(first["report.html"][:100])
    assert verify("--report", folder).exit_code == 0
    assert contents(folder) == first


def test_names_and_evidence_stay_text(tmp_path):
    class Named(ja.Family):
        def __repr__(self):
            return MARKUP

    family = Named(lambda a, x: a * x, ja.Box(0, 1), ja.Box(0, 1))
    learner = ja.InContext([], lambda context, x: 0.0)
    result = ja.WorstCase(ja.Bound(1, "numerical", ""), UNBOUNDED, ja.Witness(1.0, 1.0, 0.0, 1.0))
    comparison = ja.compare(paper.SingleTask(), 1)
    regime = replace(comparison["A_G"], lower_bound=ja.Bound(0, "proved", MARKUP))
    regimes = comparison.regimes | {"A_G": replace(regime, upper_bound=UNBOUNDED)}
    comparison = replace(comparison, regimes=regimes, measured={MARKUP: (learner, result)})
    comparison = replace(comparison, unproved={"mine": MARKUP}, cut_short=True)
    claim = paper.Claim(MARKUP, MARKUP, paper.Status.REFUTED, (MARKUP, "\udc80"), False)
    verification = paper.Verification([paper.Scenario(MARKUP, family, comparison)], [claim])

    page = Page(report.write(tmp_path, verification))
    assert "script" not in dict(page.tags)
    assert len(page.values("src")) == 2
    assert page.values("alt")[-1].startswith(MARKUP)
    # The name and the id twice; the family, bound, learner, obstacle, statement, evidence once.
    assert page.text.count(MARKUP) == 10
    assert "cut short by seconds" in page.text
    assert "Not as the manual says" in page.text
    assert "∞" in page.text


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(paper, "verify", lambda *_, **__: pytest.fail("the work started"))


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("name", ["report.html", "report.json"])
@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text('{"scenarios": [], "claims": []}'),
        Path.touch,
        Path.mkdir,
        lambda path: path.symlink_to("elsewhere"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_before_the_work(tmp_path, name, make):
    make(tmp_path / name)
    before = contents(tmp_path)
    result = verify("--report", tmp_path)
    assert result.exit_code == 2
    assert f"{name} is not from a jaxadapt report" in result.stderr
    with pytest.raises(FileExistsError):
        report.write(tmp_path, EMPTY)
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("no_work")
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "it is not a folder" in verify("--report", tmp_path / "file").stderr
    assert verify("--report", tmp_path / "file" / "below").exit_code == 2

    def read_only(**_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("tempfile.TemporaryDirectory", read_only)
    assert f"a report in {tmp_path}: Read-only file system" in verify("--report", tmp_path).stderr


def test_a_full_disk_leaves_the_earlier_report(tmp_path, monkeypatch):
    report.write(tmp_path, EMPTY)
    before, synced = contents(tmp_path), []

    def fill_up(descriptor):
        if synced:  # the first file fits
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr("os.fsync", fill_up)
    claim = paper.Claim("new", "", paper.Status.PROVED, (), True)
    with pytest.raises(OSError, match="No space"):
        report.write(tmp_path, paper.Verification([], [claim]))
    assert contents(tmp_path) == before


def test_only_a_verification_is_written(tmp_path):
    with pytest.raises(TypeError, match="verification must come from"):
        report.write(tmp_path, {"claims": []})
