"""The library's log lines, which go to the `tilemul` logger."""

import logging

_logger = logging.getLogger("tilemul")


def log(level: int, event: str, **fields: str) -> None:
    """Logs one line of text. Its record also has `event` and `fields` apart, for a structured log."""
    details = ", ".join(f"{name}={value}" for name, value in fields.items())
    _logger.log(level, "%s: %s", event, details, extra={"event": event, "fields": fields})
