"""Blocks whose remote bytes are fetched while the blocks before them are worked on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from gpu_pca.io.fetch.ahead import FETCH_BYTES, ReadAhead
from gpu_pca.io.source import Batch, Block


def fetched_ahead(blocks: Iterable[Block], tasks: int) -> Iterator[Block]:
    """Fetching begins at once. So many tasks, and one that waits its turn, share the process's allowance."""
    ahead = ReadAhead(blocks, lambda block: block.remote_ranges(), 3 * FETCH_BYTES // (4 * (tasks + 1)))
    return (_Fetched(block, offering) if offering else block for block, offering in ahead)


class _Fetched(Block):
    def __init__(self, block: Block, offering: Callable[[], AbstractContextManager[None]]) -> None:
        self.block, self.offering, self.size = block, offering, block.size

    def read(self) -> Batch:
        with self.offering():
            return self.block.read()
