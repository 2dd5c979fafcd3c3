"""The memory that a kernel needs, which sets the size of its tiles."""

from typing import NamedTuple


class Footprint(NamedTuple):
    """About how many numbers are held at once for each pair, each task and each input of a tile."""

    pair: int
    task: int
    input: int
