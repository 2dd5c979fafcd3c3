"""The results file: JSON lines that are only ever appended, by one process at a time."""

import json
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from jaxadapt.records import Record, to_json
from jaxadapt.study.kept import cannot_write

FORMAT, VERSION = "jaxadapt-study", 1

_OPENING = to_json({"format": FORMAT}, indent=None)[:-1].encode()
_FIELDS = {"id": str, "study": str, "status": str, "settings": dict, "sources": dict, "kept": dict}


def is_study(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".toml"


def results_of(path: str | os.PathLike[str]) -> Path:
    """A results file, given itself or the study whose results are beside it."""
    return (Path(path).with_suffix(".jsonl") if is_study(path) else Path(path)).resolve()


def read(path: str | os.PathLike[str]) -> list[Record]:
    """The saved runs of a study or a results file. It is safe while the study is running."""
    path = results_of(path)
    return _parsed(path, path.read_bytes())[0]


class Journal:
    """Opening it takes the lock and reads. The file is untouched until `mend` or `append`."""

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

    def mend(self) -> None:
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
            raise cannot_write(self.path, error) from error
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
