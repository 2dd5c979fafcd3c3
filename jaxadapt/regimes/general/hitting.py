"""A few columns that hit every row of a boolean matrix, by HiGHS."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from jaxadapt.measure.grid import Indices
from jaxadapt.regimes.general.narrowing import require_time
from jaxadapt.regimes.general.table import distinct_columns

Booleans = NDArray[np.bool_]

_NEW_ENTRIES = 2**12
_INFEASIBLE = 2


def hitting_set(rows: Booleans, active: Booleans, budget: int, deadline: float) -> Indices | None:
    """At most `budget` columns, or None if the `active` rows alone need more.

    HiGHS is slow on long rows and most rows are redundant, so a row joins `active`, which is
    changed in place, only once a solution has missed it.
    """
    sizes, columns = rows.sum(axis=1), np.zeros(0, np.int64)
    while len(missed := np.flatnonzero(~rows[:, columns].any(axis=1))):
        missed = missed[np.argsort(sizes[missed], kind="stable")]
        active[missed[np.cumsum(sizes[missed]) <= _NEW_ENTRIES]] = True
        apart = missed[_disjoint(rows[missed])]
        active[apart] = True
        if len(apart) > budget or (found := _solved(rows[active], budget, deadline)) is None:
            return None
        columns = found
    return columns


def _disjoint(rows: Booleans) -> list[int]:
    """Rows that share no column, so that each needs one of its own."""
    used, chosen = np.zeros(rows.shape[1], bool), []
    for index, row in enumerate(rows):
        if not (used & row).any():
            used |= row
            chosen.append(index)
    return chosen


def _solved(rows: Booleans, budget: int, deadline: float) -> Indices | None:
    columns = distinct_columns(rows)
    ones = np.ones(len(columns))
    hits = LinearConstraint(csr_array(rows[:, columns], dtype=float), lb=1)
    result = milp(
        ones,
        integrality=ones.astype(int),
        bounds=Bounds(0, 1),
        constraints=[hits, LinearConstraint(ones, ub=budget)],
        # Any set within the budget will do; the objective only steers the search.
        options={"time_limit": require_time(deadline), "mip_rel_gap": 1},
    )
    if result.status == _INFEASIBLE:
        return None
    if result.x is None:
        raise TimeoutError
    return columns[result.x > 0.5]
