"""Networks, and learners made of them, in safetensors files. Loading one runs no code.

The metadata holds `format`, `version`, a checksum of the whole file, and `contents`, a JSON tree
that names the tensors.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxadapt.core.learners import Agent, InContext
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.transformer import Transformer, TransformerPredictor
from jaxadapt.runtime.arguments import Floats, finite_array
from jaxadapt.runtime.files import write_atomically

FORMAT, VERSION = "jaxadapt", 2

# The file's SHA-256 is taken with zeros where it is then written, so it covers the header too.
_CHECKSUM, _BLANK = "jaxadapt_sha256", "0" * 64

Storable = ReluNet | Transformer | TransformerPredictor | InContext | Agent

# Each kind is stored as the arguments of its constructor, which checks them again on loading.
_CONSTRUCTORS: dict[str, Any] = {
    "ReluNet": ReluNet.from_layers,
    "Transformer": Transformer.from_layers,
    "TransformerPredictor": TransformerPredictor,
    "InContext": InContext,
    "Agent": Agent,
}


def save(path: str | os.PathLike[str], model: Storable) -> None:
    """Write a network, or a learner made of networks, to a safetensors file.

    Args:
        path: The file. A failure leaves any old one as it was.
        model: A `ReluNet`, a `Transformer`, a `TransformerPredictor`, or an `InContext` or an
            `Agent` whose maps are all such networks.

    Raises:
        TypeError: `model` is something else, or holds a Python function.
        OSError: The file cannot be written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/net.safetensors", ReluNet.from_layers([([[2.0]], [1.0])]))
    ...     load(f"{folder}/net.safetensors")([3.0])
    array([7.])
    """
    target = _as_path(path)
    if not isinstance(model, Storable):
        raise TypeError(f"model must be a ReluNet, a Transformer or a learner, got {model!r}")
    tensors: dict[str, Floats] = {}
    contents = json.dumps(_described("model", model, tensors))
    metadata = {"format": FORMAT, "version": str(VERSION), "contents": contents}
    data = safetensors.numpy.save(tensors, metadata | {_CHECKSUM: _BLANK})
    data = data.replace(_BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1)
    write_atomically({target: data})


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, bit for bit. It runs no code from the file.

    Args:
        path: The file, from this version of jaxadapt or an earlier one.

    Returns:
        The network or the learner.

    Raises:
        ValueError: The file is damaged, is not jaxadapt's, or has a later format.
        OSError: It cannot be read.

    >>> import tempfile
    >>> learner = InContext([0.5], ReluNet.from_layers([([[0.0, 1.0, 0.0]], [0.0])]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/learner.safetensors", learner)
    ...     load(f"{folder}/learner.safetensors").budget
    1
    """
    source = _as_path(path)
    data = source.read_bytes()  # once, so that the bytes that are checked are those that are used
    try:
        safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{source} is truncated, damaged or not a safetensors file: {error}"
        ) from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    _require_readable(source, metadata, data)
    try:
        model = _built(json.loads(metadata["contents"]), safetensors.numpy.load(data))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{source} is damaged: {error!r}") from None
    if not isinstance(model, Storable):
        raise ValueError(f"{source} is damaged: it holds neither a network nor a learner")
    return model


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path, the first argument, must be a str or a Path, got {path!r}")
    return Path(path)


def _require_readable(source: Path, metadata: dict[str, str], data: bytes) -> None:
    # First, or a flipped bit could pass for another format or version.
    if (checksum := metadata.get(_CHECKSUM)) is not None:
        blanked = data.replace(checksum.encode(), _BLANK.encode(), 1)
        if hashlib.sha256(blanked).hexdigest() != checksum:
            raise ValueError(f"{source} is damaged: its bytes do not match its checksum")
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{source} is a safetensors file that jaxadapt did not write. Read its tensors with "
            "safetensors.numpy.load_file and pass them to ReluNet.from_layers."
        )
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"{source} has format version {version!r}, and this jaxadapt reads up to version "
            f"{VERSION}. Upgrade jaxadapt to load it."
        )
    if version != ("1" if checksum is None else str(VERSION)):  # version 1 had no checksum
        raise ValueError(f"{source} is damaged: its version, {version!r}, or its checksum is wrong")


def _described(name: str, value: Any, tensors: dict[str, Floats]) -> Any:
    """`value` as JSON. Its arrays go into `tensors`, and their names stand for them."""
    if isinstance(value, Storable):
        kind, arguments = _arguments(value)
        parts = {key: _described(f"{name}.{key}", part, tensors) for key, part in arguments.items()}
        return {"kind": kind, **parts}
    if isinstance(value, tuple | list):
        return [_described(f"{name}.{index}", item, tensors) for index, item in enumerate(value)]
    if isinstance(value, int | float):
        return value
    if callable(value):
        raise TypeError(f"{name} is a Python function, and a file can hold only networks")
    tensors[name] = np.array(finite_array(name, value), order="C")
    return name


def _arguments(model: Storable) -> tuple[str, dict[str, Any]]:
    match model:
        case ReluNet(layers):
            return "ReluNet", {"layers": layers}
        case Transformer(layers, readout, sharpness):
            last = readout.layers[0]
            return "Transformer", {"layers": layers, "readout": last, "sharpness": sharpness}
        case TransformerPredictor(transformer):
            return "TransformerPredictor", {"transformer": transformer}
        case InContext():
            return "InContext", {"points": model.points, "predict": model.predict}
        case Agent():
            names = ("first", "query", "predict", "budget")
            return "Agent", {name: getattr(model, name) for name in names}


def _built(node: Any, tensors: dict[str, Floats]) -> Any:
    if isinstance(node, dict):
        arguments = {key: _built(part, tensors) for key, part in node.items() if key != "kind"}
        return _CONSTRUCTORS[node["kind"]](**arguments)
    if isinstance(node, list):
        return [_built(item, tensors) for item in node]
    return tensors[node] if isinstance(node, str) else node
