"""Structured logs on standard error: a JSON object a line, or plain text on a terminal.

Callers only append to a bounded queue. One thread formats and writes in batches, so a line costs a request
about a microsecond, and a reader that stalls loses old lines instead of stopping the server.
"""

import collections
import contextlib
import datetime
import json
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

_FLUSH_SECONDS = 0.1
_SHORTEST_SECRET = 8  # blanking anything shorter would garble ordinary words

_Line = tuple[float, int, str, dict[str, Any]]
_pending: collections.deque[_Line] = collections.deque(maxlen=100_000)
_threshold = logging.getLogger("tilemul_service")


def log(level: int, message: str, **fields: Any) -> None:
    if _threshold.isEnabledFor(level):
        _pending.append((time.time(), level, message, fields))


class _Relay(logging.Handler):
    """Puts what goes through `logging` in the same queue. The library's lines keep their fields."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {"logger": record.name})
        message = getattr(record, "event", None) or record.getMessage()
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        _pending.append((record.created, record.levelno, message, fields))


def _as_json(when: float, level: int, message: str, fields: dict[str, Any]) -> str:
    stamp = datetime.datetime.fromtimestamp(when, datetime.UTC).isoformat(timespec="milliseconds")
    return json.dumps(
        {"time": stamp, "level": logging.getLevelName(level).lower(), "message": message} | fields
    )


def _as_text(when: float, level: int, message: str, fields: dict[str, Any]) -> str:
    details = (f"{name}={value}" for name, value in fields.items() if name not in ("logger", "traceback"))
    stamp = time.strftime("%H:%M:%S", time.localtime(when))
    first = " ".join([stamp, logging.getLevelName(level).ljust(7), message, *details])
    # A line may quote a client, so nothing in it may steer the terminal.
    return "\n".join(
        "".join(character if character.isprintable() else " " for character in line)
        for line in [first, *fields.get("traceback", "").splitlines()]
    )


def _write_batches(closing: threading.Event, secrets: list[str]) -> None:
    render = _as_text if sys.stderr.isatty() else _as_json
    last = False
    while not last:
        last = closing.wait(_FLUSH_SECONDS)
        text = "".join([render(*_pending.popleft()) + "\n" for _ in range(len(_pending))])
        for secret in secrets:
            text = text.replace(secret, "[secret]")
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()


@contextlib.contextmanager
def logging_to_stderr(level: str, secrets: Iterable[str]) -> Iterator[None]:
    """Writes logs while the block runs. `secrets` are blanked, in case a client or library quotes one."""
    relay, closing = _Relay(), threading.Event()
    spellings = {text for secret in secrets for text in (secret, json.dumps(secret)[1:-1])}
    # The longest go first, since one secret may contain another.
    blanked = sorted((text for text in spellings if len(text) >= _SHORTEST_SECRET), key=len, reverse=True)
    writer = threading.Thread(target=_write_batches, args=(closing, blanked), name="logs", daemon=True)
    _threshold.setLevel(level.upper())
    logging.getLogger("tilemul").setLevel(level.upper())
    logging.root.addHandler(relay)
    logging.captureWarnings(True)
    writer.start()
    try:
        yield
    finally:
        logging.root.removeHandler(relay)
        closing.set()
        writer.join(timeout=2)
