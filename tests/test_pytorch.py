"""A copy of a PyTorch model computes what the model computes now, or is refused."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxadapt.nets import from_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


def stand_in(name, base=object, module="torch.nn.modules.stand_in", **fields):
    """A class shaped like one of PyTorch's, for tests that run without it."""
    return type(name, (base,), {"__module__": module, **fields})


Sequential, ReLU = stand_in("Sequential", list), stand_in("ReLU")
Linear = stand_in("Linear", SimpleNamespace, bias=None, training=True, modules=lambda self: [self])


def test_layers_shaped_like_torchs_import_without_torch():
    weights = np.array([[0.3, -1.1]], np.float32)
    first = Linear(weight=np.array([[1.0], [-1.0]]), bias=np.array([-1.0, 1.0]))
    net = from_torch(Sequential([first, ReLU(), Linear(weight=weights)]))
    assert net([[3.0], [0.0]]).ravel().tolist() == [2 * float(weights[0, 0]), float(weights[0, 1])]
    with pytest.raises(ValueError, match=r"model\[1\] takes 1 inputs but is given 2"):
        from_torch(Sequential([first, first]))
    with pytest.raises(TypeError, match="got dict"):
        from_torch({"0.weight": weights})  # it would not say what lies between the layers


def test_a_weight_hook_runs_on_a_copy_without_torch():
    def mask(self, layer, inputs):
        layer.weight = layer.weight_orig * [1, 0]

    mask.__module__ = "torch.nn.utils.prune"
    hooks = {0: stand_in("Pruning", __call__=mask)()}
    layer = Linear(weight=np.ones((1, 2)), weight_orig=np.array([[3, 4]]), _forward_pre_hooks=hooks)
    assert from_torch(layer)([1.0, 1.0]).tolist() == [3]
    assert layer.weight.tolist() == [[1, 1]]


def test_other_hooks_are_refused_without_torch(monkeypatch):
    model = Sequential([Linear(weight=np.ones((1, 1)), _forward_hooks={0: print})])
    with pytest.raises(ValueError, match=r"model\[0\] has a forward hook, print"):
        from_torch(model)
    model.forward = abs
    with pytest.raises(ValueError, match="model has its forward replaced by abs"):
        from_torch(model)
    registry = SimpleNamespace(_global_forward_pre_hooks={0: print})
    monkeypatch.setitem(sys.modules, "torch.nn.modules.module", registry)
    with pytest.raises(ValueError, match="a global forward hook, print"):
        from_torch(model)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torch.nn.utils.prune")
    torch.manual_seed(0)
    return torch


def mlp(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Sequential(nn.Linear(5, 2))).double()


def test_a_torch_sequential_is_copied_exactly(torch):
    layers = torch.nn
    inner = layers.Sequential(layers.Linear(5, 4, bias=False), layers.Dropout())
    model = layers.Sequential(
        *(layers.ReLU(), layers.Flatten(), layers.Linear(3, 5), layers.ReLU()),
        *(inner, layers.Linear(4, 6), layers.ReLU()),
    )
    with pytest.raises(ValueError, match=r"model\[4\]\[1\] is a Dropout in training mode"):
        from_torch(model)
    net, inputs = from_torch(model.eval()), torch.randn(20, 3).double()
    np.testing.assert_allclose(net(inputs.numpy()), model.double()(inputs).detach(), atol=1e-15)

    class Residual(layers.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    for other in (layers.Tanh(), Residual(layers.Linear(2, 2))):
        with pytest.raises(TypeError, match=rf"model\[1\] must be .* got {type(other).__name__}"):
            from_torch(layers.Sequential(layers.Linear(2, 2), other))


def prune_twice(utils, layer):
    utils.prune.l1_unstructured(layer, "weight", 0.2)
    utils.prune.ln_structured(layer, "weight", 1, n=2, dim=0)


def prune_in_ones_own_way(utils, layer):
    class Positive(utils.prune.BasePruningMethod):
        def compute_mask(self, weights, default_mask):
            return default_mask * (weights > 0)

    Positive.apply(layer, "weight")


def prune_under_a_parametrization(utils, layer):
    utils.parametrizations.weight_norm(layer)
    utils.prune.l1_unstructured(layer.parametrizations.weight, "original1", 0.2)


def squash(utils, layer):
    utils.parametrize.register_parametrization(layer, "bias", sys.modules["torch.nn"].Tanh())


REPARAMETRIZED = {
    "prune": lambda utils, layer: utils.prune.l1_unstructured(layer, "weight", 0.4),
    "prune the bias": lambda utils, layer: utils.prune.l1_unstructured(layer, "bias", 0.5),
    "prune twice": prune_twice,
    "own pruning": prune_in_ones_own_way,
    "weight_norm": lambda utils, layer: utils.weight_norm(layer),
    "new weight_norm": lambda utils, layer: utils.parametrizations.weight_norm(layer),
    "pruned new weight_norm": prune_under_a_parametrization,
    "orthogonal": lambda utils, layer: utils.parametrizations.orthogonal(layer),
}
ONLY_IN_EVALUATION = {
    "spectral_norm": lambda utils, layer: utils.spectral_norm(layer),
    "new spectral_norm": lambda utils, layer: utils.parametrizations.spectral_norm(layer),
    "own parametrization": squash,
}


@pytest.mark.parametrize("loaded", [False, True], ids=["stepped", "loaded"])
@pytest.mark.parametrize("method", REPARAMETRIZED | ONLY_IN_EVALUATION)
def test_the_weights_are_those_of_the_next_forward_pass(torch, method, loaded):
    model, other, inputs = mlp(torch), mlp(torch), torch.randn(20, 3).double()
    for layer in (model[0], model[2][0], other[0], other[2][0]):
        (REPARAMETRIZED | ONLY_IN_EVALUATION)[method](torch.nn.utils, layer)
    model(inputs).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    if loaded:
        model.load_state_dict(other.state_dict())

    def state():
        tensors = model.state_dict() | vars(model[0])
        return {name: value.tolist() for name, value in tensors.items() if torch.is_tensor(value)}

    before = state()
    if method in ONLY_IN_EVALUATION:
        with pytest.raises(ValueError, match=r"model\[0\] has a \w+ in training mode; call"):
            from_torch(model)
        model.eval()
    net = from_torch(model)
    assert state() == before
    np.testing.assert_allclose(net(inputs.numpy()), model(inputs).detach(), rtol=1e-13, atol=1e-15)


def test_weights_that_change_at_each_call_are_refused(torch):
    class Noisy(torch.nn.Module):
        def forward(self, weights):
            return weights + torch.randn_like(weights)

    model = mlp(torch)
    torch.nn.utils.parametrize.register_parametrization(model[0], "weight", Noisy())
    with pytest.raises(ValueError, match=r"model\[0\] .* change from one call to the next"):
        from_torch(model.eval())
    with torch.nn.utils.parametrize.cached(), pytest.raises(ValueError, match="may be stale"):
        from_torch(model)


def doubled(module, inputs, output=None):
    return 2 * (inputs[0] if output is None else output)


@pytest.mark.parametrize("when", ["forward_hook", "forward_pre_hook"])
def test_a_hook_is_refused_wherever_it_is(torch, when):
    model = mlp(torch).append(torch.nn.Identity())
    for module in model.modules():
        with (
            getattr(module, f"register_{when}")(doubled),
            pytest.raises(ValueError, match=r"model\S* has a forward hook, doubled"),
        ):
            from_torch(model)
    with (
        getattr(torch.nn.modules.module, f"register_module_{when}")(doubled),
        pytest.raises(ValueError, match="a global forward hook, doubled"),
    ):
        from_torch(model)
    model[0].register_full_backward_hook(doubled)  # it changes gradients only
    assert from_torch(model).size == 32


def test_a_replaced_forward_is_refused(torch, monkeypatch):
    model = mlp(torch)
    others = [(model[0], torch.nn.Linear(3, 5).forward), (torch.nn.ReLU, lambda self, x: x)]
    for owner, forward in [*((module, torch.tanh) for module in model.modules()), *others]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, "forward", forward)
            with pytest.raises(ValueError, match="has its forward replaced"):
                from_torch(model)
    assert from_torch(model).size == 32
