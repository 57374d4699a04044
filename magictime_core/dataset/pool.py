"""Sharing work between this machine's cores and, under `accelerate launch`, between processes."""

import logging
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..util.threads import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]  # shows progress through items, given a label and a total

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerPool:
    """`workers` threads in each of `size` processes, of which this one is number `rank`."""

    workers: int = 1
    track: Track = lambda items, label, total: items
    rank: int = 0
    size: int = 1

    def map(
        self, label: str, work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None
    ) -> list[Result]:
        """Each process works through its share in threads, and all of them get every result, in order."""
        threads = ThreadPoolExecutor(workers or self.workers)
        try:
            futures = [threads.submit(work, item) for item in items[self.rank :: self.size]]
            for future in self.track(_as_finished(futures), label, len(futures)) if futures else ():
                future.result()
        except KeyboardInterrupt:
            handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the threads at exit
            log.warning("Finishing the work in hand, to keep it. Press Ctrl+C again to stop at once.")
            threads.shutdown(cancel_futures=True)
            signal.signal(signal.SIGINT, handler)
            raise
        finally:
            threads.shutdown(cancel_futures=True)
        shares = self.gather([future.result() for future in futures])
        return [shares[number % self.size][number // self.size] for number in range(len(items))]

    def gather(self, value: Result) -> list[Result]:
        """Wait for every process, and get the value of each."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_gather_object(values, value)
        return values


def _as_finished(futures: Sequence[Future[Result]]) -> Iterator[Future[Result]]:
    """Like `as_completed`, in short waits: on Windows, Ctrl+C does not end a wait."""
    finished: SimpleQueue[Future[Result]] = SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    left = len(futures)
    while left:
        with suppress(Empty):
            yield finished.get(timeout=0.5)
            left -= 1


@contextmanager
def worker_pool(workers: int | None, track: Track) -> Iterator[WorkerPool]:
    """This process alone, or with the others that `accelerate launch` started."""
    workers = workers or usable_cores()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield WorkerPool(workers, track)
        return
    from torch import distributed

    # No tensors are exchanged, and one process may have hours more footage than another.
    distributed.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield WorkerPool(workers, track, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
