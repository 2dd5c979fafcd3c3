"""The user's code and files that settings refer to, and their fingerprints."""

import ast
import hashlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxadapt.loading import load_named
from jaxadapt.study.catalogue import Settings, is_checkpoint, is_users

Fingerprints = dict[str, str]


def digest(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Sources:
    """Everything is found from `folder`. A script runs once, and a fingerprint is taken once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scripts: dict[Path, dict[str, Any]] = {}
        self._code: dict[str, str] = {}
        self._files: Fingerprints = {}
        self._fresh: set[Path] = set()

    def load(self, reference: str) -> Any:
        self._code_digest(reference.rpartition(":")[0])
        return load_named(reference, self.folder, self._scripts)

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
                texts = _with_neighbours(script) if script.is_file() else {}
                _forget_modules(script.parent, set(texts) - {script} - self._fresh)
                self._fresh |= set(texts) - {script}  # once only, so that scripts share them
            else:
                texts = {path: _syntax(path) for path in _package_files(source)}
            self._code[source] = digest([texts[path] for path in sorted(texts)])
        return self._code[source]


def _syntax(path: Path) -> str:
    try:
        return ast.unparse(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError):
        return ""  # running it gives the message


def _with_neighbours(script: Path) -> dict[Path, str]:
    """A script, and the modules and packages beside it that it imports, directly or not."""
    texts: dict[Path, str] = {}
    pending = [script]
    while pending:
        if (path := pending.pop()) not in texts:
            texts[path] = _syntax(path)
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


def _forget_modules(folder: Path, neighbours: set[Path]) -> None:
    """Have them imported afresh, or a notebook would run old code under a new fingerprint."""
    names = {path.relative_to(folder).parts[0].removesuffix(".py") for path in neighbours}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in names - sys.stdlib_module_names:
            file = Path(getattr(module, "__file__", None) or "")
            if "site-packages" not in file.parts:  # a data folder may share a library's name
                del sys.modules[name]
    if names:
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        importlib.invalidate_caches()


def _package_files(module: str) -> list[Path]:
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "jaxadapt" else None
    if spec is None:
        return []
    if folders := spec.submodule_search_locations:
        return [path for folder in folders for path in Path(folder).rglob("*.py")]
    return [Path(spec.origin)] if spec.origin and spec.origin.endswith(".py") else []
