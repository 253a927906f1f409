"""`tilemul collections`: `ls`, `create`, `search` and `rm`, and `load` from its own module."""

import json
from pathlib import Path
from typing import Any

import click

from tilemul import Client, CollectionInfo, Hits
from tilemul._contract import json_arrays
from tilemul._contract.collections import Id
from tilemul._contract.reports import size_text
from tilemul_service._cli.collection_loading import DTYPE, METRIC, dense_matrix, load
from tilemul_service._cli.connection import Connection, connected
from tilemul_service._cli.flags import file_flags
from tilemul_service._cli.terminal import print_json, print_lines, print_records, print_table

_EXAMPLES = """\b
Examples:
  tilemul collections load docs.parquet --name docs --id-column url --vector-column embedding
  tilemul collections search docs query.npy --where '{"year": {"$gte": 2020}}'
"""
_SEARCH_EXAMPLES = """\b
Examples:
  tilemul collections search docs queries.npy -k 5 --where '{"tenant": "x"}'
  tilemul collections search docs --like intro.html --threshold 0.8
"""


@click.group(commands=[load], epilog=_EXAMPLES)
def collections() -> None:
    """Rows that change, with ids and metadata, searched exactly."""


def _print_collections(found: CollectionInfo | list[CollectionInfo], as_json: bool) -> None:
    def row(c: CollectionInfo) -> tuple[object, ...]:
        return c.name, c.rows, c.dim, c.metric, c.dtype, size_text(c.bytes), c.segments

    print_records(found, ("NAME", "ROWS", "DIM", "METRIC", "TYPE", "SIZE", "SEGMENTS"), row, as_json)


@collections.command(epilog="\b\nExample:\n  tilemul collections ls --json")
@connected
def ls(connection: Connection, as_json: bool) -> None:
    """List the collections."""
    _print_collections([each._record for each in connection.ask(Client.collections) or []], as_json)


@collections.command(epilog="\b\nExample:\n  tilemul collections create docs --dim 384")
@click.argument("name")
@click.option("--dim", type=int, required=True, metavar="N", help="The length of each vector.")
@click.option("--metric", type=METRIC, default="cosine", show_default=True, help="How rows are scored.")
@click.option("--dtype", type=DTYPE, default="float32", show_default=True, help="How vectors are stored.")
@click.option("--exist-ok", is_flag=True, help="Succeed if it exists with these settings.")
@connected
def create(connection: Connection, as_json: bool, **settings: Any) -> None:
    """Create an empty collection."""
    with connection.open() as tm:
        _print_collections(tm.create_collection(**settings)._record, as_json)


@collections.command(params=file_flags(), epilog=_SEARCH_EXAMPLES)
@click.argument("name")
@click.argument("queries", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--like", metavar="ID", help="Find the rows nearest to this row, in place of QUERIES.")
@click.option("-k", "--top-k", "k", default=10, show_default=True, help="How many rows for each query.")
@click.option("--where", metavar="JSON", help="Only rows whose metadata matches this filter.")
@click.option("--threshold", type=float, metavar="X", help="Only scores at least this good.")
@connected
def search(
    connection: Connection,
    name: str,
    queries: Path | None,
    like: str | None,
    k: int,
    where: str | None,
    threshold: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Search a collection for each vector in the file QUERIES."""
    if (queries is None) == (like is None):
        raise click.UsageError("give either a file of QUERIES or --like ID")
    parsed = None if where is None else json_arrays.loads(where, "--where", max_nesting=100)
    vectors, is_typed = (None, True) if queries is None else dense_matrix(queries, flags)
    with connection.open() as tm:
        docs, exclude = tm.collection(name), None
        if like is not None:
            own = docs.get(_readings(like))
            if not own:
                raise click.ClickException(f"{name!r} has no row with the id {like!r}")
            vectors, exclude = own.vectors[0], own.ids[:1]
        assert vectors is not None
        asked = vectors if is_typed else vectors.tolist()
        found = docs.search(asked, k, where=parsed, threshold=threshold, exclude=exclude)
    _print_hits(found, as_json)


def _readings(id: str) -> list[Id]:
    """The ids that an argument may stand for: a string, or else an integer."""
    is_whole = id.removeprefix("-").isdecimal() and len(id) < 21 and -(2**63) <= int(id) < 2**64
    return [id, int(id)] if is_whole else [id]


def _print_hits(found: Hits | list[Hits], as_json: bool) -> None:
    """Prints a search's hits as a table, or as JSON in the form of the route's reply."""
    results = [
        {
            "ids": hits.ids,
            "scores": json.loads(json_arrays.dumps(hits.scores)),
            "metadata": hits.metadata or [],
        }
        for hits in (found if isinstance(found, list) else [found])
    ]
    if as_json:
        several = {member: [each[member] for each in results] for member in ("ids", "scores", "metadata")}
        print_json(several if isinstance(found, list) else results[0])
        return
    rows = (
        (query, id, f"{float(score):.6g}", json.dumps(fields, ensure_ascii=False))
        for query, each in enumerate(results)
        for id, score, fields in zip(*each.values(), strict=True)
    )
    print_table(("QUERY", "ID", "SCORE", "METADATA"), rows)


@collections.command(epilog="\b\nExample:\n  tilemul collections rm docs")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@connected
def rm(connection: Connection, names: tuple[str, ...], as_json: bool) -> None:
    """Delete collections, with all their rows."""
    unique = list(dict.fromkeys(names))
    with connection.open() as tm:
        for docs in [tm.collection(name) for name in unique]:  # all found first, so that a slip deletes none
            docs.drop()
            if not as_json:
                print_lines(f"deleted {docs.name}")
    if as_json:
        print_json({"deleted": unique})
