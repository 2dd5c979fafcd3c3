"""What a learner has seen of a task."""

import math
from typing import Any, NamedTuple

from jaxadapt.runtime.precision import array_module


class Context(NamedTuple):
    """The queries `x`, of shape (N, *domain shape), and their answers `y`, of shape (N,)."""

    x: Any
    y: Any

    def flat(self) -> Any:
        """(x1, y1, ..., xN, yN), as networks read it."""
        xp = array_module()
        points, answers = xp.asarray(self.x, float), xp.asarray(self.y, float)
        points = points.reshape(len(answers), math.prod(points.shape[1:]))
        return xp.concatenate([points, answers[:, None]], axis=1).ravel()
