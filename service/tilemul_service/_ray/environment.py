"""The settings that every Ray process of ours runs under.

Left alone, Ray listens on every interface, asks cloud metadata addresses where it runs, and posts usage
statistics. Much of this is decided when `ray` is first imported, so `enter` comes before that import.
"""

import functools
import os
import secrets
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from tilemul_service._ray.errors import StartError
from tilemul_service._ray.network import Place

INLINE_BYTES = 1 << 20
"""Smaller arguments and results travel inside the call, which costs less than a trip through the store."""

_ALWAYS = {
    # Despite its name, this is what stops Ray from looking for an address of its own, on Linux too. It would
    # find one by the route to a public name server, and put it in place of 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Else `uv run` makes Ray ship the working folder to each worker.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Else a stray call starts a default Ray.
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_ROTATION_MAX_BYTES": str(8 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}
# Of the operator's own Ray variables, only these apply: the others name servers, hooks and environments.
_KEPT_IN_A_CLUSTER = (
    *("RAY_AUTH_", "RAY_USE_TLS", "RAY_TLS_"),
    *("RAY_ENABLE_K8S_TOKEN_AUTH", "RAY_CLUSTER_NAME", "RAY_CLUSTER_NAMESPACE"),  # KubeRay's check of tokens
)
_KEYS = ("TILEMUL_API_KEY", "TILEMUL_READ_KEY")  # Settings take them in any letter case.
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

# Set as variables, so that they also hold for our node in a cluster that others head.
_TUNING = {
    # The cost of one call.
    "max_direct_call_object_size": INLINE_BYTES,
    "task_events_report_interval_ms": 0,
    "enable_timeline": False,
    "enable_metrics_collection": False,
    "event_stats": False,
    "worker_niceness": 0,
    # Shards are budgeted and can be rebuilt, so Ray need not reconstruct them, and should free them at once.
    "lineage_pinning_enabled": False,
    "free_objects_period_milliseconds": 0,
    "memory_monitor_refresh_ms": 0,
    # Actors are few and placed by us, so the scheduler's gossip may be slow: an idle node should sleep.
    "raylet_report_resources_period_milliseconds": 1000,
    "raylet_check_gc_period_milliseconds": 1000,
    "local_fs_monitor_interval_ms": 10_000,
    "kill_idle_workers_interval_ms": 2000,
    "debug_dump_period_milliseconds": 0,
    "prestart_worker_first_driver": False,
    "kill_worker_timeout_milliseconds": 1000,
}
_CLUSTER_TUNING = {
    # A node that died is noticed within about 4 s, one that fell silent within about 12 s.
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 3,
    # A head keeps no state across a restart, so there is little point in waiting for it.
    "gcs_rpc_server_reconnect_timeout_s": 10,
    "raylet_liveness_self_check_interval_ms": 1000,  # How soon a node finds that a new head does not know it.
}


def require_token(inherited: Mapping[str, str], *, head: bool) -> None:
    """Refuses a cluster without a token, unless others head it. An open Ray runs anyone's code."""
    if not head and inherited.get("RAY_AUTH_MODE") == "disabled":
        return
    if not inherited.get("RAY_AUTH_TOKEN", "").strip() and not inherited.get("RAY_AUTH_TOKEN_PATH"):
        raise StartError(
            "a cluster needs RAY_AUTH_TOKEN set to the same secret on every node; make one with "
            "`openssl rand -hex 32`"
        )


def for_driver(place: Place, inherited: Mapping[str, str]) -> dict[str, str]:
    kept = () if place.is_private else _KEPT_IN_A_CLUSTER
    variables = {
        name: value
        for name, value in inherited.items()
        if not name.startswith("RAY_") or name.startswith(kept)
    }
    if place.is_private:
        variables["RAY_AUTH_TOKEN"] = _private_token()
    if place.head_address is None or "RAY_AUTH_MODE" not in variables:
        variables["RAY_AUTH_MODE"] = "token"
    tuning = _TUNING if place.is_private else _TUNING | _CLUSTER_TUNING
    return variables | _ALWAYS | {f"RAY_{name}": str(int(value)) for name, value in tuning.items()}


def for_node(place: Place, inherited: Mapping[str, str], home: Path, threads: int) -> dict[str, str]:
    """The variables of Ray's own processes and of the workers, which have no use for the HTTP keys."""
    # Ray skips its metadata requests only when it finds this file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = for_driver(place, inherited) | dict.fromkeys(_THREAD_POOLS, str(threads))
    variables = {name: value for name, value in variables.items() if name.upper() not in _KEYS}
    return variables | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def enter(place: Place) -> None:
    """Prepare this process to import Ray and connect to its node."""
    variables = for_driver(place, os.environ)
    if "ray" in sys.modules and not variables.items() <= os.environ.items():
        raise StartError(
            "Ray was imported before its settings were made; start the server in its own process"
        )
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@functools.cache
def _private_token() -> str:
    """A random token for the life of the process, because Ray reads it only once."""
    return secrets.token_hex(32)
