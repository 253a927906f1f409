"""PyTorch models on Tilemul's kernels, with the same bits whatever the batch, padding, threads or CPU.

model = tilemul.torch.convert(model.eval())
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("tilemul.torch needs PyTorch; install tilemul[torch]")

from tilemul.torch._convert import convert
from tilemul.torch._operators import NotReproducibleError

__all__ = ["NotReproducibleError", "convert"]
