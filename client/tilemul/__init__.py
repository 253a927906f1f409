"""Store a big matrix once, then multiply against it from any process or machine.

with tilemul.embedded() as tm:  # or tilemul.local(), or tilemul.Client(url)
    w = tm.put(weights, name="weights")
    y = x @ w
"""

import lazy_loader

from tilemul._contract.version import VERSION

__version__ = VERSION

# `__init__.pyi` lists the names. Each is loaded on first use, so a Ray worker loads no client.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in __all__ if name not in ("langchain", "sklearn", "torch")]  # they need extras


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
