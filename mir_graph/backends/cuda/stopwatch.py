"""Times graphs of a runner's first nodes, on the GPU's own clock."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.driver import check
from mir_graph.backends.cuda.runner import CudaRunner


class CudaStopwatch:
    """Holds a graph that grows node by node, with the parameters that the runner has now."""

    def __init__(self, runner: CudaRunner, regime: int) -> None:
        self._runner, self._parameters = runner, runner._parameters[regime].nodes
        self._stream = runner._backend.stream
        self._graph = check(cu.cuGraphCreate(0))
        runner._backend.context.release_with(self, cu.cuGraphDestroy, self._graph)
        self._last, self._last_handle = -1, None

    def extend(self, nodes: Sequence[int]) -> None:
        for node in nodes:
            handle = check(cu.cuGraphAddKernelNode(self._graph, None, 0, self._parameters[node]))
            if self._last_handle is not None:
                edge = cu.CUgraphEdgeData()
                if all(
                    n.edge != "plain" for n in self._runner.plan.nodes[self._last + 1 : node + 1]
                ):
                    edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                check(
                    cu.cuGraphAddDependencies(self._graph, [self._last_handle], [handle], [edge], 1)
                )
            self._last, self._last_handle = node, handle

    def time_prefix(self, before: Callable[[], None], runs: int) -> list[float]:
        executable = check(cu.cuGraphInstantiate(self._graph, 0))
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
