import asyncio
import inspect

import numpy as np
import pytest

import tilemul
from tests.client.relay import Relay


@pytest.fixture
def relay(server):
    with Relay(server.url) as running:
        yield running


class _Awaited:
    """Lets a test that was written for `Client` drive an `AsyncClient`, and the handles that it gives."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not inspect.iscoroutinefunction(member):
            return self._wrap(member)

        def call(*arguments, **keywords):
            plain = [item._inner if isinstance(item, _Awaited) else item for item in arguments]
            return self._wrap(self._runner.run(member(*plain, **keywords)))

        return call

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        is_handle = isinstance(value, tilemul.AsyncMatrix | tilemul.AsyncJob)
        return _Awaited(value, self._runner) if is_handle else value


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """Makes clients of each kind in turn."""
    clients = []
    with asyncio.Runner() as runner:

        def make(*arguments, **keywords):
            if request.param == "blocking":
                clients.append(tilemul.Client(*arguments, **keywords))
            else:
                clients.append(_Awaited(tilemul.AsyncClient(*arguments, **keywords), runner))
            return clients[-1]

        yield make
        for client in clients:
            client.close()


@pytest.fixture
def relayed(connect, relay):
    """A client of each kind whose requests pass through `relay`."""
    return connect(relay.url)


@pytest.fixture
def whole_numbers(request):
    """Makes matrices whose products are exact in any order, and which no other test stores."""
    rng = np.random.default_rng(list(request.node.nodeid.encode()))
    return lambda *shape, dtype=np.float32: rng.integers(-8, 9, shape).astype(dtype)
