"""`convert` on plain PyTorch modules: changing weights, copies, gradients, threads, forks and errors."""

import copy
import gc
import io
import multiprocessing
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import tilemul
from tests.models.small import randomized
from tilemul.torch import NotReproducibleError, convert
from tilemul.torch._library import library

X = torch.linspace(-2, 2, 5 * 64).reshape(5, 64)
every_width = pytest.mark.parametrize("weights", [None, "int8", "int4"])


def network(seed=0):
    return randomized(
        nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 8, bias=False)), seed
    )


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assign(owner, name, value):
    setattr(owner, name, value)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.add_(0.5),
    "one value": lambda layer: layer.weight.data[3].__setitem__(5, 9.0),
    "through a view": lambda layer: layer.weight.T[:7].zero_(),
    "through the state": lambda layer: layer.state_dict()["weight"].neg_(),
    "by an initializer": lambda layer: nn.init.constant_(layer.weight, 0.25),
    "as an output": lambda layer: torch.neg(layer.weight, out=layer.weight),
    "by loading": lambda layer: layer.load_state_dict(network(1)[0].state_dict()),
    "by loading in its place": lambda layer: layer.load_state_dict(network(1)[0].state_dict(), assign=True),
    "a new parameter": lambda layer: assign(layer, "weight", network(1)[0].weight),
    "new data": lambda layer: assign(layer.weight, "data", network(1)[0].weight.data),
    "the bias": lambda layer: layer.bias.data.add_(1),
    "the bias in NumPy": lambda layer: layer.bias.numpy().fill(3),
    "no bias": lambda layer: assign(layer, "bias", None),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@every_width
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_is_never_served_stale(change, weights):
    layer = convert(network(), weights)[0]
    before = layer(X)
    change(layer)
    assert not torch.allclose(layer(X), before, atol=0.2)
    assert_close(
        layer(X), nn.functional.linear(X, layer.weight, layer.bias), atol=0.1 if weights else 1e-5, rtol=0.01
    )


def test_nor_is_one_that_numpy_or_another_process_can_write_to():
    layers = [convert(network())[0] for _ in range(3)]
    own = np.ones((96, 64), np.float32)
    layers[1].weight = nn.Parameter(torch.from_numpy(own))
    aliases = [layers[0].weight.numpy(), own, layers[2].share_memory().weight.numpy()]
    for layer, alias in zip(layers, aliases, strict=True):
        for value in (1, 2):
            alias[value] = value
            assert_close(layer(X), nn.functional.linear(X, torch.tensor(alias), layer.bias))


def test_layers_that_share_a_weight_both_see_its_change():
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
    second.weight = first.weight
    model = convert(nn.Sequential(first, second))
    first.weight.data.copy_(torch.eye(64) * 2)
    assert torch.equal(model(X), X * 4)


@every_width
def test_a_weight_is_packed_once_and_freed_with_its_model(weights):
    def cached():
        gc.collect()
        library.write(lambda: None)  # the writer drops the shards
        return library.scheduler.cache_info().entries

    before, model = cached(), convert(network(), weights)
    misses = library.scheduler.cache_info().misses
    for rows in (1, 2, 5):
        model(X[:rows])
        model.state_dict()
    assert (cached(), library.scheduler.cache_info().misses) == (before + 2, misses)
    model[0].bias.add_(1)
    model(X)
    assert cached() == before + 2
    del model
    assert cached() == before


def test_quantizing_frees_the_floats_and_keeps_a_tied_table_in_8_bits():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 50))
    model[2].weight = model[0].weight
    floats = [weakref.ref(layer.weight) for layer in model]
    convert(model, "int4")
    assert [each() for each in floats] == [None] * 3
    assert model[2].weight is model[0].weight
    assert [layer.weight.quantized.bits for layer in model] == [8, 4, 8]
    assert torch.equal(model[0](torch.tensor([[3, 49]]))[0], model[0].weight[[3, 49]])
    with pytest.raises(IndexError, match="out of range"):
        model[0](torch.tensor([-1]))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_width
def test_a_state_loads_with_the_same_bits_and_into_a_plain_model(weights):
    model, other, plain = convert(network(), weights), convert(network(1), weights), network(1)
    state = through_a_file(model.state_dict())
    assert list(state) == list(plain.state_dict())
    other.load_state_dict(state), plain.load_state_dict(state)
    assert torch.equal(other(X), model(X))
    assert_close(plain(X), model(X), atol=0.05, rtol=0)
    other.load_state_dict(network(2).state_dict())
    assert torch.equal(other(X), convert(network(2), weights)(X))


@every_width
@pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_has_the_same_bits_and_weights_of_its_own(twin_of, weights):
    model = convert(network(), weights)
    twin, expected = twin_of(model), model(X)
    misses = library.scheduler.cache_info().misses
    assert torch.equal(twin(X), expected)
    assert library.scheduler.cache_info().misses == misses + 2  # it packs its weights too
    assert isinstance(twin[3].weight, nn.Parameter)
    twin[3].weight.zero_()
    assert not twin(X).any()
    assert torch.equal(model(X), expected)


@every_width
def test_converting_again_or_moving_nowhere_changes_nothing(weights):
    model = convert(network(), weights)
    expected = model(X)
    assert torch.equal(convert(model.to("cpu").float(), weights)(X), expected)
    assert torch.equal(convert(convert(network(), reproducible=False), weights)(X), expected)


@every_width
def test_inference_mode_empty_and_strided_inputs(weights):
    expected = convert(network(), weights)(X)
    with torch.inference_mode():
        model = convert(network(), weights)
        assert torch.equal(model(X.T.contiguous().T), expected)
        model[3].weight[0].zero_()
        assert not model(X)[:, 0].any()
    assert torch.equal(model[0](input=X[2]), model[0](X)[2])
    assert model(X[:0]).shape == (0, 8)


def gradients(model, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        [slope] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(
            model(x).sin().sum() + slope.square().mean(), list(model.parameters())
        )


@pytest.mark.parametrize("reproducible", [False, True])
def test_first_and_second_gradients_are_pytorchs(reproducible):
    model = convert(network(), reproducible=reproducible)
    assert_close(gradients(model, X), gradients(network(), X), atol=1e-4, rtol=1e-3)
    with torch.enable_grad():
        tracked = model(X)
    assert torch.equal(tracked, model(X))


def test_training_follows_pytorch():
    models = network(), convert(network())
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            with torch.enable_grad():
                model(X).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_close(*(model(X) for model in models))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_gradient_that_cannot_be_given_is_an_error():
    with torch.enable_grad():
        output = convert(network(), "int8")(X).sum()
    with pytest.raises(tilemul.InvalidRequestError, match="no gradient"):
        output.backward()
    model = convert(network())
    with pytest.raises(tilemul.InvalidRequestError, match="forward mode"):
        torch.func.jvp(model, (X,), (X,))
    with pytest.raises(tilemul.InvalidRequestError, match=r"torch\.func"):
        torch.func.jacrev(model)(X)
    with pytest.raises(tilemul.InvalidRequestError, match="traced"):
        torch.jit.trace(model, X)
    with pytest.raises(tilemul.InvalidRequestError, match="compiled"):
        torch.compile(model, backend="eager")(X)


@every_width
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_own_encoder(reproducible, weights):
    plain = randomized(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2))
    model = convert(copy.deepcopy(plain), weights, reproducible)
    x, padding = torch.stack([X, X.flip(0)]), torch.arange(5) >= torch.tensor([[3], [5]])
    found = model(x, src_key_padding_mask=padding)
    assert_close(found[1], plain(x)[1], atol=1 if weights else 1e-5, rtol=0)
    assert not reproducible or torch.equal(found[:1, :3], model(x[:1, :3]))


def test_threads_share_a_model_and_leave_pytorch_alone_elsewhere():
    model = convert(network())
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: model(X[row % 5]).detach(), range(40)))
    assert torch.equal(torch.stack(found), model(X).repeat(8, 1))
    with pytest.raises(NotReproducibleError):
        convert(nn.Softplus())(X)
    assert nn.Softplus()(X).shape == X.shape


@pytest.mark.filterwarnings("ignore:.*fork")
@every_width
def test_a_forked_worker_packs_nothing_and_adds_no_threads_to_pytorchs(weights):
    model, x = (
        convert(randomized(nn.Sequential(nn.Linear(512, 512), nn.GELU())), weights),
        torch.ones(256, 512),
    )
    torch.set_num_threads(2)
    expected, context = model(x), multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def work():
        misses, found = library.scheduler.cache_info().misses, []
        for threads in (2, 1):
            torch.set_num_threads(threads)
            x.exp()
            started = set(os.listdir("/proc/self/task"))
            found.append(torch.equal(model(x), expected) and set(os.listdir("/proc/self/task")) <= started)
        answers.put((found, library.scheduler.cache_info().misses - misses))

    worker = context.Process(target=work, daemon=True)
    worker.start(), worker.join(60)
    assert worker.exitcode == 0
    assert answers.get() == ([True, True], 0)


def with_nan():
    model = network()
    model[3].weight[2, 5] = np.nan
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convert("bert-base"), "torch.nn.Module, not a str"),
        (lambda: convert(network(), "int3"), "weights must be .* not 'int3'"),
        (lambda: convert(network(), [4]), "weights must be"),
        (lambda: convert(network(), None, "yes"), "reproducible must be"),
        (lambda: convert(network().to("meta")), "0.weight is on meta"),
        (lambda: convert(network().double()), "0.weight is torch.float64"),
        (lambda: convert(nn.BatchNorm1d(3, affine=False).double()), "running_mean is torch.float64"),
        (lambda: convert(nn.LazyLinear(3)), "not initialized"),
        (lambda: convert(with_nan(), "int4"), r"layer '3' cannot be quantized.*\[2, 5\]"),
        (lambda: convert(network())(X.double()), "input is torch.float64"),
        (lambda: convert(network())(X.to("meta")), "input is .* on meta"),
        (lambda: convert(network())(X[:, :9]), "do not match"),
        (lambda: convert(network()).half()(X), "weight is now torch.float16"),
        (lambda: convert(network()).to("meta")(X), "weight is now .* on meta"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tilemul.InvalidRequestError, match=message):
        call()


def test_a_model_on_a_gpu_is_refused():
    model, mode = nn.Linear(4, 4), torch._subclasses.FakeTensorMode()
    weight = torch._subclasses.FakeTensor(mode, torch.empty(4, 4, device="meta"), torch.device("cuda:0"))
    model._parameters["weight"] = weight
    with pytest.raises(tilemul.InvalidRequestError, match=r'weight is on cuda.*model.to\("cpu"\)'):
        convert(model)


def test_a_conversion_that_fails_leaves_the_model_as_it_was():
    model = with_nan()
    with pytest.raises(tilemul.InvalidRequestError):
        convert(model, "int8")
    assert torch.equal(model[0](X), network()[0](X))
