"""One measurement, as the fields of its line."""

import copy
import json
import platform
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.core.context import Context
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.certify import Certificate
from jaxadapt.nets.relu_net import ReluNet, rectify
from jaxadapt.records import (
    Record,
    bracket_record,
    comparison_record,
    point_record,
    to_json,
    witness_record,
)
from jaxadapt.regimes.comparison import Comparison
from jaxadapt.regimes.indistinguishable import TwoTasks
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.precision import Precision
from jaxadapt.study.catalogue import Settings, built_in

_ON_ALL_HOSTS = ("sweep", "worst_case")


def measured(table: Settings, family: Family, learner: Learner | None, population: bool) -> Any:
    """The result of the measurement that `table` names."""
    options = {key: value for key, value in table.items() if key != "use"}
    measure = built_in("measure", table["use"])
    if learner is not None and table["use"] in _ON_ALL_HOSTS:
        return measure(family, _blind_to_zeros(learner) if population else learner, **options)
    with on_this_host():
        return measure(family, *([] if learner is None else [learner]), **options)


def result_record(result: Any) -> Record:
    if isinstance(result, Comparison):
        record = comparison_record(result)
        columns: Record = {}
        for kind, relation in result.relations().items():
            columns |= {kind: relation.symbol, f"{kind}.strength": relation.strength}
        for name, regime in record["regimes"].items():
            ends = ("lower", "upper", "lower_strength", "upper_strength")
            columns |= {f"{name}.{end}": regime[end] for end in ends}
        record = columns | {"comparison": record}
    elif isinstance(result, TwoTasks):
        pair = {"tasks": point_record(result.tasks), "x": point_record(result.x)}
        pair |= {"values": result.values, "mismatch": result.mismatch}
        record = bracket_record(result) | {"witness": pair}
    else:
        record = bracket_record(result) | {"witness": witness_record(result.witness)}
        record["exhaustive"] = result.exhaustive
        if isinstance(result, Certificate):
            record |= {"stopped": result.stopped, "boxes": result.boxes}
    # Just as it will be read back.
    return dict(json.loads(to_json(record)))


def environment(table: Settings) -> Record:
    """The versions, and the devices that a measurement is given."""
    use = table["use"]
    precision = Precision.choose(table.get("dtype") if use in _ON_ALL_HOSTS else "float64")
    devices = [Precision.host().device] if use == "certify" else precision.devices
    if use not in _ON_ALL_HOSTS:
        devices = [device for device in devices if device.process_index == jax.process_index()]
    return {
        "versions": {name: version(name) for name in ("jaxadapt", "jax", "jaxlib", "numpy")}
        | {"python": platform.python_version()},
        "device": {
            "platform": devices[0].platform,
            "kind": devices[0].device_kind,
            "count": len(devices),
            "processes": len({device.process_index for device in devices}),
            "host": f"{platform.system()} {platform.machine()}",
        },
    }


def _blind_to_zeros(learner: Learner) -> Learner:
    """The same learner, in a form whose compiled code depends on its shape alone.

    A sparse network gets a kernel made for its zeros, which each member of a population has in
    other places. As a plain function its weights are just arguments.
    """
    if not isinstance(net := learner.predict, ReluNet):
        return learner

    def predict(context: Context, x: Any) -> Any:
        (weights, bias), *others = net.layers
        known, x = context.flat(), jnp.ravel(x)
        if weights.shape[1] != len(known) + len(x):
            raise ValueError(f"predict must have {len(known) + len(x)} inputs, got {net.inputs}")
        # The context's share is a term of its own, so it is computed once for each task.
        values = weights[:, : len(known)] @ known + bias + weights[:, len(known) :] @ x
        for weights, bias in others:
            values = weights @ rectify(values) + bias
        return values[0]

    plain_learner = copy.copy(learner)
    plain_learner.predict = predict
    return plain_learner
