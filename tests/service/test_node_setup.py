"""What a node decides before Ray starts: its share of the machine, its address, and its environment."""

import os
import socket

import psutil
import pytest

from tilemul_service._ray import capacity, environment, network
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.network import Place
from tilemul_service._settings import NodeSettings
from tilemul_workers._machine import cores

MIB, GIB = 1 << 20, 1 << 30


def control_groups(tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path, tmp_path / "membership"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_respect_affinity_and_every_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert cores.usable_cores(*control_groups(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
        ("0::/pod/app", {"pod/memory.max": str(GIB), "pod/app/memory.max": "max"}, GIB),
        ("5:memory:/docker/1", {"memory/memory.limit_in_bytes": str(GIB)}, GIB),
    ],
)
def test_memory_respects_every_limit(tmp_path, membership, files, expected):
    assert cores.usable_memory_bytes(*control_groups(tmp_path, membership, files)) == expected


def test_defaults_use_nearly_every_core_and_never_more():
    for count in range(1, 200):
        offer = capacity.divide(count, GIB)
        assert 0.8 * count <= offer.workers * offer.threads <= count
        assert offer.workers >= min(2, count)


@pytest.mark.parametrize(
    ("count", "workers", "threads", "expected"),
    [
        (2, 4, None, (4, 1)),
        (16, 2, None, (2, 8)),
        (16, None, 4, (4, 4)),
        (2, None, 8, (1, 8)),
        (2, 3, 5, (3, 5)),
    ],
)
def test_explicit_workers_and_threads_are_honoured(count, workers, threads, expected):
    offer = capacity.divide(count, GIB, workers, threads)
    assert (offer.workers, offer.threads) == expected


def on_machine(monkeypatch, memory_bytes, shared_bytes, **settings):
    monkeypatch.setattr(capacity, "usable_memory_bytes", lambda: memory_bytes)
    monkeypatch.setattr(capacity, "_shared_memory_bytes", lambda: shared_bytes)
    return capacity.of_this_machine(NodeSettings(**settings))


@pytest.mark.parametrize(
    ("memory_bytes", "shared_bytes", "settings", "least_cache_bytes"),
    [
        (24 * GIB, 12 * GIB, {}, 5 * GIB),
        (24 * GIB, GIB, {}, 300 * MIB),
        (24 * GIB, 64 * MIB, {}, 500 * MIB),
        (512 * MIB, 64 * GIB, {}, 50 * MIB),
        (24 * GIB, 24 * GIB, {"cache_bytes": 0}, 0),
        (24 * GIB, 24 * GIB, {"cache_bytes": "12GiB"}, 12 * GIB),
        (24 * GIB, 24 * GIB, {"object_store_bytes": "1GiB"}, 400 * MIB),
        (24 * GIB, 24 * GIB, {"object_store_bytes": "1GiB", "cache_bytes": "512MiB"}, 512 * MIB),
    ],
)
def test_cache_and_flight_fit_the_store(monkeypatch, memory_bytes, shared_bytes, settings, least_cache_bytes):
    offer = on_machine(monkeypatch, memory_bytes, shared_bytes, **settings)
    assert offer.cache_bytes >= least_cache_bytes
    assert offer.flight_bytes >= 32 * MIB
    assert offer.cache_bytes + offer.flight_bytes < 0.7 * offer.store_bytes
    assert offer.store_bytes < memory_bytes
    assert capacity.of_ray_node(offer.labels(), {}) == offer


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"cache_bytes": "8GiB"}, "shm_size"),
        ({"object_store_bytes": "1MiB"}, "at least 128 MiB"),
        ({"object_store_bytes": "1GiB", "cache_bytes": "1GiB"}, "no room for work"),
    ],
)
def test_sizes_that_cannot_work_are_refused(monkeypatch, settings, text):
    with pytest.raises(StartError, match=text):
        on_machine(monkeypatch, 24 * GIB, 4 * GIB, **settings)


def test_a_plain_ray_node_offers_its_cpus_unless_told_otherwise():
    resources = {"CPU": 4.0, "object_store_memory": float(GIB)}
    assert capacity.of_ray_node({}, resources) == capacity.divide(4, GIB)
    assert capacity.of_ray_node({"tilemul/workers": "1"}, resources).threads == 4
    assert capacity.of_ray_node({"tilemul/workers": "0"}, resources) is None
    assert capacity.of_ray_node({}, {"object_store_memory": float(GIB)}) is None


@pytest.mark.parametrize(
    ("head", "settings", "text"),
    [
        (True, {"ray_address": "127.0.0.1:6379"}, "exclude each other"),
        (True, {"node_ip": "0.0.0.0"}, "the one address"),
        (True, {"node_ip": "192.0.2.1"}, "no IPv4 address of this machine"),
        (False, {"ray_address": "127.0.0.1"}, "HOST:PORT"),
        (False, {"ray_address": "127.0.0.1:99999"}, "HOST:PORT"),
        (False, {"ray_address": "ray://127.0.0.1:10001"}, "HOST:PORT"),
    ],
)
def test_bad_addresses_are_named(head, settings, text):
    with pytest.raises(StartError, match=text):
        network.locate_patiently(NodeSettings(**settings), head=head, seconds=0)


def test_a_taken_port_and_a_silent_head_are_named():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        with pytest.raises(StartError, match=f"127.0.0.1:{port} does not answer"):
            network.locate_patiently(NodeSettings(ray_address=f"127.0.0.1:{port}"), head=False, seconds=0)
        with pytest.raises(StartError, match="--ray-port"):
            network.locate_patiently(NodeSettings(node_ip="127.0.0.1", ray_port=port), head=True, seconds=0)


def test_only_a_cluster_that_others_head_may_go_without_a_token():
    environment.require_token({"RAY_AUTH_TOKEN": "secret"}, head=True)
    environment.require_token({"RAY_AUTH_MODE": "disabled"}, head=False)
    for variables, head in [
        ({}, False),
        ({"RAY_AUTH_TOKEN": " "}, True),
        ({"RAY_AUTH_MODE": "disabled"}, True),
    ]:
        with pytest.raises(StartError, match="RAY_AUTH_TOKEN"):
            environment.require_token(variables, head=head)


def test_a_cluster_keeps_what_kuberay_needs_to_check_tokens(tmp_path):
    needed = {"RAY_ENABLE_K8S_TOKEN_AUTH": "true", "RAY_CLUSTER_NAME": "main", "RAY_CLUSTER_NAMESPACE": "ml"}
    inherited, place = needed | {"RAY_ADDRESS": "elsewhere:6379"}, Place(head_address="127.0.0.1:6379")
    for variables in (
        environment.for_driver(place, inherited),
        environment.for_node(place, inherited, tmp_path, 1),
    ):
        assert inherited.items() & variables.items() == needed.items()


def test_a_private_ray_ignores_the_users_ray_and_never_sees_the_api_key(tmp_path):
    inherited = {
        "RAY_ADDRESS": "elsewhere:6379",
        "RAY_REDIS_ADDRESS": "elsewhere:6379",
        "RAY_AUTH_MODE": "disabled",
        "RAY_AUTH_TOKEN": "shared",
        "TILEMUL_API_KEY": "key",
        "LANG": "C",
    }
    variables = environment.for_node(Place(is_private=True), inherited, tmp_path, threads=3)
    assert inherited.items() & variables.items() == {("LANG", "C")}
    assert variables["RAY_AUTH_MODE"] == "token"
    assert variables["OPENBLAS_NUM_THREADS"] == "3"
    assert variables["HOME"] == str(tmp_path)
