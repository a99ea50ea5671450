"""Run blocking requests concurrently."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

InputT = TypeVar("InputT")
ResultT = TypeVar("ResultT")


def map_concurrently(
    function: Callable[[InputT], ResultT], items: Iterable[InputT], max_concurrency: int
) -> Iterator[list[ResultT]]:
    """Apply `function` to `items` in up to `max_concurrency` threads, and yield batches of results as they finish.

    After an exception no further item is started. The first exception is raised once the running calls have finished.
    """
    outcome_queue: queue.SimpleQueue[ResultT | Exception] = queue.SimpleQueue()
    pending_items = iter(items)

    def run_worker(item: InputT) -> None:
        try:
            outcome_queue.put(function(item))
        except Exception as error:
            outcome_queue.put(error)

    def start_workers(count: int) -> int:
        # Daemon threads instead of a pool, since Ctrl-C must not wait for requests that take minutes.
        started_items = list(itertools.islice(pending_items, count))
        for item in started_items:
            threading.Thread(target=run_worker, args=[item], daemon=True).start()
        return len(started_items)

    errors: list[Exception] = []
    active_count = start_workers(max_concurrency)
    while active_count:
        outcomes = [outcome_queue.get()]
        while not outcome_queue.empty():
            outcomes.append(outcome_queue.get())
        active_count -= len(outcomes)
        errors += [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if not errors:
            active_count += start_workers(len(outcomes))
        if results := [outcome for outcome in outcomes if not isinstance(outcome, Exception)]:
            yield results
    if errors:
        raise errors[0]
