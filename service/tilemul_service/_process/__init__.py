"""The server's process: its settings, start, signals, logs and metrics."""
