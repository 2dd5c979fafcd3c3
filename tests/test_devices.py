"""One answer on any number of devices and processes, and kernels that lower for accelerators."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import device_jobs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device_jobs import CHORD, WAVES

import jaxadapt as ja
from jaxadapt import paper, study
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.snapshots import Snapshots
from jaxadapt.runtime import hosts
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import trace
from jaxadapt.solvers import search
from jaxadapt.solvers.grid import Tiling, best_inner


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """What one process with three devices found, and two processes with two each."""
    folder = tmp_path_factory.mktemp("devices")
    (folder / "study.toml").write_text(device_jobs.STUDY)
    (folder / "learners.py").write_text(device_jobs.LEARNERS)
    (folder / "other.jsonl").write_text("a shopping list\n")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    processes = [
        subprocess.Popen(
            [sys.executable, device_jobs.__file__, folder, *arguments],
            env=environment | {"JAX_PLATFORMS": "cpu"},
        )
        for arguments in (["3"], ["2", port, "0"], ["2", port, "1"])
    ]
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            expected = device_jobs.answers()
        assert [process.wait(300) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    found = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return SimpleNamespace(found=found, pair=[found["0"], found["1"]], one=expected, folder=folder)


def test_the_answers_are_the_same_to_the_bit(jobs):
    assert jobs.one["blocks"]["lower"] == pytest.approx(4.0**-4, rel=1e-2)
    assert len(jobs.found) == 3
    for found in jobs.found.values():
        assert found["answers"] == jobs.one
        assert found["fault"].startswith("MeasurementError: on task -1.0")


def test_every_device_takes_its_share_of_the_calls(jobs):
    def expected(devices):
        return [[number % devices, number / 2, "float32"] for number in range(7)]

    assert jobs.found["one host"]["calls"] == expected(3)
    assert [found["calls"] for found in jobs.pair] == [expected(4)] * 2
    assert jobs.found["1"]["alone"] == expected(2)


def test_processes_that_disagree_raise_and_do_not_hang(jobs):
    for found in jobs.pair:
        assert "processes 0 and 1 were given different families" in found["seeds"]
        assert found["step"].startswith("OutOfStep")


def test_one_process_writes_a_study_and_all_learn_the_outcome(jobs):
    failed, done = saved = study.read(jobs.folder / "study.toml")
    assert "process 1 failed with AssertionError: no such file here" in failed["error"]
    # Each process drew a table, and the reader is exact only if they then used the same one.
    assert done["lower"] < 1e-12
    assert (done["device"]["count"], done["device"]["processes"]) == (4, 2)
    for found in jobs.pair:
        assert (found["study"], found["resumed"]) == (saved, 0)
        assert "is not a run of a study" in found["refused"]


@pytest.mark.parametrize(
    "work",
    [
        lambda family: ja.train(family, queries=2, weights=20, seconds=1),
        lambda family: ja.compare(family, 2, 20, seconds=1),
        lambda family: ja.certify(family, CHORD, seconds=1),
        lambda family: ja.indistinguishable(family, CHORD),
    ],
    ids=["train", "compare", "certify", "indistinguishable"],
)
def test_work_that_reads_the_clock_stays_on_its_host(work, monkeypatch):
    class Seen(BaseException):
        pass

    def report(task, x):
        with jax.default_device(None):  # a pinned device would hide the answer
            raise Seen(hosts.spans_hosts())

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    family = ja.Family(report, WAVES.tasks, WAVES.domain)
    with pytest.raises(Seen, match="True"):
        ja.worst_case(family, CHORD)
    with pytest.raises(Seen, match="False"):
        work(family)


def problem_for(kernel):
    family = paper.PointedValue(8, paper.Tent(3))
    if kernel == "FunctionKernel":
        return Problem.of(family, paper.value_reader(family))
    if kernel == "BlockKernel":
        return Problem.of(family, paper.value_agent(family, 1e-3))
    rng = np.random.default_rng(0)
    net = ja.ReluNet.from_layers((rng.random((b, a)), rng.random(b)) for a, b in [(5, 64), (64, 1)])
    return Problem.of(family, ja.InContext([0.0, 1.0], net))


def assert_lowers(platform, function, *arguments):
    text = compiled(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert ("f64" in text) == (platform == "cuda")
    assert "custom_call" not in text  # nothing that one backend alone has
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert all("HIGHEST" in line for line in products)
    return products


ACCELERATORS = pytest.mark.parametrize(("platform", "dtype"), [("cuda", "f8"), ("tpu", "f4")])


@ACCELERATORS
@pytest.mark.parametrize("kernel", ["BlockKernel", "LayeredKernel", "FunctionKernel"])
def test_the_sweep_lowers(platform, dtype, kernel):
    with replace(Precision.host(), dtype=np.dtype(dtype)).active():
        kernels = problem_for(kernel).in_two_stages()
        assert type(kernels.prediction).__name__ == kernel
        tiling = Tiling.of(kernels, 2**20, 2**20, platform)
        tasks = np.zeros((tiling.outer, kernels.outer.dim))
        inputs = np.zeros((tiling.tiles, tiling.inner, 1))
        assert_lowers(platform, best_inner, kernels, tasks, inputs, np.int32(1))


@ACCELERATORS
def test_the_search_lowers(platform, dtype):
    with replace(Precision.host(), dtype=np.dtype(dtype)).active():
        problem = problem_for("BlockKernel")
        rows = np.zeros((64, problem.region.dim))
        assert assert_lowers(platform, search._values, problem, rows)
        assert assert_lowers(
            platform, search._projected_adam, problem, rows, np.ones(64), np.int32(4), 0.1
        )


def random_network(*widths):
    rng = np.random.default_rng(0)
    layers = ((rng.normal(size=(b, a)), rng.normal(size=b)) for a, b in pairwise(widths))
    return ja.ReluNet.from_layers(layers)


def wide_function(x, width):
    return jnp.sort(jnp.sin(x * np.arange(width)))[1]


def wide_problem(name):
    family, silent, line = WAVES, lambda c, x: 0.0, np.linspace(0, 1, 2**14)
    if name == "a network of x":
        return family, ja.InContext([], random_network(1, 256, 256, 1))
    if name == "a function of x":
        net = random_network(1, 256, 256, 1)
        return family, ja.InContext([0.5], lambda c, x: c.y[0] * net(x)[0])
    if name == "a function of the context":
        return family, ja.InContext([0.5], lambda c, x: x * wide_function(c.y[0], 2**16))
    if name == "a query function":
        return family, ja.Agent(0.5, lambda c, n: wide_function(c.y[0], 2**16), silent, 2)
    if name == "many queries of a wide family":
        family = ja.Family(lambda t, x: wide_function(t[0] * x, 64), WAVES.tasks, WAVES.domain)
        return family, ja.InContext(line, lambda c, x: c.y[0])
    if name == "a query network":
        return family, ja.Agent(0.5, [random_network(2, 2**16, 4, 1)], silent, 2)
    net = random_network(3, 2**16, 4, 1)
    net.layers[0][0][:, 2] = 0
    return family, ja.InContext([0.5], net)


@pytest.mark.parametrize(
    ("name", "tasks", "inputs"),
    [
        ("a network of x", 4, 2**22),
        ("a function of x", 4, 2**22),
        ("a network of the context", 2**22, 4),
        ("a function of the context", 2**22, 4),
        ("a query network", 2**22, 4),
        ("a query function", 2**22, 4),
        ("many queries of a wide family", 2**22, 4),
    ],
)
def test_an_accelerators_tiles_have_bounded_temporaries(name, tasks, inputs):
    with Precision.host().active():
        kernels = Problem.of(*wide_problem(name)).in_two_stages()
        tiling = Tiling.of(kernels, tasks, inputs, "gpu")
        rows = np.zeros((tiling.outer, 2)), np.zeros((tiling.tiles, tiling.inner, 1))
        program = compiled(best_inner).trace(kernels, *rows, np.int32(1)).lower().compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**29


@pytest.fixture
def tpu(monkeypatch):
    """A default device that calls itself a TPU. The CPU does its work."""
    device, cpu = SimpleNamespace(platform="tpu"), jax.devices("cpu")[0]
    default_device = jax.default_device

    @contextmanager
    def really_the_cpu(_):
        with default_device(cpu):
            yield

    monkeypatch.setattr(jax, "local_devices", lambda backend: [cpu if backend == "cpu" else device])
    monkeypatch.setattr(jax, "default_device", really_the_cpu)
    return device


def test_a_tpu_works_in_float32_and_the_witness_is_float64(tpu):
    assert Snapshots.of(WAVES, CHORD, None).precision == Precision(np.dtype("float32"), tpu)
    assert Precision.choose("float64") == Precision.host()
    result = ja.sweep(WAVES, CHORD, 40, 40, per_task=True)
    assert (result.task_errors == result.task_errors.astype(np.float32)).all()
    (a, b), x = result.witness.task, result.witness.x
    error = abs(np.sin(b) + (np.sin(9 * a + b) - np.sin(b)) * x - np.sin(9 * a * x + b))
    assert result.lower == pytest.approx(error, abs=1e-14)


def test_what_float32_cannot_hold_leaves_the_tpu_for_the_host(tpu):
    family = paper.PointedValue(3, paper.Tent(40))
    reader = paper.value_reader(family)
    assert Snapshots.of(family, reader, None).precision == Precision.host()
    with pytest.raises(ja.PrecisionError, match="40 bits"):
        ja.sweep(family, reader, dtype="float32")


def gaussian_process(points, jitter):
    def kernel(a, b):
        return jnp.exp(-2 * (a[:, None] - b) ** 2)

    def predict(c, x):
        gram = kernel(c.x, c.x) + jitter * jnp.eye(points)
        return kernel(x[None], c.x)[0] @ solve(gram, c.y)

    def solve(gram, y):
        if points < 10:
            return jnp.linalg.solve(gram, y)
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), y)

    return ja.InContext(np.linspace(0, 1, points), predict)


SLOW_WAVES = ja.Family(lambda t, x: jnp.sin(3 * t[0] * x + t[1]), WAVES.tasks, WAVES.domain)
NEED_FLOAT64 = {
    "NaN": gaussian_process(12, 1e-10),
    "noise": gaussian_process(8, 1e-10),
    "a query map": ja.Agent(0.0, lambda c, n: (1e7 * c.y[0] + 1 / 3) % 1, lambda c, x: c.y[1], 2),
    "overflow that no probe meets": ja.InContext(
        [], lambda c, x: jnp.log1p(jnp.exp(jnp.where(x == 0.375, 100, x))) / 100
    ),
}


@pytest.mark.parametrize("learner", NEED_FLOAT64.values(), ids=NEED_FLOAT64)
def test_a_learner_that_needs_float64_leaves_the_tpu(learner, tpu):
    grid = 16, np.linspace(0, 1, 17)
    found, right = (
        ja.sweep(SLOW_WAVES, learner, *grid, per_task=True, dtype=dtype) for dtype in (None, "f8")
    )
    assert found.lower == right.lower
    assert (found.task_errors == right.task_errors).all()
    with pytest.raises(ja.PrecisionError, match="Leave out dtype="):
        ja.sweep(SLOW_WAVES, learner, *grid, dtype="float32")


def test_a_false_peak_that_no_probe_meets_leaves_the_tpu(tpu):
    family = ja.Family(lambda t, x: 0.0, ja.Integers(16), ja.Integers(2**20))

    def predict(context, x):
        return jnp.where(x == 12345, jnp.exp(x * 1e-13) == 1, 0) + 0.5 * (x == 777)

    learner = ja.InContext([], predict)
    assert Snapshots.of(family, learner, None).precision.device is tpu
    assert ja.worst_case(family, learner).lower == 0.5


def test_an_error_below_float32s_rounding_leaves_the_tpu_unless_it_is_zero(tpu):
    lines = ja.Family(lambda t, x: t * x, WAVES.domain, WAVES.domain)
    exact, close = (
        ja.InContext([0.3], lambda c, x, bias=bias: c.y[0] / 0.3 * x + bias * x * (1 - x))
        for bias in (0, 4e-9)
    )
    assert Snapshots.of(lines, exact, None).precision.device is tpu
    assert ja.sweep(lines, close, 8, np.linspace(0, 1, 101)).lower == pytest.approx(1e-9, 1e-6, 0)
    assert Snapshots.of(lines, close, "float32").precision.device is tpu


def without_a_cpu(monkeypatch, device):
    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return [device]

    monkeypatch.setattr(jax, "local_devices", local_devices)


def test_a_gpu_stands_in_for_a_missing_cpu(tpu, monkeypatch):
    gpu = SimpleNamespace(platform="gpu")
    without_a_cpu(monkeypatch, gpu)
    assert Precision.host().device is gpu
    assert WAVES([0.1, 0.2], 0.3) == pytest.approx(np.sin(0.47), abs=1e-15)
    lines = ja.Family(lambda t, x: 0.1 * t * x, ja.Integers(3), ja.Integers(3))
    silent = ja.InContext([0], lambda c, x: 0.0)
    assert ja.worst_case(lines, silent).lower == 0.4
    assert ja.indistinguishable(lines, silent).lower == 0.2
    assert ja.certify(lines, silent).upper == pytest.approx(0.4)


def test_a_tpu_without_a_cpu_says_what_to_set(tpu, monkeypatch):
    without_a_cpu(monkeypatch, tpu)
    with pytest.raises(ja.PrecisionError, match=r"set JAX_PLATFORMS=tpu,cpu\.$"):
        WAVES([0.1, 0.2], 0.3)


def test_a_platform_that_cannot_start_says_what_to_set():
    script = "import jaxadapt as ja; ja.gallery.ramps()(0.5, 0.5)"
    environment = os.environ | {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"JAX_PLATFORMS=cuda. Unset it" in ended.stderr.splitlines()[-1]


def test_lapack_is_looped_on_the_cpu_beside_an_accelerator(tpu, monkeypatch):
    def loops():
        solve = trace(lambda t: jnp.linalg.solve(jnp.diag(t), jnp.ones(2)), np.ones(2))
        return "scan" in str(jax.make_jaxpr(jax.vmap(solve))(np.ones((3, 2))))

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert not loops()
    with Precision.host().active():
        assert loops()
