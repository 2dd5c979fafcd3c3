import hashlib
import json
import os
from itertools import pairwise
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxadapt as ja
from jaxadapt.nets import Transformer, TransformerPredictor
from jaxadapt.runtime.files import write_atomically

RNG = np.random.default_rng(0)
VERSION_1 = Path(__file__).parent / "data" / "agent_v1.safetensors"


def net(*widths):
    # Transposed, because safetensors writes a buffer as it lies in memory.
    shapes = pairwise(widths)
    return ja.ReluNet.from_layers((RNG.normal(size=s).T, RNG.normal(size=s[1])) for s in shapes)


def transformer():
    heads = [[RNG.normal(size=(rows, 4)) for rows in (2, 2, out)] for out in (3, 1)]
    readout = RNG.normal(size=(1, 4)), [0.5]
    return Transformer.from_layers([(heads, RNG.normal(size=4))], readout, sharpness=1 / 3)


MODELS = {
    "net": net(3, 5, 2),
    "extreme weights": ja.ReluNet.from_layers([([[5e-324, -0.0, 1.7e308]], [1 / 3])]),
    "transformer": transformer(),
    "in context": ja.InContext(RNG.random((2, 2, 3)), net(20, 4, 1)),
    "no queries": ja.InContext([], net(1, 1)),
    "transformer learner": ja.InContext([0.1, 0.7], TransformerPredictor(transformer())),
    "agent": ja.Agent(0.3, [net(2, 3, 1), net(4, 1)], net(7, 4, 1), 3),
    "agent without queries": ja.Agent(None, [], net(1, 1), 0),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, tensors=(), **metadata):
    """The version-1 file at `path`, with some tensors or metadata replaced."""
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        metadata = {**file.metadata(), **metadata}
    tensors = {**safetensors.numpy.load_file(VERSION_1), **dict(tensors)}
    safetensors.numpy.save_file(tensors, path, metadata)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_model_comes_back_bit_for_bit(model, path):
    ja.save(path, model)
    bits = jax.tree.map(lambda leaf: leaf.view(np.uint64), [model, ja.load(str(path))])
    chex.assert_trees_all_equal(*bits, strict=True)
    assert list(path.parent.iterdir()) == [path]


def test_a_version_1_file_still_loads():
    """It asks at 1/4, then at x1 + y1 / 2, and predicts |y2 - x|."""
    agent = ja.load(VERSION_1)
    lines = ja.Family(lambda slope, x: slope * x, ja.Box(0, 1), ja.Box(0, 1))
    context = ja.rollout(lines, agent, 0.5)
    assert context.x.tolist() == [0.25, 0.3125]
    assert agent(context, 1.0) == 1 - 0.15625
    assert (agent.budget, agent.size) == (2, 6)


def test_every_flipped_bit_is_refused(path):
    ja.save(path, ja.load(VERSION_1))
    data = path.read_bytes()
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with pytest.raises(ValueError, match="damaged"):
            ja.load(path)


def test_a_file_is_safetensors_with_the_documented_checksum(path):
    ja.save(path, MODELS["net"])
    with safetensors.safe_open(path, "numpy") as file:
        checksum, weights = file.metadata()["jaxadapt_sha256"], file.get_tensor("model.layers.0.0")
    assert np.array_equal(weights, MODELS["net"].layers[0][0])
    blanked = path.read_bytes().replace(checksum.encode(), b"0" * 64)
    assert hashlib.sha256(blanked).hexdigest() == checksum


def test_every_truncation_is_refused(path):
    data = VERSION_1.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="truncated"):
            ja.load(path)


def test_foreign_files_are_refused(path):
    with path.open("wb") as file:
        np.save(file, np.ones(40))
    with pytest.raises(ValueError, match="not a safetensors file"):
        ja.load(path)
    safetensors.numpy.save_file({"0.weight": np.ones((2, 2))}, path)
    with pytest.raises(ValueError, match="jaxadapt did not write"):
        ja.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, version="3")
    with pytest.raises(ValueError, match=r"version '3'.*Upgrade"):
        ja.load(path)


@pytest.mark.parametrize(
    "damage",
    [
        {"version": "one"},
        {"version": "2"},
        {"contents": "{"},
        {"contents": "3"},
        {"contents": json.dumps({"kind": "Forest"})},
        {"contents": json.dumps({"kind": "ReluNet", "layers": [["missing", "missing"]]})},
        {"contents": json.dumps({"kind": "TransformerPredictor", "transformer": 3})},
        {"tensors": {"model.first": np.array(np.nan)}},
        {"tensors": {"model.predict.layers.0.1": np.zeros(7)}},
    ],
    ids=str,
)
def test_a_damaged_file_is_refused(damage, path):
    rewrite(path, **damage)
    with pytest.raises(ValueError, match="damaged"):
        ja.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=r"model\.predict is a Python function"):
        ja.save(path, ja.InContext([0.5], lambda context, x: x))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        ja.save(path, MODELS["net"])
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_no_file_is_replaced_until_all_are_written(tmp_path):
    (first := tmp_path / "first").write_bytes(b"old")
    with pytest.raises(FileNotFoundError, match="nowhere/second"):
        write_atomically({first: b"new", tmp_path / "nowhere" / "second": b"new"})
    assert (first.read_bytes(), list(tmp_path.iterdir())) == (b"old", [first])


def test_bad_arguments_are_named(path):
    with pytest.raises(TypeError, match="path, the first argument"):
        ja.save(MODELS["net"], path)
    with pytest.raises(TypeError, match="model must be"):
        ja.save(path, np.ones(3))
    with pytest.raises(FileNotFoundError, match="nowhere/net"):
        ja.save(path.parent / "nowhere" / "net", MODELS["net"])
    with pytest.raises(FileNotFoundError, match=path.name):
        ja.load(path)
