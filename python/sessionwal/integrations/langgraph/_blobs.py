"""Large values, each stored as edits to an earlier one that it resembles.

A blob's chain of bases ends at its root, which is stored whole. To read the blob is to read the log
from that root on. So a chain ends when the log has grown by a few times the value's size: reading
costs a multiple of the value, and the new roots cost a fraction of the log.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple, TypedDict

from sessionwal import Binary

from ._edits import Edit, added_bytes, apply, edits_between

BLOB_BYTES_MIN = 2048
_SPAN_PER_BYTE = 8
_RECENT_MAX = 32
_GUESSES_MAX = 3


class Blob(TypedDict):
    """The data of a blob's event."""

    base: int | None
    root: int
    born: int
    """The log's `growth` when the root was stored."""
    size: int
    """What it adds to the log's growth. A root that only ends a chain counts as its edits would,
    or several long values would force each other's chains to end at every step."""
    edits: list[Edit]


class _Whole(NamedTuple):
    seq: int
    data: bytes


class Blobs:
    """Some of one log's blobs, and the latest value of each recently used channel."""

    def __init__(self) -> None:
        self.by_seq: dict[int, Blob] = {}
        self._edit_bytes = 0
        self._recent: OrderedDict[Hashable, _Whole] = OrderedDict()

    @property
    def size_bytes(self) -> int:
        return self._edit_bytes + sum([len(whole.data) for whole in self._recent.values()])

    def add(self, seq: int, blob: Blob) -> None:
        if seq not in self.by_seq:
            self.by_seq[seq] = blob
            self._edit_bytes += added_bytes(blob["edits"])

    def copy(self) -> "Blobs":
        """One that another thread may `load` from. Blobs never change, so they are shared."""
        copy = Blobs()
        copy.by_seq = self.by_seq
        copy._recent = self._recent.copy()
        return copy

    def load(self, seq: int, slot: Hashable) -> bytes:
        """The value of a blob whose chain has been added. It becomes the latest of `slot`."""
        whole = self._recent.get(slot)
        if whole is None or whole.seq != seq:
            whole = _Whole(seq, self._rebuild(seq))
        self._remember(slot, whole)
        return whole.data

    def encode(
        self, data: bytes, slot: Hashable, previous: int | None, seq: int, growth: int
    ) -> int | Blob:
        """The blob to store at `seq`, or the seq of an equal one. `previous` is the likely base."""
        size = len(data)
        edits: list[Edit] | None = None
        for base in self._bases(size, slot, previous):
            if base.data == data:
                self._remember(slot, base)
                return base.seq
            edits = edits_between(base.data, data)
            if added_bytes(edits) <= len(data) // 2:
                size = added_bytes(edits)
                break
        self._remember(slot, _Whole(seq, data))
        if edits is not None and size < len(data):
            root, born = self.by_seq[base.seq]["root"], self.by_seq[base.seq]["born"]
            if growth - born <= _SPAN_PER_BYTE * len(data):
                return Blob(base=base.seq, root=root, born=born, size=size, edits=edits)
        return Blob(base=None, root=seq, born=growth, size=size, edits=[[0, 0, Binary(data)]])

    def _bases(self, size: int, slot: Hashable, previous: int | None) -> Iterator[_Whole]:
        """A subgraph's input, state and output all repeat its parent's, under other names."""
        if previous is not None:
            yield _Whole(previous, self.load(previous, slot))
        similar = {
            whole.seq: whole
            for whole in reversed(self._recent.values())
            if size // 2 <= len(whole.data) <= size * 2 and whole.seq != previous
        }
        yield from islice(similar.values(), _GUESSES_MAX)

    def _rebuild(self, seq: int) -> bytes:
        known = dict(self._recent.values())
        chain = []
        link: int | None = seq
        while link is not None and link not in known:
            chain.append(self.by_seq[link]["edits"])
            link = self.by_seq[link]["base"]
        buffer = bytearray(b"" if link is None else known[link])
        for edits in reversed(chain):
            apply(edits, buffer)
        return bytes(buffer)

    def _remember(self, slot: Hashable, whole: _Whole) -> None:
        self._recent[slot] = whole
        self._recent.move_to_end(slot)
        if len(self._recent) > _RECENT_MAX:
            self._recent.popitem(last=False)
