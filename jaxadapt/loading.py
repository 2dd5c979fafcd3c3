"""Objects that users name on the command line or in a study, as `file.py:name` or `module:name`."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any


def load_named(reference: str, folder: Path, scripts: dict[Path, dict[str, Any]]) -> Any:
    """The object that `reference` names. A file is found from `folder`, and run as a script.

    `scripts` remembers the files that have run, so that two names from one share its random draws.
    """
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"expected file.py:name or module:name, got {reference!r}")
    if not source.endswith(".py"):
        try:
            return pkgutil.resolve_name(reference)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot import {reference!r}: {error}") from error

    path = (folder / source).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as for any script, its neighbours can be imported
    try:
        if path not in scripts:
            scripts[path] = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        raise ValueError(f"running {path.name} raised {type(error).__name__}: {error}") from error
    if name not in scripts[path]:
        raise ValueError(f"{path.name} defines no {name!r}")
    return scripts[path][name]
