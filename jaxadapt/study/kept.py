"""What cannot be made again, in a folder beside the results: random tables and trained learners."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxadapt import storage
from jaxadapt.core.learners import Learner
from jaxadapt.paper.hard import RandomTable
from jaxadapt.runtime.hosts import on_all, on_first, on_this_host
from jaxadapt.study.sources import Fingerprints, file_digest


class CannotWrite(OSError):
    """The disk refused a result. That stops the study, where any other error fails one run."""


class Kept:
    """Each file is written whole, before any line that rests on it. Only process 0 touches them."""

    def __init__(self, results: Path, *, writable: bool) -> None:
        self.folder, self.writable = results.with_suffix(".kept"), writable
        self.digests: Fingerprints = {}
        """Of the files that have been read or written."""

    def restore(self, name: str, table: RandomTable) -> None:
        """Give `table` the bits that were first drawn under this name, or keep its own."""

        def write(path: Path) -> None:
            draft = path.with_suffix(".tmp")
            with draft.open("w") as file:
                file.write(table.to_hex())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

        # In place, since a learner in the user's script may hold this very table.
        table.bits = self._fetch(
            name, write, lambda path: RandomTable.from_hex(path.read_text())
        ).bits

    def learner(self, name: str, make: Callable[[], Learner]) -> Learner:
        """The learner kept under this name, which is made first if there is none."""
        made: Any = None
        if self.writable and not on_first("a kept learner", (self.folder / name).exists):
            # All make one, so that none waits long for process 0, whose learner they then take.
            made = on_all("a new learner", on_this_host()(make))
        learner: Learner = self._fetch(name, lambda path: storage.save(path, made), storage.load)
        return learner

    def save(self, name: str, learner: Any) -> None:
        """Keep a learner of this process, in place of any that an unfinished run left."""
        self._write(name, lambda path: storage.save(path, learner))

    def require(self, digests: Fingerprints) -> None:
        """Refuse to go on unless these files are as they were."""
        for name, digest in digests.items():
            path = self.folder / name
            if name not in self.digests and path.is_file():
                self.digests[name] = file_digest(path)
            if self.digests.get(name) != digest:
                raise ValueError(f"{path}, which the results rest on, is missing or has changed")

    def _fetch(self, name: str, write: Callable[[Path], None], read: Callable[[Path], Any]) -> Any:
        def fetch() -> tuple[Any, str]:
            if not (path := self.folder / name).exists() and self.writable:
                self._write(name, write)
            return read(path), file_digest(path)

        value, self.digests[name] = on_first("a kept file", fetch)
        return value

    def _write(self, name: str, write: Callable[[Path], None]) -> None:
        path = self.folder / name
        try:
            self.folder.mkdir(exist_ok=True)
            write(path)
        except OSError as error:
            raise cannot_write(path, error) from error
        self.digests[name] = file_digest(path)


def cannot_write(path: Path, error: OSError) -> CannotWrite:
    return CannotWrite(
        f"cannot write {path}: {error.strerror or error}. Every run that was saved is safe; "
        "run the study again to go on."
    )
