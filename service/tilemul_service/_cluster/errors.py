"""What the cluster raises. The two losses are for the caller to retry; users never see them."""


class StartError(Exception):
    """This node cannot start as configured. The text is one line for the operator."""


class WorkerLost(Exception):
    """The worker died or hung, or its node left, before it answered."""


class ShardLost(Exception):
    """A held array is gone. Its `Held.lost` is set: hold it again."""
