"""Times a new process that opens a folder of vectors and searches it once: Tilemul, and Chroma."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import tilemul
from benchmarks.harness import Outcome, outcome_of, wait_until_idle
from benchmarks.vector_stores import K

# Each is given a folder and a query's file. It prints the ids, and stays until its input closes.
_TILEMUL = f"""
import sys, numpy, tilemul
with tilemul.embedded(data_dir=sys.argv[1]) as tm:
    print(*tm.collection("rows").search(numpy.load(sys.argv[2]), {K}).ids, flush=True)
    sys.stdin.read()
"""
_CHROMA = f"""
import sys, numpy, chromadb
client = chromadb.PersistentClient(sys.argv[1], chromadb.Settings(anonymized_telemetry=False))
rows = client.get_collection("rows", embedding_function=None)
print(*rows.query(numpy.load(sys.argv[2])[None], n_results={K})["ids"][0], flush=True)
sys.stdin.read()
"""


def _write_folders(folder: Path, vectors: np.ndarray) -> None:
    import chromadb

    ids, metadata = [str(n) for n in range(len(vectors))], [{"bucket": n % 100} for n in range(len(vectors))]
    with tilemul.embedded(data_dir=folder / "tilemul") as tm:
        tm.create_collection("rows", vectors.shape[1]).upsert(ids, vectors, metadata)
    with chromadb.PersistentClient(
        folder / "chroma", chromadb.Settings(anonymized_telemetry=False)
    ) as client:
        cosine = {"hnsw": {"space": "cosine"}}
        rows = client.create_collection("rows", configuration=cosine, embedding_function=None)
        for start in range(0, len(ids), 5000):
            part = slice(start, start + 5000)
            rows.add(ids[part], vectors[part], metadata[part])


def _first_search(program: str, folder: Path, query_file: Path) -> tuple[float, set[int], int]:
    """Runs a program. Returns the seconds to its hits, their ids, and its number of child processes."""
    wait_until_idle()
    command, start = [sys.executable, "-c", program, folder, query_file], time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        ids = process.stdout.readline().split()
        seconds = time.perf_counter() - start
        children = len(psutil.Process(process.pid).children())
    assert process.returncode == 0
    return seconds, set(map(int, ids)), children


def race_opening(vectors: np.ndarray, query: np.ndarray, rounds: int) -> tuple[Outcome, int]:
    """Races the two on unit vectors. Also returns the most child processes that Tilemul had."""
    exact = set(np.argsort(-(vectors @ query))[:K].tolist())
    ours, theirs, most_children = [], [], 0
    with tempfile.TemporaryDirectory() as name:
        folder, query_file = Path(name), Path(name, "query.npy")
        _write_folders(folder, vectors)
        np.save(query_file, query)
        for _ in range(rounds):
            seconds, ids, children = _first_search(_TILEMUL, folder / "tilemul", query_file)
            assert ids == exact
            ours.append(seconds)
            most_children = max(most_children, children)
            seconds, ids, _ = _first_search(_CHROMA, folder / "chroma", query_file)
            assert len(ids & exact) >= K // 2  # Chroma is approximate
            theirs.append(seconds)
    return outcome_of(ours, "Chroma's persistent client", theirs), most_children
