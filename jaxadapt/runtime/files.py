"""The one atomic write."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def write_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write temporary files, sync them, then rename: a full disk leaves all old files as they were.

    A symbolic link is followed. An `OSError` names the given path, not the temporary one.
    """
    drafts = {path: path.resolve().with_name(f".{uuid.uuid4().hex}.tmp") for path in contents}
    try:
        for path, draft in drafts.items():
            with draft.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
