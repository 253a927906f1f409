"""The directory of prepacked shards: which node holds what, within each node's budget.

A product pins all that it will read in one step, which also makes room for what is missing. The first to
need a missing shard packs it, and others wait for that. Unpinned shards leave least recently used first.

Ctrl-C may end any call here. No call stands between the two halves of a change, and `unpin` may be repeated.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from tilemul._contract.reports import CacheInfo
from tilemul_workers._machine.locks import Lock


class Perishable(Protocol):
    """All that the directory knows of a shard: it may be lost with its node."""

    @property
    def lost(self) -> bool: ...


_Shard = TypeVar("_Shard", bound=Perishable)


class ShardKey(NamedTuple):
    """Names a shard: whose lines it holds, how they were packed, and where."""

    content_id: str | None
    detail: Hashable
    node_id: str


@dataclass(eq=False)
class Entry(Generic[_Shard]):
    """The room for one shard, and the shard once it is packed."""

    nbytes: int
    last_used: int = 0
    pins: set[object] = field(default_factory=set)  # their owners
    dependents: set[Hashable] = field(default_factory=set)  # for `on_removal`
    shard: _Shard | None = None
    unwanted: bool = False  # it leaves with its last pin
    packing: Lock = field(default_factory=Lock)

    @property
    def ready(self) -> bool:
        return self.shard is not None and not self.shard.lost


class ShardCache(Generic[_Shard]):
    """The directory itself. Claims map keys to bytes, and budgets map nodes to bytes."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._entries: dict[ShardKey, Entry[_Shard]] = {}
        self._pinned: dict[object, list[ShardKey]] = {}  # by owner
        self._used: defaultdict[str, int] = defaultdict(int)
        self._clock = self._hits = self._misses = self._evictions = 0
        self.on_removal: Callable[[Entry[_Shard]], None] = lambda _: None

    def _victims(self, claims: Mapping[ShardKey, int], budgets: Mapping[str, int]) -> list[ShardKey] | None:
        excess: dict[str, int] = {}
        for key, nbytes in claims.items():
            if key not in self._entries:
                excess[key.node_id] = (
                    excess.get(key.node_id, self._used[key.node_id] - budgets[key.node_id]) + nbytes
                )
        victims = []
        if any(nbytes > 0 for nbytes in excess.values()):
            for key, entry in sorted(self._entries.items(), key=lambda item: item[1].last_used):
                if excess.get(key.node_id, 0) > 0 and not entry.pins and key not in claims:
                    excess[key.node_id] -= entry.nbytes
                    victims.append(key)
        return None if any(nbytes > 0 for nbytes in excess.values()) else victims

    def _remove(self, key: ShardKey) -> None:
        self.on_removal(entry := self._entries[key])
        del self._entries[key]
        self._used[key.node_id] -= entry.nbytes

    def has_room(self, claims: Mapping[ShardKey, int], budgets: Mapping[str, int]) -> bool:
        with self._lock:
            return self._victims(claims, budgets) is not None

    def is_ready(self, key: ShardKey) -> bool:
        entry = self._entries.get(key)
        return entry is not None and entry.ready

    def holds(self, content_id: str | None) -> bool:
        """Whether any shard of this content is ready."""
        with self._lock:
            return any(key.content_id == content_id and x.ready for key, x in reversed(self._entries.items()))

    def pin(self, claims: Mapping[ShardKey, int], budgets: Mapping[str, int], owner: object) -> bool:
        """All or nothing: where the shards do not fit, nothing is evicted for them."""
        with self._lock:
            victims = self._victims(claims, budgets)
            if victims is None:
                return False
            for key in victims:
                self._remove(key)
            self._evictions += len(victims)
            self._pinned[owner] = list(claims)
            for key, nbytes in claims.items():
                if key not in self._entries:
                    self._entries[key] = Entry(nbytes)
                    self._used[key.node_id] += nbytes
                self._clock = self._entries[key].last_used = self._clock + 1
                self._entries[key].pins.add(owner)
            return True

    def unpin(self, owner: object) -> None:
        """Releases what the owner has pinned, if anything."""
        with self._lock:
            for key in self._pinned.get(owner, ()):
                if entry := self._entries.get(key):
                    entry.pins.discard(owner)
                    if not entry.pins and (entry.unwanted or not entry.ready):
                        self._remove(key)
            self._pinned.pop(owner, None)

    def entries(self, keys: Iterable[ShardKey]) -> list[Entry[_Shard]]:
        """The entries of shards that the caller has pinned."""
        return [self._entries[key] for key in keys]

    def count_hits(self, entries: Sequence[Entry[_Shard]]) -> None:
        """Notes a use of shards that the caller had at hand."""
        self._hits += len(entries)
        self._clock += 1
        for entry in entries:
            entry.last_used = self._clock

    def get(self, key: ShardKey, pack: Callable[[], _Shard]) -> _Shard:
        """A shard that the caller has pinned. It is packed now if it is missing or lost."""
        entry = self._entries[key]
        with entry.packing:
            shard = entry.shard
            hit = shard is not None and not shard.lost
            if shard is None or not hit:
                shard = entry.shard = pack()
        with self._lock:
            self._hits += hit
            self._misses += not hit
        return shard

    def replace(
        self, old: ShardKey, new: ShardKey, nbytes: int, budget_bytes: int, pack: Callable[[], _Shard]
    ) -> bool:
        """Packs a better form of a shard, and drops the old one. False if there is no room for both."""
        claims, budgets = {new: nbytes}, {new.node_id: budget_bytes}
        with self._lock:
            is_full = self._victims(claims, budgets) != []
        if is_full or not self.pin(claims, budgets, pack):
            return False
        try:
            self.get(new, pack)
            was_dropped = not self.is_ready(old)
            self.drop(lambda key: key == (new if was_dropped else old))
        finally:
            self.unpin(pack)
        return True

    def drop(self, unwanted: Callable[[ShardKey], bool]) -> None:
        with self._lock:
            for key, entry in list(self._entries.items()):
                if unwanted(key):
                    entry.unwanted = True
                    if not entry.pins:
                        self._remove(key)

    def unlocked_copy(self) -> "ShardCache[_Shard]":
        """A directory of the same ready shards, for a caller that cannot wait for locks and pins."""
        fresh: ShardCache[_Shard] = ShardCache()
        for key, entry in list(self._entries.items()):
            if entry.ready and not entry.unwanted:
                fresh._entries[key] = Entry(entry.nbytes, shard=entry.shard)
                fresh._used[key.node_id] += entry.nbytes
        return fresh

    def info(self, budget_bytes: int) -> CacheInfo:
        with self._lock:
            sizes = [entry.nbytes for entry in self._entries.values() if entry.ready]
            counts = {"hits": self._hits, "misses": self._misses, "evictions": self._evictions}
        return CacheInfo(**counts, bytes=sum(sizes), entries=len(sizes), budget_bytes=budget_bytes)
