"""Times graphs of a runner's first nodes, on the GPU's own clock."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.chain import KernelChain
from mir_graph.backends.cuda.driver import check
from mir_graph.backends.cuda.runner import CudaRunner


class CudaStopwatch:
    """Holds a graph that grows node by node, with the parameters that the runner has now."""

    def __init__(self, runner: CudaRunner, regime: int) -> None:
        self._parameters, self._stream = runner.parameters(regime), runner.queue.stream
        self._chain = KernelChain(runner.queue.context, runner.plan.nodes)

    def extend(self, nodes: Sequence[int]) -> None:
        for node in nodes:
            self._chain.append(node, self._parameters.nodes[node])

    def time_prefix(self, before: Callable[[], None], runs: int) -> list[float]:
        executable = self._chain.instantiate()
        try:
            return self.time(
                lambda: check(cu.cuGraphLaunch(executable, self._stream)), before, runs
            )
        finally:
            cu.cuGraphExecDestroy(executable)

    def time(self, work: Callable[[], None], before: Callable[[], None], runs: int) -> list[float]:
        """Microseconds of each run. The host queues `work` while the GPU is busy `before` it."""
        with ExitStack() as exits:
            events = [check(cu.cuEventCreate(0)) for _ in range(2 * runs)]
            for event in events:
                exits.callback(cu.cuEventDestroy, event)
            pairs = list(zip(events[::2], events[1::2], strict=True))
            for start, end in pairs:
                before()
                check(cu.cuEventRecord(start, self._stream))
                work()
                check(cu.cuEventRecord(end, self._stream))
            check(cu.cuStreamSynchronize(self._stream))
            return [1e3 * check(cu.cuEventElapsedTime(start, end)) for start, end in pairs]
