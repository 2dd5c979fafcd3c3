import io
import subprocess
import sys
from itertools import count
from threading import Event

import pytest

from jaxadapt.runtime.progress import erase_bars, in_threads, progress


@pytest.fixture
def now(monkeypatch):
    """The bars' clock, which a test moves on by itself."""
    time = [0.0]
    monkeypatch.setattr("jaxadapt.runtime.progress.monotonic", lambda: time[0])
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    return time


class Terminal(io.StringIO):
    def isatty(self):
        return True

    @property
    def line(self):
        shown = ""
        for text in self.getvalue().split("\r"):
            shown = text + shown[len(text) :]
        return shown.strip()


def test_a_pipe_gets_no_bar(capsys, now):
    for _ in progress(range(3), "slow"):
        now[0] += 2
    assert capsys.readouterr() == ("", "")


def test_nested_bars_share_a_line_after_a_second_and_leave_nothing(monkeypatch, now):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    seen = []
    for _ in progress(range(2), "[red]outer"):
        for _ in progress((n for n in range(3)), "inner"):
            seen.append(terminal.line)
            now[0] += 0.75
    assert seen[:2] == ["", ""]
    assert [("[red]outer" in line, "inner" in line) for line in seen[2:]] == [
        (True, True),
        (True, False),
        (True, False),
        (True, True),
    ]
    assert "1/2 [4 s]" in seen[-1]
    assert (terminal.line, "\n" in terminal.getvalue()) == ("", False)


def test_an_error_or_a_print_clears_the_line(monkeypatch, now):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    seen = []

    def failing():
        for step in progress(range(9), "work"):
            now[0] += 2
            seen.append(bool(terminal.line))
            if step == 2:
                raise KeyboardInterrupt
            erase_bars()
            seen.append(bool(terminal.line))

    with pytest.raises(KeyboardInterrupt):
        failing()
    assert (seen, terminal.line) == ([False, False, True, False, True], "")


def test_a_notebook_gets_plain_text(monkeypatch, capsys, now):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    for _ in progress(range(3), "slow"):
        now[0] += 2
    shown = capsys.readouterr().err
    assert "2/3" in shown
    assert "\x1b" not in shown


def test_a_quick_loop_does_not_import_the_bars():
    script = (
        "import sys; from jaxadapt.runtime.progress import progress; sys.modules['ipykernel'] = sys"
        "; list(progress([], 'quick')); sys.exit('rich.progress_bar' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_interrupt_stops_the_other_jobs(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    started, stopped = Event(), Event()

    def endless():
        try:
            for _ in progress(count(), "endless"):
                started.set()
        finally:
            stopped.set()

    def interrupted():
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_threads([endless, interrupted], "jobs")
    assert stopped.wait(60)
