"""What a study stores: JSON lines that are only ever appended, and a folder of artifacts."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxadapt import storage
from jaxadapt.core.learners import Learner
from jaxadapt.paper.hard import RandomTable
from jaxadapt.records import Record, to_json
from jaxadapt.runtime.files import write_atomically
from jaxadapt.runtime.hosts import on_all, on_first, on_this_host
from jaxadapt.study.plan import Fingerprints, file_digest

FORMAT, VERSION = "jaxadapt-study", 1

_OPENING = to_json({"format": FORMAT}, indent=None)[:-1].encode()
_FIELDS = {"id": str, "study": str, "status": str, "settings": dict, "sources": dict, "kept": dict}


class CannotWrite(OSError):
    """The disk refused a result. That stops the study, where any other error fails one run."""

    @classmethod
    def of(cls, path: Path, error: OSError) -> "CannotWrite":
        return cls(
            f"cannot write {path}: {error.strerror or error}. Every run that was saved is safe; "
            "run the study again to go on."
        )


def is_study(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".toml"


def results_of(path: str | os.PathLike[str]) -> Path:
    """A results file, given itself or the study whose results are beside it."""
    return (Path(path).with_suffix(".jsonl") if is_study(path) else Path(path)).resolve()


def read(path: str | os.PathLike[str]) -> list[Record]:
    """The saved runs of a study, oldest first. It is safe while the study is running.

    Args:
        path: A results file, or the study whose results lie beside it.

    Returns:
        A dict for each line. A run that was retried has several, and its last counts.

    Raises:
        ValueError: A line is damaged, or of a later format.
        OSError: There is no such file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Path(folder, "new.jsonl").touch()
    ...     read(Path(folder, "new.toml"))
    []
    """
    path = results_of(path)
    return _parsed(path, path.read_bytes())[0]


class Journal:
    """Opening it takes the lock and reads. The file is untouched until `repair` or `append`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = []
        self._lock = FileLock(f"{path}.lock", timeout=0)
        self._size = self._end = 0  # of the file, and of its whole lines
        self._unended = False

    def open(self) -> None:
        try:
            self._lock.acquire()  # the system releases it when its process dies
        except Timeout:
            raise ValueError(f"another process is writing {self.path}; wait for it") from None
        data = self.path.read_bytes() if self.path.exists() else b""
        self.records, self._end = _parsed(self.path, data)
        self._size = len(data)
        self._unended = data[self._end - 1 : self._end] not in (b"", b"\n")

    def close(self) -> None:
        self._lock.release()

    def repair(self) -> None:
        """Drop a torn last line, and show that the file can be written."""
        self._write(b"\n" * self._unended)
        self._unended = False

    def append(self, record: Record) -> None:
        record = {"format": FORMAT, "version": VERSION, **record}
        self._write(to_json(record, indent=None).encode() + b"\n")
        self.records.append(record)

    def _write(self, data: bytes) -> None:
        if self._size != (self.path.stat().st_size if self.path.exists() else 0):
            raise ValueError(f"another program changed {self.path}; run the study again to go on")
        try:
            with self.path.open("ab") as file:
                file.truncate(self._end)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):  # leave whole lines only, for other programs to read
                os.truncate(self.path, self._end)
            raise CannotWrite.of(self.path, error) from error
        self._size = self._end = self._end + len(data)


def _parsed(path: Path, data: bytes) -> tuple[list[Record], int]:
    """The records, and where they end. All that may follow is a line that was being written."""
    records: list[Record] = []
    lines = data.split(b"\n")
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            # After a power cut, the unwritten part of a line may read as zeros.
            if number == len(lines) and _OPENING.startswith(line.split(b"\0")[0][: len(_OPENING)]):
                return records, len(data) - len(line)
            record = None
        records.append(_checked(f"line {number} of {path}", record))
    return records, len(data)


def _checked(where: str, record: object) -> Record:
    if isinstance(record, dict) and record.get("format") == FORMAT:
        if (version := record.get("version")) != VERSION:
            raise ValueError(
                f"{where} has format version {version!r}, and this jaxadapt reads version "
                f"{VERSION}. Upgrade jaxadapt."
            )
        if all(isinstance(record.get(key), kind) for key, kind in _FIELDS.items()):
            return record
    raise ValueError(
        f"{where} is not a run of a study. If it is damaged, delete that line and the run will be "
        "made again; if the file is something else, choose another for the results."
    )


class Artifacts:
    """The `.kept` folder: trained learners and random tables, which cannot be made again.

    Each is written whole, before any line that rests on it. Only process 0 touches them.
    """

    def __init__(self, results: Path, *, writable: bool) -> None:
        self.folder, self.writable = results.with_suffix(".kept"), writable
        self.digests: Fingerprints = {}
        """Of the files that have been read or written."""

    def restore(self, name: str, table: RandomTable) -> None:
        """Give `table` the bits that were first drawn under this name, or keep its own."""
        stored = self._fetch(
            name,
            lambda path: write_atomically({path: table.to_hex().encode()}),
            lambda path: RandomTable.from_hex(path.read_text()),
        )
        table.bits = stored.bits  # in place, since a learner in the user's script may hold `table`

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
            raise CannotWrite.of(path, error) from error
        self.digests[name] = file_digest(path)
