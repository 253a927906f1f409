"""When a product goes to a GPU, what stays in its memory, and what happens when that runs out."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.gpu.device import emulated, release_scratch
from tests.gpu.products import assert_same_bits, counters, gpu_of, normal, outcome
from tilemul_workers._cuda.driver import Driver
from tilemul_workers._engine.device_errors import DeviceFull
from tilemul_workers._running import gpu_fallback

MIB = 1 << 20


def used_bytes(lib):
    """Of the GPU's memory, without scratch."""
    gpu, driver = gpu_of(lib), Driver(0)
    release_scratch(gpu)
    with driver:
        return gpu.card.memory_bytes - driver.free_bytes()


def test_gpus_are_off_unless_asked_for():
    with tilemul.embedded() as lib:
        x = normal(512, 512)
        assert "no GPU is in use" in lib.explain(x, lib.put(x)).rejected["cuda_f32"]
        with pytest.raises(tilemul.InvalidRequestError, match="gpus=1 or --gpus 1"):
            lib.matmul(x, x, kernel="cuda")


def test_a_gpu_is_chosen_only_when_it_is_quicker(shared_lib):
    corpus = np.zeros((100_000, 128), np.float32)
    stored, query = shared_lib.put(corpus).T, normal(1, 128)
    plan = shared_lib.explain(normal(64, 128), stored, top_k=5)
    assert (plan.kernel, plan.b.layout) == ("cuda_scan", "float32 gpu_scan")
    assert plan.rejected["portable_scan"] == "a GPU should be faster"
    for a, b, reason in [
        (query, corpus.T, "b would be copied there for this product alone"),
        (normal(40, 128), shared_lib.put(normal(128, 128)), "the CPU should take"),
        (query, normal(128, 8), "the CPU would be done before a GPU began"),
    ]:
        plan = shared_lib.explain(a, b)
        assert not plan.kernel.startswith("cuda")
        assert reason in plan.rejected["cuda"]
        assert plan.rejected["cuda_f32"] == plan.rejected["cuda"]
    assert_same_bits(shared_lib, normal(512, 64), normal(64, 1500), kernel=None, top_k=9)


@pytest.mark.parametrize(
    ("a", "b", "options", "reason"),
    [
        (scipy.sparse.eye_array(200), normal(200, 9), {}, "no sparse operand"),
        (normal(4, 20, 30), normal(4, 30, 5), {}, "no stack of small matrices"),
        (normal(2, 3), normal(3, 2000), {"top_k": 1025}, "at most 1,024 scores of a row"),
        (np.full((99, 99), 2**28), np.full((99, 99), 2**27), {}, "no sums wider than 53 bits"),
    ],
    ids=range(4),
)
def test_other_work_is_declined_with_a_reason_and_runs_on_the_cpu(shared_lib, a, b, options, reason):
    assert reason in shared_lib.explain(a, b, **options).rejected["cuda"]
    assert outcome(shared_lib.matmul, a, b, **options) == outcome(tilemul.matmul, a, b, **options)
    with pytest.raises(tilemul.InvalidRequestError, match=reason):
        shared_lib.matmul(a, b, kernel="cuda", **options)


def test_a_repeated_search_stays_prepared_for_its_new_values_and_mask(shared_lib):
    corpus, before = normal(1500, 32), counters(shared_lib)["replays"]
    stored = shared_lib.put(corpus).T
    for seed in range(4):
        query, options = corpus[seed] * 3**seed, {"metric": "cosine", "allow": np.arange(1500) % 4 != seed}
        found = outcome(shared_lib.topk, query, stored, 2, kernel="cuda", **options)
        assert found == outcome(tilemul.topk, query, corpus.T, 2, **options)
    assert counters(shared_lib)["replays"] == before + 3


@emulated
def test_shards_stay_within_the_gpus_own_budget_and_a_larger_matrix_streams():
    with tilemul.embedded(gpus=1, gpu_cache_bytes="5MiB", cache_bytes=0) as lib:
        idle, x = used_bytes(lib), normal(1, 512)
        first, second, third = (normal(512, 1024 + extra) for extra in range(3))
        _handles = [lib.put(weights.T) for weights in (first, second, third)]  # each goes with its last
        for weights in (first, second, first, third, first):
            assert_same_bits(lib, x, weights)
        cache = lib.cache()
        assert (cache.misses, cache.hits, cache.evictions) == (3, 2, 1)
        assert used_bytes(lib) - idle == cache.bytes > 4 * MIB

        large = normal(512, 3000)
        assert "streams" in lib.explain(x, lib.put(large.T).T, kernel="cuda").b.reason
        assert_same_bits(lib, x, large)
        assert_same_bits(lib, x, second, cache_b="never")
        assert (lib.cache().evictions, used_bytes(lib) - idle) == (1, cache.bytes)
        lib.clear_cache()
        assert used_bytes(lib) == idle


@emulated
def test_when_another_program_takes_the_memory_it_evicts_and_then_the_cpu_serves(lib, monkeypatch, caplog):
    x, first, second, third = normal(1, 512), *(normal(512, 1024 + extra) for extra in range(3))
    kept = lib.put(first.T, name="kept")
    assert_same_bits(lib, x, first)
    monkeypatch.setenv("EMULATED_MEMORY_BYTES", str(used_bytes(lib) + MIB))
    assert_same_bits(lib, x, second)
    assert lib.explain(x, kept.T, kernel="cuda").b.shards_ready == 0

    monkeypatch.setenv("EMULATED_MEMORY_BYTES", "1")
    for _ in range(2):
        assert outcome(lib.matmul, x, lib.put(third), kernel="cuda") == outcome(tilemul.matmul, x, third)
    assert (counters(lib)["gpu_fallbacks"], "OUT_OF_MEMORY" in caplog.text) == (1, True)
    assert "has just failed" in lib.explain(x, kept.T).rejected["cuda"]

    monkeypatch.delenv("EMULATED_MEMORY_BYTES")
    monkeypatch.setattr(gpu_fallback.time, "monotonic", lambda: float("inf"))
    assert_same_bits(lib, x, third)


@pytest.mark.parametrize("call", ["allocate", "pin"])
def test_whichever_allocation_fails_the_answer_is_the_same(shared_lib, monkeypatch, call):
    a, b, options = normal(20, 32), normal(32, 1100), {"top_k": 2, "metric": "cosine"}
    real = getattr(Driver, call)
    for failing in range(99):
        calls = iter(range(999))

        def fail_once(*given, calls=calls, failing=failing):
            if next(calls) == failing:
                raise DeviceFull
            return real(*given)

        shared_lib.clear_cache()
        release_scratch(gpu_of(shared_lib))
        monkeypatch.setattr(Driver, call, fail_once)
        assert_same_bits(shared_lib, a, b, **options)
        if next(calls) <= failing:
            break
    assert 2 <= failing < 98


@emulated
def test_after_a_fault_even_a_prepared_product_goes_to_the_cpu(lib, monkeypatch):
    x, weights = normal(2, 40), normal(40, 50)
    stored = lib.put(weights)
    for turn in range(5):
        if turn == 3:
            assert counters(lib)["replays"] == 2
            monkeypatch.setenv("EMULATED_FAULT", __file__)
        assert outcome(lib.matmul, x, stored, kernel="cuda") == outcome(tilemul.matmul, x, weights)
    assert counters(lib)["gpu_fallbacks"] == 1


@emulated
def test_a_matrix_too_large_for_one_gpu_spreads_over_two(monkeypatch):
    monkeypatch.setenv("EMULATED_DEVICES", "2")
    monkeypatch.setenv("EMULATED_MEMORY_BYTES", str(300 * MIB))
    with tilemul.embedded(gpus=2, gpu_cache_bytes="9MiB") as lib:
        corpus = normal(64, 45_000)
        stored = lib.put(corpus.T).T
        assert_same_bits(lib, normal(2, 64), corpus, top_k=3)
        plan = lib.explain(normal(2, 64), stored, top_k=3, kernel="cuda")
        assert (plan.kernel, plan.b.shards_ready, plan.tiles) == ("cuda_scan", plan.b.shards, 2)


def test_a_threshold_that_passes_more_than_a_tile_has_room_for(shared_lib):
    a, b = normal(1500, 2), normal(2, 1500)
    found, expected = shared_lib.matmul(a, b, threshold=-9, kernel="cuda"), tilemul.matmul(a, b, threshold=-9)
    assert found.nnz > 1 << 21
    assert all(np.array_equal(getattr(found, x), getattr(expected, x)) for x in ("data", "indices", "indptr"))


def test_threads_share_a_gpu(shared_lib):
    corpora = [normal(32, 1100 + extra) for extra in range(2)]
    stored, queries = [shared_lib.put(corpus) for corpus in corpora], normal(24, 1, 32)

    def agrees(at):
        found = outcome(shared_lib.topk, queries[at], stored[at % 2], 2, kernel="cuda")
        return found == outcome(tilemul.topk, queries[at], corpora[at % 2], 2)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(agrees, range(24)))


def test_in_a_forked_child_the_cpu_serves(shared_lib):
    x, weights = normal(300, 300), normal(300, 301)
    stored, context = shared_lib.put(weights), multiprocessing.get_context("fork")
    expected = shared_lib.matmul(x, stored, kernel="cuda")

    def in_child():
        assert not shared_lib.explain(x, stored).kernel.startswith("cuda")
        assert np.array_equal(x @ stored, expected)
        shared_lib.close()

    (child := context.Process(target=in_child)).start()
    child.join()
    assert child.exitcode == 0
    assert np.array_equal(shared_lib.matmul(x, stored, kernel="cuda"), expected)
