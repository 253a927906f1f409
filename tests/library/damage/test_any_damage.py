"""Whatever happens to one file of a folder, nothing wrong is served, nothing is deleted, and repair works."""

import os
import random
import shutil

import pytest

import tilemul
from tests.library.damage.folders import DAMAGED, History, contents, digests, opened
from tilemul_workers._check.folder import check_folder

TRIES = int(os.environ.get("DAMAGE_TRIES", "1"))  # raise it for a longer search


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return History.made_in(tmp_path_factory.mktemp("history"))


def flipped(data, rng, _):
    for _ in range((12 if len(data) > 20_000 and b"SQLite" in data else 1) * TRIES if data else 0):
        places = (rng.randrange(len(data)) for _ in range(999))
        at = next(at for at in places if any(data[max(0, at - 2) : at + 3]))  # most of a database is unused
        yield f"bit at {at}", data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def overwritten(data, rng, _):
    for _ in range((4 if b"SQLite" in data else 1) * TRIES if data else 0):
        at = rng.randrange(len(data)) // 512 * 512
        yield f"noise at {at}", (data[:at] + rng.randbytes(4096) + data[at + 4096 :])[: len(data)]


def cut(data, rng, _):
    for size in [0, *(rng.randrange(len(data)) for _ in range(TRIES))] if data else ():
        yield f"cut to {size}", data[:size]


def missing(*_):
    yield "missing", None


def older(data, _, versions):
    for number, version in enumerate(versions):
        if version != data:
            yield f"version {number}", version


@pytest.mark.parametrize("damage", [flipped, overwritten, cut, missing, older])
@pytest.mark.parametrize("last", [-2, -1], ids=["killed", "stopped"])
def test_damage_to_any_one_file(history, tmp_path, last, damage):
    source, rng, root = history.copies[last], random.Random(0), tmp_path / "data"
    names = set(digests(source)) | {"tilemul.sqlite-wal"}
    outcomes = set()
    for name in sorted(names - {"tilemul.reserve"}):
        versions = [(copy / name).read_bytes() for copy in history.copies[:last] if (copy / name).exists()]
        data = (source / name).read_bytes() if (source / name).exists() else b""
        for how, damaged in damage(data, rng, versions):
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(source, root, ignore=shutil.ignore_patterns("*.reserve"))
            (root / name).unlink(missing_ok=True) if damaged is None else (root / name).write_bytes(damaged)
            try:
                outcomes.add(go_through(root, history))
            except BaseException as error:
                error.add_note(f"{name}: {how}")
                raise
    assert outcomes >= {"harmless", "refused"}


def go_through(root, history):
    """Checks, starts, repairs and starts again. Returns how the first start went."""
    before, right = digests(root), history.states[-1]
    report = check_folder(root)
    assert digests(root) == before

    try:
        with opened(root) as stored:
            served = contents(*stored)
    except (tilemul.DamagedDataError, tilemul.ConflictError):
        assert digests(root) | {"tilemul.lock": None} == before | {"tilemul.lock": None}
        outcome = "refused"
    else:
        unreadable = {key for key, value in served.items() if value == DAMAGED}
        for key in served.keys() | right.keys():
            assert served.get(key) == right.get(key) or {key, key[0], str(key).split()[-1]} & unreadable
        assert {(name, digest) for name, digest in before.items() if "/" in name} <= digests(root).items()
        outcome = "partly damaged" if unreadable else "harmless"
    assert report.findings or outcome == "harmless"

    before = digests(root)
    report = check_folder(root, repair=True)
    assert {digest for name, digest in before.items() if "/" in name} <= set(digests(root).values())
    assert check_folder(root).findings == []
    with opened(root) as stored:
        saved = contents(*stored)
    losses = [
        finding for finding in report.findings if "lost" in finding.outcome or "fails" in finding.outcome
    ]
    if not losses:
        assert saved == right
    elif all(finding.subject != "database" for finding in losses):
        assert saved.items() <= right.items()
        assert sum(isinstance(key, tuple) for key in right.keys() - saved.keys()) == sum(
            x.rows_lost for x in losses
        )
    else:
        assert [key for key in saved if saved[key] not in [state.get(key) for state in history.states]] == []
    return outcome
