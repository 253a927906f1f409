"""The server's process: its start, its signals and its stop."""
