"""Batch studies: a product of settings in a TOML file, and one JSON line for each finished run."""

from jaxadapt.study.building import check
from jaxadapt.study.journal import read
from jaxadapt.study.plan import Plan, Run
from jaxadapt.study.replaying import Replayed, replay
from jaxadapt.study.running import Summary, run

__all__ = ["Plan", "Replayed", "Run", "Summary", "check", "read", "replay", "run"]
