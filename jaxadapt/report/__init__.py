"""A verification as one self-contained HTML page, beside its JSON."""

from jaxadapt.report.folder import prepare, write

__all__ = ["prepare", "write"]
