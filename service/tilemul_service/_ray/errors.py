"""Why a node does not start."""


class StartError(Exception):
    """Raised when a node cannot start as configured. The text is one line for the operator."""
