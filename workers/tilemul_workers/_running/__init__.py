"""From a plan to its result: the scheduler, merging, replay, and the backends that run tiles."""
