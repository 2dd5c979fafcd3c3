"""The jobs that test_devices.py runs on several devices: `FOLDER DEVICES [PORT PROCESS]`."""

import faulthandler
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxadapt as ja
from jaxadapt import paper, study
from jaxadapt.records import witness_record
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.hosts import OutOfStep, on_first, on_this_host
from jaxadapt.runtime.precision import Precision

UNIT = ja.Box(0, 1)
WAVES = ja.Family(lambda t, x: jnp.sin(9 * t[0] * x + t[1]), ja.Box(0, [1, 1]), UNIT)
CHORD = ja.InContext([0.0, 1.0], lambda c, x: c.y[0] + (c.y[1] - c.y[0]) * x)

STUDY = """
[family]
use = "PointedValue"
queries = 3
hard = { use = "RandomTable", resolution = 7 }
[learner]
use = ["learners.py:broken_in_process_1", "value_reader"]
[measure]
use = "sweep"
tasks = 64
inputs = 64
"""
LEARNERS = """
import jax, jaxadapt as ja
def broken_in_process_1():
    assert jax.process_index() != 1, "no such file here"
    return ja.InContext([], lambda c, x: 0.0)
"""


def answers():
    """What must not depend on the devices. The grids fill neither their tiles nor the devices."""
    family = paper.PointedValue(4, paper.Tent(3))
    results = {
        "function": ja.sweep(WAVES, CHORD, 3301, 77, per_task=True),
        "blocks": ja.sweep(family, paper.value_agent(family, 0.01), 3301, 77, per_task=True),
        "search": ja.worst_case(WAVES, CHORD, seed=3),
    }
    return {
        name: witness_record(result.witness)
        | {"lower": result.lower, "each": np.asarray(result.task_errors).tolist()}
        for name, result in results.items()
    }


def where_calls_ran():
    def call(shared, number):
        key, half = shared
        return jax.lax.axis_index("calls"), number * half + 0 * jax.random.uniform(key)

    calls = ((np.float64(number),) for number in range(7))
    results = map_calls(call, (jax.random.key(0), 0.5), calls, Precision.choose(np.float32))
    return [[int(device), float(value), str(value.dtype)] for device, value in results]


def raised(work):
    try:
        work()
    except (ValueError, OutOfStep) as error:
        return f"{type(error).__name__}: {error}"


def fault():
    """A sweep that stops early must leave the devices ready for the next."""
    family = ja.Family(lambda t, x: jnp.log(t), ja.Box(-1, 1), UNIT)
    return raised(lambda: ja.sweep(family, CHORD, 5000, 64))


def across_processes(folder):
    me = jax.process_index()
    found = {"seeds": raised(lambda: ja.sweep(WAVES, CHORD, 3301, 77, seed=me))}
    if me == 1:  # the other process does not join in, so any collective here would hang
        with on_this_host():
            found["alone"] = where_calls_ran()
    summary = study.run(folder / "study.toml")
    found["study"], found["resumed"] = summary.records, study.run(folder / "study.toml").ran
    found["refused"] = raised(lambda: study.run(folder / "study.toml", folder / "other.jsonl"))
    found["step"] = raised(lambda: on_first(f"topic {me}", list))
    return found


if __name__ == "__main__":
    faulthandler.dump_traceback_later(280, exit=True)  # a hang then says where it is
    folder, (devices, *network) = Path(sys.argv[1]), map(int, sys.argv[2:])
    jax.config.update("jax_num_cpu_devices", devices)
    if network:
        address = f"127.0.0.1:{network[0]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=network[1],
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    found = {"fault": fault(), "answers": answers(), "calls": where_calls_ran()}
    found |= across_processes(folder) if network else {}
    (folder / f"{'-'.join(sys.argv[4:]) or 'one host'}.json").write_text(json.dumps(found))
