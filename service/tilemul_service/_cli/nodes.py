"""`tilemul serve` and `tilemul worker`."""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Mapping
from typing import Any, TypeVar

import click
import pydantic

from tilemul_service._cli.flags import flag_name, flags_of
from tilemul_service._settings import NodeSettings, Settings

_S = TypeVar("_S", bound=NodeSettings)

_METAVARS = {
    "ray_address": "HOST:PORT",
    "node_ip": "IP",
    "host": "ADDRESS",
    "api_key": "KEY",
    "read_key": "KEY",
    "storage_root": "LOCATION",
}

_SERVE_EXAMPLES = """Every flag is also a variable: --cache-bytes is TILEMUL_CACHE_BYTES, and --port is
TILEMUL_HTTP_PORT. A SIZE is a number of bytes, or like 512MiB or 4GB.

\b
Examples:
  tilemul serve
  tilemul serve --workers 4 --cache-bytes 8GiB --data-dir /srv/tilemul
  TILEMUL_API_KEY=... tilemul serve --host 0.0.0.0
"""

_WORKER_EXAMPLES = """Every flag is also a variable: --ray-address is TILEMUL_RAY_ADDRESS.

\b
Example:
  RAY_AUTH_TOKEN=... tilemul worker --ray-address 10.0.0.1:6379 --node-ip 10.0.0.2
"""


def _settings(model: type[_S], flags: Mapping[str, Any]) -> _S:
    """Settings from the flags that were given, then from the environment. It also looks for Ray."""
    if importlib.util.find_spec("ray") is None:
        raise click.ClickException(
            "a server needs Ray, which has builds for Python 3.11 to 3.14; use one of those"
        )
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return model(**given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise click.UsageError(reason) from None
        name = str(first["loc"][0])
        source = flag_name(name) if name in given else f"TILEMUL_{name.upper()}"
        raise click.UsageError(f"{source}: {reason}") from None


@click.command(params=flags_of(Settings, _METAVARS), epilog=_SERVE_EXAMPLES)
# These three are how `tilemul.local()` runs its child.
@click.option("--ready-fd", type=int, hidden=True)
@click.option("--lifeline-fd", type=int, hidden=True)
@click.option("--temporary-dir", hidden=True)
def serve(ready_fd: int | None, lifeline_fd: int | None, temporary_dir: str | None, **flags: Any) -> int:
    """Run the server, with its own private Ray unless --head or --ray-address is given."""
    with contextlib.ExitStack() as stack:
        if temporary_dir:
            os.mkdir(temporary_dir, 0o700)  # fails if it exists, so only what this server made is removed
            stack.callback(shutil.rmtree, temporary_dir, ignore_errors=True)
            flags["data_dir"] = temporary_dir
        settings = _settings(Settings, flags)

        from tilemul_service._process import serve as _serve

        return _serve.serve(settings, ready_fd=ready_fd, lifeline_fd=lifeline_fd)


@click.command(params=flags_of(NodeSettings, _METAVARS), epilog=_WORKER_EXAMPLES)
def worker(**flags: Any) -> int:
    """Add this machine's cores and memory to the cluster that `tilemul serve --head` leads."""
    settings = _settings(NodeSettings, flags)
    if settings.ray_address is None:
        raise click.UsageError("name the cluster's head with --ray-address HOST:PORT")

    from tilemul_service._ray.errors import StartError
    from tilemul_service._ray.join import run_worker

    try:
        return run_worker(settings)
    except StartError as error:
        raise click.ClickException(str(error)) from None
