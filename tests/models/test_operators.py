"""Functions within a reproducible model: PyTorch's values and gradients, or an error that names them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tilemul.torch import NotReproducibleError, convert

X = torch.linspace(-3, 3, 2 * 4 * 6 * 8).reshape(2, 4, 6, 8).mul(7).sin() * 2
MASK = torch.arange(6) % 4 != 1


class Calling(nn.Module):
    def forward(self, function, x):
        return function(x)


SERVED = {
    "maps": lambda x: x.exp() + x.tanh() + x.erf() + x.sigmoid() + x.sin() * x.cos(),
    "roots": lambda x: (x * x + 1).log() + (x * x + 1).sqrt() + (x * x + 1).rsqrt(),
    "activations": lambda x: (
        F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.leaky_relu(x) + F.relu6(x)
    ),
    "in place": lambda x: F.silu(x * 1, inplace=True) + (x * 1).pow_(2) + (x * 1).sigmoid_(),
    "powers": lambda x: x**2 + x**3 + x**4 + 2**x + (x.abs() + 1) ** x + x.square(),
    "integers as floats": lambda x: x * torch.arange(1, 9).log() * torch.arange(8) ** 0.5,
    "integers": lambda x: x * ((torch.arange(8) ** 2 % 5) @ torch.arange(8) + (x > 0).sum()) / 100,
    "scaled additions": lambda x: torch.add(x, x * x, alpha=0.3) - torch.sub(x, 2, alpha=3) + (1 - x),
    "sums": lambda x: (
        x.sum() + x.sum((0, -1), keepdim=True) + x.mean(1, keepdim=True) + x.mean() + x[0, 0, 0, 0].sum(0)
    ),
    "moments": lambda x: x.var(-1) + x.std(-1, unbiased=False) + x.norm(dim=-1) + x.norm(1, -1),
    "normalize": lambda x: F.normalize(x, dim=1) + F.cosine_similarity(x, x + 1)[:, None],
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x[0, 0, 0, 0].softmax(0),
    "norms": lambda x: F.layer_norm(x, (6, 8), x[0, 0], x[0, 1]) + F.rms_norm(x, (8,)),
    "products": lambda x: x @ x.mT + torch.einsum("bhqd,bhkd->bhqk", x, x) + x[0, 0, 0] @ x[0, 0, 1],
    "added products": lambda x: torch.baddbmm(x[0, :, :, :6], x[0], x[1].mT, beta=2, alpha=0.5),
    "linear": lambda x: F.linear(x, x[0, 0], x[0, 1, :, 0]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, MASK[None], scale=0.1),
    "biased attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6]),
    "grouped attention": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True
    ),
    "broadcast attention": lambda x: F.scaled_dot_product_attention(x, x[:1, :1], x[0], MASK[None]),
    "attention with shared values": lambda x: (
        F.scaled_dot_product_attention(x, x, x[0])
        + F.scaled_dot_product_attention(x, x, x[:1])
        + F.scaled_dot_product_attention(x, x, x[:, :1])
        + F.scaled_dot_product_attention(x, x[:, :2], x[:, :1], enable_gqa=True)
    ),
    "flat attention": lambda x: F.scaled_dot_product_attention(x[0], x[1], x[1], is_causal=True),
    "moves": lambda x: F.pad(x, (1, 1)).roll(1, 0).flip(1).tril()[:, [1, 0]].cumsum(-1).sort().values.amax(0),
}
REFUSED = {
    "convolution": lambda x: F.conv2d(x, torch.ones(1, 4, 2, 2)),
    "softplus": F.softplus,
    "logsumexp": lambda x: x.logsumexp(0),
    "bernoulli.*eval": lambda x: F.dropout(x, 0.5),
    "attention with dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "exp on torch.float64": lambda x: x.double().exp(),
    "sum in torch.float64": lambda x: x.sum(dtype=torch.float64),
    "norm of order 3": lambda x: x.norm(3),
    "randn": lambda x: torch.randn(3),
    "arange": lambda x: torch.arange(0, 1, 0.1),
    "index_put": lambda x: x.index_put((torch.tensor([0, 0]),), x, accumulate=True),
    "scatter_add": lambda x: x.scatter_add(0, torch.zeros(x.shape, dtype=torch.long), x),
    "exp may": lambda x: torch.exp(x, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("function", SERVED.values(), ids=SERVED)
def test_a_function_has_pytorchs_value_and_gradient(function):
    x = X.clone().requires_grad_()
    found, expected = convert(Calling())(function, x), function(x)
    assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(convert(Calling())(function, X), found)
    slopes = [torch.autograd.grad(each.square().mean(), x) for each in (found, expected)]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "function"), REFUSED.items(), ids=REFUSED)
def test_any_other_is_refused_by_name_unless_it_is_left_to_pytorch(name, function):
    with pytest.raises(NotReproducibleError, match=f"{name}.*reproducible=False"):
        convert(Calling())(function, X)
    assert convert(Calling(), reproducible=False)(function, X).shape == function(X).shape


def test_a_scaled_addition_rounds_twice_as_on_a_cpu_that_cannot_fuse():
    assert torch.equal(convert(Calling())(lambda x: x.add(x.flip(0), alpha=0.3), X), X + X.flip(0) * 0.3)


def test_a_part_of_a_model_is_reproducible_on_its_own():
    with pytest.raises(NotReproducibleError, match="softplus"):
        convert(nn.Sequential(nn.Sequential(nn.Softplus())))[0][0](X)
