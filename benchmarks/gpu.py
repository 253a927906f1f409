"""A GPU against PyTorch on the same card: `python -m benchmarks.gpu`. It needs a CUDA build of PyTorch.

The matrices are on the card for both. Our searches go through `tilemul.embedded`, from queries on the host to
results on the host, while PyTorch's stay on the card. The sides run one after the other, since the card may
not hold the corpus twice.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil
import torch

import tilemul
from benchmarks.harness import Outcome, check, heading, normal, row
from tilemul_workers._cuda.engine import GpuEngine
from tilemul_workers._cuda.operands import WideLines
from tilemul_workers._cuda.scores import Scores
from tilemul_workers._cuda.start import open_gpu
from tilemul_workers._engine.forms import ShardLayout, pack_shard
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue

_SEARCH_GOALS = {1: 2.2, 256: 11, 4096: 15}  # by queries, at depth 384. Deeper ones are held to two thirds
_PEER_QUERIES = 256  # at once: all the scores of more would not fit
_SECONDS = 0.5


def _times(call: Callable[[], object]) -> list[float]:
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _peer_times(call: Callable[[], torch.Tensor]) -> list[float]:
    return _times(lambda: call()[0, 0].item())  # one element's trip waits for it all


def _report(case: str, ours: list[float], peer: str, theirs: list[float], goal: float | None) -> None:
    typical = statistics.median(theirs)
    row(case, Outcome(statistics.median(ours), peer, typical, [typical / seconds for seconds in ours]), goal)


def _peer_search(queries: torch.Tensor, corpus: torch.Tensor) -> torch.Tensor:
    return torch.cat([(part @ corpus.T).topk(10).values for part in queries.split(_PEER_QUERIES)])


def searches(device: str, lines: int, depth: int, counts: list[int]) -> None:
    corpus = torch.randn(lines, depth, device=device)
    queries = {count: normal(count, depth) for count in counts}
    theirs, expected = {}, {}
    for count in counts:
        resident = torch.from_numpy(queries[count]).to(device)
        expected[count] = _peer_search(resident, corpus).cpu().numpy()
        theirs[count] = _peer_times(lambda resident=resident, corpus=corpus: _peer_search(resident, corpus))
    corpus = corpus.cpu().numpy()
    torch.cuda.empty_cache()
    with tilemul.embedded(gpus=1) as tm:
        stored = tm.put(corpus).T
        for count, given in queries.items():
            plan = tm.explain(given, stored, top_k=10, kernel="cuda")
            assert (plan.kernel, plan.b.cached) == ("cuda_scan", True), plan
            check(tm.topk(given, stored, 10, kernel="cuda")[0], expected[count])
            ours = _times(lambda given=given: tm.topk(given, stored, 10, kernel="cuda"))
            goal = _SEARCH_GOALS.get(count, 0) * (1 if depth == 384 else 2 / 3)
            _report(
                f"{count:,} x {depth} x {lines:,}", ours, "PyTorch", theirs[count], round(goal, 1) or None
            )


def _on_the_card(gpu: GpuEngine, scheme: str, a: np.ndarray, b: np.ndarray) -> tuple[list[float], np.ndarray]:
    """The times of `a @ b.T` with its result left there, and that result."""
    epilogue = Epilogue(np.dtype(SCHEMES[scheme].sums))
    if a.dtype == np.int8:  # as the planner has it
        a, epilogue = a.view(np.uint8) ^ 128, Epilogue(np.dtype("int32"), True, row_zero=np.array([[128]]))
    narrow = ShardLayout("rows", a.dtype.name, *a.shape)
    wide = ShardLayout(SCHEMES[scheme].gpu_forms[1], b.dtype.name, *b.shape, 16)
    buffers = [gpu.hold(pack_shard(narrow, a)), gpu.hold(pack_shard(wide, b))]
    tile = Tile(scheme, narrow, (wide,), range(len(a)), range(len(b)), epilogue)

    def multiply() -> None:
        with gpu.working() as space:
            scores = Scores(space, tile, buffers[0], WideLines(space, tile, buffers[1:]))
            heights, runs = scores.pieces(tile.rows, len(a))
            for run in runs:
                for rows in heights:
                    scores.compute(rows, run, "scores 0")
            space.drain()

    return _times(multiply), gpu.run(tile, buffers)["result"]


def products(device: str, size: int) -> None:
    gpu, random = open_gpu(0), np.random.default_rng(0)
    for scheme, (a, b), peer, name, goal in [
        ("f32", normal(2, size, size), torch.matmul, "cuBLAS", 0.85),
        ("u8_s8", random.integers(-128, 128, (2, size, size), np.int8), torch._int_mm, "torch._int_mm", 0.6),
    ]:
        left, right = torch.from_numpy(a).to(device), torch.from_numpy(b).to(device).T
        theirs = min(
            (
                _peer_times(lambda x=x, left=left, peer=peer: peer(left, x))
                for x in (right, right.contiguous())
            ),
            key=statistics.median,
        )
        ours, result = _on_the_card(gpu, scheme, a, b)
        check(result, peer(left, right).cpu().numpy())
        _report(f"{a.dtype} {size} cubed, left on the card", ours, name, theirs, goal)
        with tilemul.embedded(gpus=1) as tm:
            x, w = tm.put(a), tm.put(b).T
            ours = _times(lambda tm=tm, x=x, w=w: tm.matmul(x, w, kernel="cuda"))
        theirs = _times(lambda left=left, right=right, peer=peer: peer(left, right).cpu())
        _report("the same, brought to the host", ours, name, theirs, None)
    gpu.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--lines", type=int, default=5_000_000, help="of the corpus; fewer if memory is short"
    )
    lines = parser.parse_args().lines
    torch.set_float32_matmul_precision("highest")  # no TF32
    card = torch.cuda.get_device_properties(0)
    print(
        f"{card.name}, {card.total_memory >> 30} GiB; PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
    )
    heading("Dense products")
    products("cuda", 8192)
    heading("Top 10 of Gaussian float32 vectors: queries x depth x corpus")
    for depth in (384, 768, 1536):
        room_bytes = 0.45 * min(card.total_memory, psutil.virtual_memory().available)
        searches("cuda", min(lines, int(room_bytes / (4 * depth))), depth, list(_SEARCH_GOALS))


if __name__ == "__main__":
    main()
