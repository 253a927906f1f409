"""`tilemul jobs` and `tilemul status`."""

import json
from pathlib import Path

import click

from tilemul import Client
from tilemul._contract.records import JobRecord
from tilemul._contract.reports import shape_text, size_text
from tilemul_service._cli.connection import Connection, connected, progress_flag
from tilemul_service._cli.results import check_output, deliver, output_flag
from tilemul_service._cli.terminal import print_json, print_lines, print_records, print_table

_HEADS = ("ID", "STATE", "DONE", "CREATED", "PRODUCT", "RESULT")
_JOBS_EXAMPLES = """\b
Examples:
  tilemul jobs
  tilemul jobs ID --cancel
  tilemul jobs ID -o c.npy
  tilemul jobs ID --trace trace.json
"""


@click.command(epilog=_JOBS_EXAMPLES)
@click.argument("job_id", metavar="[ID]", required=False)
@click.option("--cancel", is_flag=True, help="Cancel the job.")
@click.option(
    "--trace",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write its trace, for Perfetto.",
)
@output_flag
@progress_flag
@connected
def jobs(
    connection: Connection,
    job_id: str | None,
    cancel: bool,
    trace: Path | None,
    output: Path | None,
    progress: bool,
    as_json: bool,
) -> None:
    """List the jobs, newest first, or show the one with this ID. With --output, wait for its result.

    The first eight characters of an ID, which the dashboard shows, are enough.
    """
    if job_id is None:
        if cancel or trace or output:
            raise click.UsageError("--cancel, --trace and --output need a job's ID")
        print_records([job._record for job in connection.ask(Client.jobs) or []], _HEADS, _row, as_json)
        return
    if cancel and output:
        raise click.UsageError("give --cancel or --output, not both")
    with connection.open() as tm:
        job = tm.job(job_id).cancel() if cancel else tm.job(job_id)
        if output:
            check_output(output, several=len(job._record.outputs) > 1, sparse=job._record.is_sparse)
            deliver(lambda out: job.result(out=out, progress=progress), output, as_json)
        else:
            print_records(job._record, _HEADS, _row, as_json)
        if trace:
            trace.write_text(json.dumps(job.trace()))


def _row(job: JobRecord) -> tuple[object, ...]:
    first = next(iter(job.outputs.values()))
    result = job.error.detail if job.error else f"{shape_text(first.shape)} {first.dtype}"
    created = f"{job.created.astimezone():%Y-%m-%d %H:%M:%S}"
    return job.id, job.state, f"{job.progress:.0%}", created, _product_text(job), result


def _product_text(job: JobRecord) -> str:
    """Describes a product as in `inline@weights.T`, without spaces, so that a script can split the row."""
    sides = ((job.a_name, job.a_id, job.transpose_a), (job.b_name, job.b_id, job.transpose_b))
    return "@".join((name or (id or "inline")[:11]) + ".T" * transposed for name, id, transposed in sides)


@click.command(epilog="\b\nExample:\n  tilemul status --url http://127.0.0.1:8000")
@connected
def status(connection: Connection, as_json: bool) -> None:
    """Show a running server's workers and cache. The exit status is 0 only if it has workers."""
    tm = connection.running()
    if tm is None:
        raise click.ClickException(
            f"no server is running on {connection.data_dir}; start `tilemul serve`, or name one with --url"
        )
    with tm:
        cluster, cache = tm.cluster(), tm.cache()
    if as_json:
        print_json({"url": tm.url, **cluster.model_dump(), "cache": cache.model_dump()})
    else:
        used = f"{size_text(cache.bytes)} of {size_text(cache.budget_bytes)}"
        lookups = cache.hits + cache.misses
        print_lines(
            f"server  {tm.url}\n"
            f"cache   {used} in {cache.entries:,} shards; "
            f"{cache.hits:,} hits in {lookups:,} lookups, {cache.evictions:,} evictions\n"
        )
        print_table(
            ("WORKER", "NODE", "PID", "THREADS", "KERNELS", "DEVICE"),
            ((w.name, w.node[:12], w.pid, w.threads, ",".join(w.kernels), w.device) for w in cluster.workers),
        )
        for refusal in cluster.unused_gpus:
            print_lines(refusal)
    if not cluster.workers:
        raise click.ClickException("the server has no workers")
