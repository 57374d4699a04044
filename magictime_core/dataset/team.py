"""Sharing work between this machine's cores and, under `accelerate launch`, between processes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from ..threads import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]  # shows progress through items, given a label and a total


@dataclass(frozen=True)
class Team:
    workers: int = 1
    track: Track = lambda items, label, total: items
    rank: int = 0
    size: int = 1

    def map(
        self, label: str, work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None
    ) -> list[Result]:
        """Each process works through its share in threads, and all of them get every result, in order."""
        pool = ThreadPoolExecutor(workers or self.workers)
        try:
            futures = [pool.submit(work, item) for item in items[self.rank :: self.size]]
            for future in self.track(as_completed(futures), label, len(futures)) if futures else ():
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)  # after an error or Ctrl+C, what is in hand is finished and kept
        shares = self.gather([future.result() for future in futures])
        return [shares[number % self.size][number // self.size] for number in range(len(items))]

    def gather(self, value: Result) -> list[Result]:
        """Wait for every process, and get the value of each."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_gather_object(values, value)
        return values


@contextmanager
def assemble(workers: int | None, track: Track) -> Iterator[Team]:
    """This process alone, or with the others that `accelerate launch` started."""
    workers = workers or usable_cores()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(workers, track)
        return
    from torch import distributed

    # No tensors are exchanged, and one process may have hours more footage than another.
    distributed.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield Team(workers, track, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
