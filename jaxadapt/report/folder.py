"""The two files of a report. They replace an earlier report, and nothing else."""

import os
import tempfile
from importlib.metadata import version
from pathlib import Path

from jaxadapt.paper.verification import Verification
from jaxadapt.records import to_json, verification_record
from jaxadapt.report.page import page

PAGE, DATA = "report.html", "report.json"

_FORMAT = "jaxadapt-report"
_OPENINGS = {
    PAGE: f"<!doctype html>\n<!-- {_FORMAT} -->\n",
    DATA: to_json({"format": _FORMAT}).removesuffix("\n}"),
}
"""How each file begins, which is how a later run knows that it may replace it."""


def prepare(folder: str | os.PathLike[str]) -> Path:
    """Make `folder`, and raise now if `write` would refuse it or could not write there."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryDirectory(dir=folder).cleanup()
        foreign = [name for name in _OPENINGS if not _replaceable(folder / name)]
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"cannot write a report in {folder}: {reason}") from error
    if foreign:
        raise FileExistsError(
            f"{folder / foreign[0]} is not from a jaxadapt report: move it, or use another folder"
        )
    return folder


def write(folder: str | os.PathLike[str], verification: Verification) -> Path:
    """Write `report.html` and `report.json` in `folder`, and return the page's path."""
    if not isinstance(verification, Verification):
        raise TypeError(f"verification must come from paper.verify, got {verification!r}")
    versions = {name: version(name) for name in ("jaxadapt", "jax", "numpy")}
    record = {"format": _FORMAT, "versions": versions} | verification_record(verification)
    texts = {DATA: to_json(record) + "\n", PAGE: _OPENINGS[PAGE] + page(verification, versions)}
    folder = prepare(folder)
    # Both are whole before either moves, so a full disk leaves an earlier report as it was.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as drafts:
        for name, text in texts.items():
            Path(drafts, name).write_bytes(text.encode(errors="backslashreplace"))
        for name in texts:
            Path(drafts, name).replace(folder / name)
    return folder / PAGE


def _replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    opening = _OPENINGS[path.name].encode()
    with path.open("rb") as file:
        return file.read(len(opening)) == opening
