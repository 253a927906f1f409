"""Progress bars for uploads, jobs and downloads, on standard error or in a notebook."""

import contextlib
from collections.abc import Iterator

from tilemul._http.channel import Meter

_BYTE_STAGES = ("upload", "download")


@contextlib.contextmanager
def progress_bars(wanted: bool) -> Iterator[Meter | None]:
    """Shows a bar for each stage that its meter hears of. Unless `wanted`, there is no meter."""
    if not wanted:
        yield None
        return
    from rich import filesize, progress
    from rich.console import Console

    console = Console(stderr=True)
    display = progress.Progress(
        progress.TextColumn("{task.description:8}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        transient=console.is_terminal,  # a log or a notebook keeps the final state
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars: dict[str, progress.TaskID] = {}

    def meter(stage: str, done: float, total: float | None) -> None:
        amount = filesize.decimal(int(done)) if stage in _BYTE_STAGES else ""
        if stage not in bars:
            bars[stage] = display.add_task(stage, total=total, amount=amount)
        display.update(bars[stage], completed=done, total=total, amount=amount)

    with display:
        yield meter
