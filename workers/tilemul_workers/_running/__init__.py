"""From a plan to its result: the scheduler, its batcher, prepared products, and the backends that run tiles."""
