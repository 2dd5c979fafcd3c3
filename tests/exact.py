"""The paper's formulas in exact fractions, written without anything from the package."""

from fractions import Fraction as F
from itertools import product


def forward(layers, x):
    values = [F(v) for v in x]
    for index, (weights, bias) in enumerate(layers):
        if index:
            values = [max(v, 0) for v in values]
        values = [
            F(b) + sum(F(w) * v for w, v in zip(row, values, strict=True) if w)
            for row, b in zip(weights, bias, strict=True)
        ]
    return values


def tent(t, folds):
    t = F(t)
    for _ in range(folds):
        t = 2 * min(t, 1 - t)
    return t


def square(t, folds):
    return F(t) - sum(tent(t, j) / 4**j for j in range(1, folds + 1))


def multiply(a, b, folds):
    return square((F(a) + F(b)) / 2, folds) - square(abs(F(a) - F(b)) / 2, folds)


def bump(corner, side, eta, x):
    """From the distance to the central sub-cube, as in Section 4.2."""
    margin = (F(1, 2) - F(eta)) * side
    distance = max(
        max(low + margin - F(v), F(v) - (low + side - margin), 0)
        for low, v in zip(corner, x, strict=True)
    )
    return max(1 - distance / margin, 0)


def path_value(dim, eta, path, x):
    corner, side, value = [F(0)] * dim, F(1), F(0)
    for child in path:
        side /= 2
        corner = [low + side * (int(child) >> axis & 1) for axis, low in enumerate(corner)]
        value += bump(corner, side, eta, x)
    return value


def all_paths(dim, depth):
    return list(product(range(2**dim), repeat=depth))


def hats_value(queries, delta, heights, address, height, x):
    centres = [F(i / (2 * (queries - 1))) for i in range(queries - 1)] + [F(address)]
    return sum(
        F(y) * max(1 - abs(F(x) - c) / F(delta), 0)
        for y, c in zip([*heights, height], centres, strict=True)
    )


def pointed_value(queries, delta, folds, task, x):
    address, s = float(task["address"]), [float(v) for v in task["s"]]
    return hats_value(queries, delta, [address, *s], address, tent(s[0], folds), x)


def address_spike(queries, delta, folds, task, x):
    s = [float(v) for v in task["s"]]
    address = F(2, 3) + tent(s[0], folds + 1) / 3
    return hats_value(queries, delta, s, address, int(task["bit"]), x)


def run_agent(agent, task_function, x):
    """The queries and the prediction of an agent that is made of networks."""
    point, flat, asked = [F(v) for v in agent.first.ravel()], [], []
    for net in [*agent.query, None]:
        asked.append(point)
        flat += [*point, task_function(point)]
        point = net and forward(net.to_layers(), flat)
    return asked, forward(agent.predict.to_layers(), [*flat, *x])[0]
