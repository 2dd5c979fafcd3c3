import time
from itertools import count
from threading import Event

import pytest
from jaxadapt.runtime.progress import progress, side_by_side


def test_a_pipe_gets_no_bar(capsys):
    for _ in progress(range(3), "slow"):
        time.sleep(0.4)
    assert capsys.readouterr() == ("", "")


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
        side_by_side([endless, interrupted], "jobs")
    assert stopped.wait(60)
