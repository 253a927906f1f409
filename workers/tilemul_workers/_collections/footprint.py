"""The room that one collection takes in the store."""

from collections.abc import Sequence

from tilemul_workers._collections import merge_policy
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.segment import Segment
from tilemul_workers._collections.snapshot import Part
from tilemul_workers._collections.tables import Tables


class Footprint:
    """A collection's files, and the bytes of its tail and revisions. It holds the files from the start."""

    def __init__(self, context: Context, number: int, tables: Tables) -> None:
        self._context, self._number = context, number
        self.files = {first: tuple(map(context.contents.hold, ids)) for first, *ids in tables.content_ids()}
        self.tail_bytes, self._revised_bytes = tables.held_bytes()
        context.disk.count_existing(self.tail_bytes + self._revised_bytes)
        self._keep_room()

    @property
    def nbytes(self) -> int:
        return sum(self._file_bytes()) + self.tail_bytes + self._revised_bytes

    def _file_bytes(self) -> list[int]:
        return [sum(content.nbytes for content in own) for own in self.files.values()]

    def replace(self, before: Sequence[Part], after: Sequence[Part]) -> None:
        """Notes that the database now lists some parts in place of others. The writer took any new room."""
        more_bytes = sum(x.revisions.nbytes for x in after) - sum(x.revisions.nbytes for x in before)
        self._revised_bytes += more_bytes
        self._context.disk.give_back(max(0, -more_bytes))
        if (added := [x.segment for x in after]) != (removed := [x.segment for x in before]):
            self.replace_segments(removed, added)

    def replace_segments(self, removed: Sequence[Segment], added: Sequence[Segment]) -> None:
        """Counts the added segments, and gives back the room of the removed ones."""
        freed_bytes = sum(segment.nbytes for segment in removed if not segment.files)
        self.tail_bytes += sum(segment.nbytes for segment in added if not segment.files) - freed_bytes
        self._context.disk.give_back(freed_bytes)
        if removed or any(segment.files for segment in added):
            gone = {segment.first for segment in removed}
            kept = {first: files for first, files in self.files.items() if first not in gone}
            self.files = kept | {segment.first: segment.files for segment in added if segment.files}
            self._keep_room()
        for segment in removed:
            if segment.files:
                self._context.retire(segment)

    def release(self, in_use: Sequence[Part]) -> None:
        """Gives back everything, after a drop. The files of parts that are in use go after their readers."""
        files, self.files = self.files, {}
        self._context.disk.give_back(self.tail_bytes + self._revised_bytes)
        self._keep_room()
        for segment, *_ in in_use:
            if files.pop(segment.first, None):
                self._context.retire(segment)
        for own in files.values():
            for content in own:
                content.release()

    def _keep_room(self) -> None:
        """Has the disk leave room to write the largest segment again without its dead rows."""
        largest = max(self._file_bytes(), default=0)
        self._context.disk.keep_free(self._number, int(largest * (1 - merge_policy.DEAD_SHARE)))
