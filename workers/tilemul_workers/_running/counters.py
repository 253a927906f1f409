"""What the scheduler counts. Its fast paths change only time, so these show that they are taken."""

import threading

MEANINGS = {
    "plans": "Plans made for products that ran.",
    "replays": "Products that reused a plan.",
    "merges": "Passes that served several products.",
    "merged_products": "Products in those passes.",
    "failed_merges": "Merged passes that fell apart.",
    "headed_shards": "Shards that were given heads, so that searches read less of them.",
    "retries": "Tiles run again after a lost worker or shard.",
    "gpu_products": "Plans that ran on a GPU.",
    "gpu_fallbacks": "Products that went to the CPU after a GPU failed.",
}


class Counters(dict[str, int]):
    """A count for each of `MEANINGS`. Any thread may add to them."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(MEANINGS, 0))
        self._lock = threading.Lock()

    def add(self, name: str, count: int = 1) -> None:
        with self._lock:
            self[name] += count
