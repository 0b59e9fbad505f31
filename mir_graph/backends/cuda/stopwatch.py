"""Times work on the GPU's own clock."""

from collections.abc import Callable

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.backend import CudaBackend
from mir_graph.backends.cuda.driver import check


def time_on_device(
    backend: CudaBackend, before: Callable[[], None], work: Callable[[], None], runs: int
) -> list[float]:
    """Microseconds of each run of `work`. The host queues it while the GPU is busy `before`."""
    events = [check(cu.cuEventCreate(0)) for _ in range(2 * runs)]
    pairs = list(zip(events[::2], events[1::2], strict=True))
    try:
        for start, end in pairs:
            before()
            check(cu.cuEventRecord(start, backend.stream))
            work()
            check(cu.cuEventRecord(end, backend.stream))
        backend.synchronize()
        return [1e3 * check(cu.cuEventElapsedTime(start, end)) for start, end in pairs]
    finally:
        for event in events:
            cu.cuEventDestroy(event)
