"""The runs of a study, each with an identity that covers all that decides its result."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.loading import UserCode
from jaxadapt.study.config import (
    Settings,
    built_in,
    columns,
    combinations,
    completed,
    is_checkpoint,
    is_users,
)

Fingerprints = dict[str, str]


def digest(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Sources(UserCode):
    """Everything is found from `folder`. A fingerprint is taken once, of the text that runs."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._code: dict[str, str] = {}
        self._files: Fingerprints = {}

    def fingerprints(self, settings: Settings) -> Fingerprints:
        """By file or module, for all that `settings` and the tables in it name."""
        found: Fingerprints = {}
        use = settings.get("use", "")
        if is_users(use):
            source = use.rpartition(":")[0]
            found[source] = self._code_digest(source)
        elif name := use if is_checkpoint(use) else not use and settings.get("file"):
            if name not in self._files:
                self._files[name] = file_digest(self.folder / name)
            found[name] = self._files[name]
        for value in settings.values():
            found |= self.fingerprints(value) if isinstance(value, dict) else {}
        return found

    def require_unchanged(self, name: str) -> None:
        """Call it after reading a file, which a training job may have overwritten meanwhile."""
        if (now := file_digest(self.folder / name)) != self._files.setdefault(name, now):
            raise ValueError(f"{name} changed while the study was running")

    def _code_digest(self, source: str) -> str:
        """Of the syntax, so that comments, layout and line endings do not count."""
        if source not in self._code:
            if source.endswith(".py"):
                script = (self.folder / source).resolve()
                texts = self._with_neighbours(script) if script.is_file() else {}
            else:
                texts = {path: self._syntax(path) for path in self.package(source)}
                if not texts and getattr(sys.modules.get(source), "__spec__", True) is None:
                    raise ValueError(f"{source} is in no file to fingerprint; use file.py:name")
            if not texts:  # not remembered, since a script may yet put it on the path
                return digest([])
            self._code[source] = digest([texts[path] for path in sorted(texts)])
        return self._code[source]

    def _syntax(self, path: Path) -> str:
        try:
            return ast.unparse(ast.parse(self.text(path)))
        except (SyntaxError, ValueError):
            return ""  # running it gives the message

    def _with_neighbours(self, script: Path) -> dict[Path, str]:
        """A script, and the modules and packages beside it that it imports, directly or not."""
        texts: dict[Path, str] = {}
        pending = [script]
        while pending:
            if (path := pending.pop()) not in texts:
                texts[path] = self._syntax(path)
                for name in set(_imported(texts[path])) - {"jaxadapt"}:
                    pending += [
                        *script.parent.glob(f"{name}.py"),
                        *(script.parent / name).rglob("*.py"),
                    ]
        return texts


def _imported(text: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One measurement of a study.

    Attributes:
        settings: Its `family`, `learner` and `measure` tables, with one value for each key.
        sources: A fingerprint of each of the user's files behind them.
        id: A hash of both, by which a study knows that the run is saved.

    >>> Run({"family": {"use": "ramps"}, "measure": {"use": "compare", "queries": 2}}, {})
    ramps, compare(queries=2)
    """

    settings: Settings
    sources: Fingerprints

    @cached_property
    def id(self) -> str:
        return digest([self.settings, self.sources])

    def __repr__(self) -> str:
        return ", ".join(map(described, self.settings.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The runs of a study, from `check`.

    Attributes:
        path: The study's file.
        runs: Each `Run`, in the order in which they are made.

    >>> Plan(Path("ramps.toml"), [Run({"family": {"use": "ramps"}}, {})]).runs
    [ramps]
    """

    path: Path
    runs: list[Run]

    @classmethod
    def of(cls, path: Path, sources: Sources) -> "Plan":
        """Read a study and check its keys. This runs the scripts that it names."""
        combined = combinations(path)
        for combination in combined:  # first, or a script could import an old copy of a module
            with suppress(OSError):  # the checks below say what is wrong
                sources.fingerprints(combination)
        tables: dict[str, Settings] = {}  # many runs share each table
        runs: dict[str, Run] = {}
        for combination in combined:
            settings = {}
            for place, table in combination.items():
                if (key := repr((place, table))) not in tables:
                    tables[key] = _completed(place, table, sources)
                settings[place] = tables[key]
            run = Run(settings, sources.fingerprints(settings))
            runs.setdefault(run.id, run)
        return cls(path, list(runs.values()))

    def __repr__(self) -> str:
        return f"{self.path.name}: {len(self.runs):,} runs"


def described(table: Settings) -> str:
    """A table as a call.

    >>> described({"use": "PointedValue", "queries": 3, "hard": {"use": "Tent", "folds": 4}})
    'PointedValue(queries=3, hard=Tent(folds=4))'
    """
    arguments = ", ".join(
        f"{key}={described(value) if isinstance(value, dict) else repr(value)}"
        for key, value in table.items()
        if key != "use"
    )
    if "use" not in table:
        return str(table["file"])
    return f"{table['use']}({arguments})" if arguments else str(table["use"])


def difference(settings: Settings, sources: Fingerprints, runs: list[Run]) -> str:
    """How a saved run differs from the most similar of `runs`."""

    def changes(run: Run) -> list[str]:
        then, now = columns(settings), columns(run.settings)
        return [
            f"{key} was {then.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in then | now
            if repr(then.get(key)) != repr(now.get(key))
        ] + [
            f"{name} has changed"
            for name, old in sources.items()
            if run.sources.get(name, old) != old
        ]

    fewest = min(map(changes, runs), key=len)
    return "; ".join(fewest)


def named(place: str, table: Settings, sources: Sources) -> tuple[Any, bool]:
    """What a table's `use` names, and whether it is a factory that takes the other keys."""
    use = table["use"]
    if place == "learner" and is_checkpoint(use):
        return None, False
    if place == "measure" or not is_users(use):
        return built_in(place, use), True
    try:
        target = sources.load(use)
    except ValueError as error:
        raise ValueError(f"{place}.use: {error}") from error
    if place not in ("family", "learner"):  # such as a hard function, which is callable itself
        return target, len(table) > 1 and callable(target)
    if isinstance(target, Family if place == "family" else Learner):
        return target, False
    if isinstance(target, Family | Learner) or not callable(target):
        raise ValueError(f"{place}.use must name a {place} or a factory, but {use} is {target!r}")
    return target, True


def _completed(place: str, table: Settings, sources: Sources) -> Settings:
    target, is_factory = named(place, table, sources)
    return {
        key: _completed(f"{place}.{key}", value, sources)
        if isinstance(value, dict) and "use" in value
        else value
        for key, value in completed(place, table, target if is_factory else None).items()
    }
