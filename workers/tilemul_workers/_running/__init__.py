"""From a product to its result: the scheduler, the batcher, prepared products, and the backends."""
