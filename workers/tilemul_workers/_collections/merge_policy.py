"""Which segments to write again as one: pure functions of a snapshot.

Only neighbours merge, so rows stay in the order in which they were written.
"""

from tilemul_workers._collections.snapshot import Part, Snapshot

_TAIL_BYTES, _TAIL_ROWS = 256 << 10, 512  # after each write, the growing segment is packed and indexed again

MOST_UNSEALED_BYTES = 512 << 10
"""A larger upsert becomes a sealed segment at once."""

DEAD_SHARE = 0.2
"""A segment with more dead rows than this is written again without them."""

QUIET_DEAD_SHARE = 0.05
"""`DEAD_SHARE` while a collection is searched and not written. A search reads dead rows too."""

_LEAST_DEAD_SHARE = 0.01  # `DEAD_SHARE` on a full disk
_FULL_BYTES = 8 << 20  # such a segment is searched as fast as a part of one matrix, so it merges no further
_MOST_FULL_SEGMENTS = 64  # in a larger collection, "full" grows instead
_LEAST_MERGED = 4
_MOST_MERGED = 64
_LEAST_REVISED_BYTES, _REVISED_SHARE = 128 << 10, 1 / 64  # of a segment's labels


def to_purge(snapshot: Snapshot, dead_share: float = DEAD_SHARE) -> range | None:
    """The segment with the greatest share of dead rows, if that is over `dead_share`.

    Neighbours that have half that share go with it, as long as they make no more than a full segment.
    Segments that are wholly dead go alone, since that needs no room.
    """
    shares = [part.dead_rows / part.segment.rows for part in snapshot.parts]
    if max(shares, default=0) <= dead_share:
        return None
    start = last = shares.index(max(shares))
    if shares[start] == 1:
        return range(start, next((at for at in range(start, len(shares)) if shares[at] < 1), len(shares)))
    room_bytes = _FULL_BYTES - snapshot.parts[start].live_bytes
    for at in (*range(start - 1, -1, -1), *range(start + 1, len(shares))):
        nbytes = snapshot.parts[at].live_bytes
        if at in (start - 1, last + 1) and shares[at] > dead_share / 2 and nbytes <= room_bytes:
            start, last, room_bytes = min(start, at), max(last, at), room_bytes - nbytes
    return range(start, last + 1)


def to_free(snapshot: Snapshot) -> range | None:
    """On a full disk: the one segment that takes least room to write again. What it frees serves the next."""
    choices = [
        (part.live_bytes, at)
        for at, part in enumerate(snapshot.parts)
        if part.dead_rows > _LEAST_DEAD_SHARE * part.segment.rows
    ]
    return next((range(at, at + 1) for _, at in sorted(choices)), None)


def to_seal(snapshot: Snapshot) -> range | None:
    """The first run of unsealed segments, but for the one that is still growing."""
    parts = snapshot.parts[: -1 if snapshot.parts and can_grow(snapshot.parts[-1]) else None]
    start = next((at for at, part in enumerate(parts) if not part.segment.files), None)
    if start is None:
        return None
    return range(start, next((at for at in range(start, len(parts)) if parts[at].segment.files), len(parts)))


def to_join(snapshot: Snapshot) -> range | None:
    """The longest run of small sealed segments whose merge at least doubles the largest of them.

    So a row is written again only a few times before its segment is full.
    """
    parts, best = snapshot.parts, range(0)
    sizes = [part.live_bytes for part in parts]
    full_bytes = max(_FULL_BYTES, sum(sizes) // _MOST_FULL_SEGMENTS)
    for start in range(len(parts)):
        total = largest = 0
        for at in range(start, min(start + _MOST_MERGED, len(parts))):
            if sizes[at] >= full_bytes or total >= 4 * full_bytes or not parts[at].segment.files:
                break
            total, largest = total + sizes[at], max(largest, sizes[at])
            if 2 * largest <= total and at + 1 - start > len(best):
                best = range(start, at + 1)
    return best if len(best) >= _LEAST_MERGED else None


def next_merge(snapshot: Snapshot) -> range | None:
    return to_purge(snapshot) or to_seal(snapshot) or to_join(snapshot)


def room_for_revisions(part: Part) -> int:
    """The bytes of revisions that a part may gain before its labels are written again.

    They are a share of the labels, so the cost of that for each update does not grow with the segment.
    """
    return max(_LEAST_REVISED_BYTES, int(part.segment.labels.nbytes * _REVISED_SHARE)) - part.revisions.nbytes


def can_grow(last: Part) -> bool:
    """True if small upserts may still be appended to a snapshot's last part."""
    return not last.segment.files and not is_full_tail(last.segment.rows, last.segment.nbytes)


def is_full_tail(rows: int, nbytes: int) -> bool:
    return rows >= _TAIL_ROWS or nbytes >= _TAIL_BYTES


def is_behind(snapshot: Snapshot) -> bool:
    """True if merging has fallen so far behind that upserts should wait for it."""
    total_bytes = dead_bytes = unsealed_bytes = 0
    for part in snapshot.parts:
        total_bytes += part.segment.nbytes
        dead_bytes += part.dead_rows and part.dead_bytes
        unsealed_bytes += 0 if part.segment.files else part.segment.nbytes
    return (
        dead_bytes > max(total_bytes // 4, _TAIL_BYTES)
        or unsealed_bytes > 2 * MOST_UNSEALED_BYTES
        or len(snapshot.parts) > 4 * _MOST_FULL_SEGMENTS
    )
