"""The families, learners and claims of *Adaptivity Under Realizability Constraints*."""

from jaxadapt.paper.hard import HardFunction, RandomTable, Tent, hard_for
from jaxadapt.paper.hats.address import AddressSpike, address_agent, counterexample
from jaxadapt.paper.hats.value import PointedValue, value_agent, value_reader
from jaxadapt.paper.path.family import CubicalPath, path_agent
from jaxadapt.paper.single import SingleTask

__all__ = [
    "AddressSpike",
    "CubicalPath",
    "HardFunction",
    "PointedValue",
    "RandomTable",
    "SingleTask",
    "Tent",
    "address_agent",
    "counterexample",
    "hard_for",
    "path_agent",
    "value_agent",
    "value_reader",
]
