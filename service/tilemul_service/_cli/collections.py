"""`tilemul collections`. Its command `load` has a module of its own."""

import json
from pathlib import Path
from typing import Any

import click

from tilemul import Client, CollectionInfo, Hits
from tilemul._contract import json_arrays
from tilemul._contract.collections import Id
from tilemul._contract.reports import size_text
from tilemul_service._cli.collection_loading import (
    DTYPE,
    METRIC,
    dense_matrix,
    language_flag,
    load,
    text_field_flag,
)
from tilemul_service._cli.connection import Connection, connected
from tilemul_service._cli.flags import file_flags
from tilemul_service._cli.terminal import print_json, print_lines, print_records, print_table

_EXAMPLES = """\b
Examples:
  tilemul collections load docs.parquet --name docs --id-column url --vector-column embedding
  tilemul collections search docs query.npy --where '{"year": {"$gte": 2020}}'
"""
_UPDATE_EXAMPLES = """\b
Examples:
  tilemul collections update docs --id intro.html --set '{"read": true}'
  tilemul collections update docs --where '{"year": {"$lt": 2020}}' --unset draft
"""
_SEARCH_EXAMPLES = """\b
Examples:
  tilemul collections search docs queries.npy -k 5 --where '{"tenant": "x"}'
  tilemul collections search docs --like intro.html --threshold 0.8
  tilemul collections search docs --text 'tile cache' --group-by url --group-size 2
"""


@click.group(commands=[load], epilog=_EXAMPLES)
def collections() -> None:
    """Rows that change, with ids and metadata, searched exactly."""


def _print_collections(found: CollectionInfo | list[CollectionInfo], as_json: bool) -> None:
    def row(c: CollectionInfo) -> tuple[object, ...]:
        vectors = (c.dim, c.metric, c.dtype) if c.dim else ("-",) * 3
        return c.name, c.rows, *vectors, size_text(c.bytes), c.segments, c.text_field or "-"

    print_records(found, ("NAME", "ROWS", "DIM", "METRIC", "TYPE", "SIZE", "SEGMENTS", "TEXT"), row, as_json)


@collections.command(epilog="\b\nExample:\n  tilemul collections ls --json")
@connected
def ls(connection: Connection, as_json: bool) -> None:
    """List the collections."""
    _print_collections([each._record for each in connection.ask(Client.collections) or []], as_json)


@collections.command(epilog="\b\nExample:\n  tilemul collections create docs --dim 384")
@click.argument("name")
@click.option("--dim", type=int, metavar="N", help="The length of each vector. Without it, rows have none.")
@click.option("--metric", type=METRIC, default="cosine", show_default=True, help="How rows are scored.")
@click.option("--dtype", type=DTYPE, default="float32", show_default=True, help="How vectors are stored.")
@text_field_flag
@language_flag
@click.option(
    "--exist-ok", is_flag=True, help="Succeed if it exists with these settings, and add --text-field."
)
@connected
def create(connection: Connection, as_json: bool, **settings: Any) -> None:
    """Create an empty collection."""
    with connection.open() as tm:
        _print_collections(tm.create_collection(**settings)._record, as_json)


@collections.command(params=file_flags(), epilog=_SEARCH_EXAMPLES)
@click.argument("name")
@click.argument("queries", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--like", metavar="ID", help="Find the rows nearest to this row, in place of QUERIES.")
@click.option("--text", "texts", metavar="WORDS", multiple=True, help="Keywords; repeat it for each query.")
@click.option("-k", "--top-k", "k", default=10, show_default=True, help="How many rows for each query.")
@click.option("--where", metavar="JSON", help="Only rows whose metadata matches this filter.")
@click.option("--threshold", type=float, metavar="X", help="Only scores at least this good.")
@click.option("--group-by", metavar="FIELD", help="Find the k best values of this field.")
@click.option("--group-size", default=1, show_default=True, help="How many rows for each value.")
@click.option("--offset", default=0, help="Skip so many hits, or groups.")
@click.option("--with-vectors", is_flag=True, help="With --json, print each hit's vector too.")
@connected
def search(
    connection: Connection,
    name: str,
    queries: Path | None,
    like: str | None,
    texts: tuple[str, ...],
    k: int,
    where: str | None,
    threshold: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Search a collection for each vector in the file QUERIES, for keywords, or for both."""
    if (queries is None) == (like is None) and (queries or not texts):
        raise click.UsageError("give either a file of QUERIES or --like ID, or --text with or without one")
    options = {name: flags.pop(name) for name in ("group_by", "group_size", "offset", "with_vectors")}
    if options["with_vectors"] and not as_json:
        raise click.UsageError("a table has no room for vectors, so give --json too")
    parsed = _filter(where)
    vectors, is_typed = (None, True) if queries is None else dense_matrix(queries, flags)
    with connection.open() as tm:
        docs, exclude = tm.collection(name), None
        if like is not None:
            own = docs.get(_readings(like))
            if not own:
                raise click.ClickException(f"{name!r} has no row with the id {like!r}")
            vectors, exclude = own.vectors[0], own.ids[:1]
        is_single = len(texts) == 1 and (vectors is None or vectors.ndim == 1)
        text = texts[0] if is_single else texts or None
        asked = vectors if is_typed or vectors is None else vectors.tolist()
        found = docs.search(
            asked, k, text=text, where=parsed, threshold=threshold, exclude=exclude, **options
        )
    _print_hits(found, as_json, with_vectors=options["with_vectors"])


def _readings(id: str) -> list[Id]:
    """The ids that an argument may stand for: a string, or else an integer."""
    is_whole = id.removeprefix("-").isdecimal() and len(id) < 21 and -(2**63) <= int(id) < 2**64
    return [id, int(id)] if is_whole else [id]


def _print_hits(found: Hits | list[Hits], as_json: bool, *, with_vectors: bool) -> None:
    """Prints a search's hits as a table, or as JSON in the form of the route's reply."""
    results = [
        {
            "ids": hits.ids,
            "scores": json.loads(json_arrays.dumps(hits.scores)),
            "metadata": hits.metadata or [],
        }
        | ({"vectors": json.loads(json_arrays.dumps(hits.vectors))} if with_vectors else {})
        for hits in (found if isinstance(found, list) else [found])
    ]
    if as_json:
        members = ("ids", "scores", "metadata", "vectors")[: 3 + with_vectors]
        several = {member: [each[member] for each in results] for member in members}
        print_json(several if isinstance(found, list) else results[0])
        return
    rows = (
        (query, id, f"{float(score):.6g}", json.dumps(fields, ensure_ascii=False))
        for query, each in enumerate(results)
        for id, score, fields in zip(*each.values(), strict=True)
    )
    print_table(("QUERY", "ID", "SCORE", "METADATA"), rows)


def _filter(text: str | None) -> Any:
    return None if text is None else json_arrays.loads(text, "--where", max_nesting=100)


@collections.command(epilog=_UPDATE_EXAMPLES)
@click.argument("name")
@click.option("--id", "ids", metavar="ID", multiple=True, help="A row to update; may be repeated.")
@click.option("--where", metavar="JSON", help="Only rows whose metadata matches this filter.")
@click.option("--set", "values", metavar="JSON", help="An object of the fields to add or replace.")
@click.option("--unset", metavar="FIELD", multiple=True, help="A field to remove; may be repeated.")
@connected
def update(
    connection: Connection,
    name: str,
    ids: tuple[str, ...],
    where: str | None,
    values: str | None,
    unset: tuple[str, ...],
    as_json: bool,
) -> None:
    """Change the metadata of some rows, in one write.

    An ID of digits is a string if the collection has that id, and else an integer.
    """
    parsed, fields = (
        _filter(where),
        None if values is None else json_arrays.loads(values, "--set", max_nesting=100),
    )
    with connection.open() as tm:
        docs = tm.collection(name)
        texts = set(docs.get(ids).ids)
        chosen = [id if id in texts else _readings(id)[-1] for id in ids] or None
        count = docs.update(chosen, where=parsed, set=fields, unset=unset)
    if as_json:
        print_json({"updated": count})
    else:
        print_lines(f"updated {count:,} rows of {name}")


@collections.command(epilog="\b\nExample:\n  tilemul collections export docs docs.parquet")
@click.argument("name")
@click.argument("file", type=Path)
@click.option("--where", metavar="JSON", help="Only rows whose metadata matches this filter.")
@connected
def export(connection: Connection, name: str, file: Path, where: str | None, as_json: bool) -> None:
    """Write a collection to a .parquet or .jsonl FILE, which `load` reads back unchanged."""
    parsed = _filter(where)
    with connection.open() as tm:
        count = tm.collection(name).export(file, where=parsed)
    if as_json:
        print_json({"exported": count, "file": str(file)})
    else:
        print_lines(f"exported {count:,} rows of {name} to {file}")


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
