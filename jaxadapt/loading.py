"""Objects that users name on the command line or in a study, as `file.py:name` or `module:name`.

Python keeps one module of each name for the life of a process, and trusts a `.pyc` whose source
has kept its size and its second. Either would run other code than is in the user's files.
"""

import builtins
import copy
import importlib.util
import pkgutil
import runpy
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from jaxadapt.runtime.errors import CodeError, is_installed, one_line

_IMPORTED_AT = time.time()


class UserCode:
    """Inside `with`, users' modules are imported afresh, and each folder sees its own.

    Each file is read once, and each script runs once, so that two names from it share its random
    draws. On leaving, the process gets its own modules and its `sys.path` back.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._texts: dict[Path, bytes] = {}
        self._scripts: dict[Path, dict[str, Any]] = {}
        self._packages: dict[str, tuple[ModuleSpec, list[Path]]] = {}
        self._offered: dict[Path, dict[str, ModuleSpec]] = {}  # top-level modules, by folder
        self._bound: dict[str, ModuleSpec] = {}  # which of those each name stands for now
        self._shelved: dict[tuple[str, Path | None], dict[str, ModuleType]] = {}

    def __enter__(self) -> Self:
        self._path = sys.path.copy()
        sys.meta_path.insert(sys.meta_path.index(FrozenImporter) + 1, self)
        importlib.invalidate_caches()
        return self

    def __exit__(self, *_: object) -> None:
        self._bind(dict.fromkeys(self._bound))
        sys.meta_path.remove(self)
        libraries = [entry for entry in sys.path if entry not in self._path and is_installed(entry)]
        sys.path[:] = self._path + libraries

    def load(self, reference: str) -> Any:
        """The object that `reference` names. A file is found from `folder`, and run as a script."""
        source, _, name = reference.rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError(f"expected file.py:name or module:name, got {reference!r}")
        if not source.endswith(".py"):
            self.package(source)
            try:
                return pkgutil.resolve_name(reference)
            except (Exception, SystemExit) as error:
                raise CodeError(f"cannot import {reference!r}: {one_line(error)}") from error

        path = (self.folder / source).resolve()
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))  # as for any script
        if path not in self._scripts:
            self._offer(path.parent, [str(path.parent), *self._path])
            self._scripts[path] = self._run(path)
        self._activate(path.parent)
        if name not in self._scripts[path]:
            raise ValueError(f"{path.name} defines no {name!r}")
        return self._scripts[path][name]

    def text(self, path: Path) -> bytes:
        """A file as it was first read, which is how it runs, however late it is imported."""
        if path not in self._texts:
            self._texts[path] = path.read_bytes()
        return self._texts[path]

    def package(self, module: str) -> list[Path]:
        """The files of the top-level package of `module`. From now on its name stands for them."""
        top = module.partition(".")[0]
        if top not in self._packages:
            if (spec := self._find(top)) is None:
                return []
            self._packages[top] = spec, _files(spec)
            if _can_reload(spec):
                root = _location(spec).parent
                self._offer(root, [*self._path, str(root)])
                self._offered[root][top] = spec
        spec, files = self._packages[top]
        self._activate(_location(spec).parent)
        return files

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Python calls this for each module that is not loaded. It answers for the user's."""
        if path is None:
            self._follow_path(name)
        if (top := self._bound.get(name.partition(".")[0])) is None:
            return None
        spec = copy.copy(top) if path is None else PathFinder.find_spec(name, path)
        if spec and spec.origin and _is_source(spec):
            spec.loader = _Loader(name, spec.origin, self, _location(top).parent)
        return spec

    def builtins_for(self, folder: Path) -> dict[str, Any]:
        """With these, an `import` finds `folder`'s modules, even in a function that runs later."""

        def import_here(*arguments: Any, **options: Any) -> Any:
            if self in sys.meta_path:
                self._activate(folder)
            return builtins.__import__(*arguments, **options)

        return vars(builtins) | {"__import__": import_here}

    def _run(self, script: Path) -> dict[str, Any]:
        if self.text(script) != script.read_bytes():
            raise ValueError(f"{script.name} changed while it was being loaded; try again")
        names = {"__builtins__": self.builtins_for(script.parent)}
        try:
            return runpy.run_path(str(script), names, run_name=script.stem)
        except (Exception, SystemExit) as error:
            raise CodeError(f"running {script.name} raised {one_line(error)}") from error

    def _find(self, top: str) -> ModuleSpec | None:
        if not top.isidentifier() or top == "jaxadapt":
            return None
        # The path comes first, since a loaded module of this name may be another folder's.
        if top != "__main__" and (spec := _on_path(top, [*self._path, *sys.path])):
            return spec
        return sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)

    def _offer(self, folder: Path, path: list[str]) -> None:
        """Take the modules in `folder` that `path` leads to for the user's, and bind them."""
        offers = self._offered.setdefault(folder, {})
        entries = [] if is_installed(folder) else folder.iterdir()
        for name in {entry.name.removesuffix(".py") for entry in entries}:
            if name.isidentifier() and not _is_loaded_library(name, folder):
                spec = _on_path(name, path)
                if spec and _location(spec).parent == folder:
                    offers[name] = spec
        self._activate(folder)

    def _follow_path(self, name: str) -> None:
        """Bind `name` if it leads to a folder that a script has put on the path."""
        added = {Path(entry).resolve() for entry in sys.path if entry not in self._path}
        if not (found := _on_path(name, sys.path) if added else None):
            return
        root, old = _location(found).parent, self._bound.get(name)
        if root.resolve() not in added or is_installed(root) or (old and root in self._offered):
            return
        for offers in self._offered.values():
            if old and offers.get(name) is old:
                offers[name] = found
        self._bind({name: found})

    def _activate(self, folder: Path) -> None:
        self._bind(self._offered.get(folder, {}))

    def _bind(self, specs: Mapping[str, ModuleSpec | None]) -> None:
        """Swap the modules of these names in `sys.modules`. None stands for the process's own."""
        for top, spec in specs.items():
            if (old := self._bound.get(top)) is spec or _key(top, old) == _key(top, spec):
                continue
            loaded = [name for name in list(sys.modules) if name.partition(".")[0] == top]
            self._shelved[_key(top, old)] = {name: sys.modules.pop(name) for name in loaded}
            sys.modules.update(self._shelved.pop(_key(top, spec), {}))
            self._bound.pop(top, None)
            if spec:
                self._bound[top] = spec


class _Loader(SourceFileLoader):
    """Runs the text that `code` holds for a file, and never a `.pyc`."""

    def __init__(self, name: str, path: str, code: UserCode, folder: Path) -> None:
        super().__init__(name, path)
        self._code, self._folder = code, folder

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._code.text(Path(self.path)), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._code.builtins_for(self._folder)
        super().exec_module(module)


def _on_path(name: str, path: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec and spec.submodule_search_locations:  # those of a namespace would follow `sys.path`
        spec.submodule_search_locations = list(dict.fromkeys(spec.submodule_search_locations))
    return spec


def _location(spec: ModuleSpec) -> Path:
    """A package's folder, or a module's file."""
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))


def _key(top: str, spec: ModuleSpec | None) -> tuple[str, Path | None]:
    return top, None if spec is None else _location(spec).resolve()


def _is_source(spec: ModuleSpec) -> bool:
    return (spec.origin or "").endswith(".py")


def _files(spec: ModuleSpec) -> list[Path]:
    if folders := spec.submodule_search_locations:
        return [path for folder in folders for path in Path(folder).rglob("*.py")]
    return [_location(spec)] if _is_source(spec) else []


def _can_reload(spec: ModuleSpec) -> bool:
    """Not every library can be imported twice, so one is only if it has been written to lately."""
    if not (files := _files(spec)) or spec.name == "__main__":
        return False
    if not is_installed(_location(spec)):
        return True
    return any(max(stat.st_mtime, stat.st_ctime) > _IMPORTED_AT for stat in map(Path.stat, files))


def _is_loaded_library(name: str, folder: Path) -> bool:
    """Such a one stays as it is, though a file or a data folder in `folder` has its name."""
    if name not in sys.modules:
        return False
    if name in ("jaxadapt", "__main__", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules[name], "__file__", None) or ""
    return is_installed(file) or any(folder.glob(f"{name}*.dist-info"))  # pip's --target
