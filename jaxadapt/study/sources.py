"""The user's code and files that settings refer to, and their fingerprints."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxadapt.loading import UserCode
from jaxadapt.study.catalogue import Settings, is_checkpoint, is_users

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
