"""A CUDA graph whose kernel nodes follow one another."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.driver import PrimaryContext, check
from mir_graph.planner.plan import Node


class KernelChain:
    """Grows by a plan's nodes. An edge past skipped nodes is plain if one of theirs is."""

    def __init__(self, context: PrimaryContext, nodes: Sequence[Node]) -> None:
        self._nodes, self._last = nodes, -1
        self._graph = check(cu.cuGraphCreate(0))
        context.release_with(self, cu.cuGraphDestroy, self._graph)
        self.handles: dict[int, Any] = {}  # valid, for an executable too, while the chain lives

    def append(self, node: int, parameters: Any) -> None:
        handle = check(cu.cuGraphAddKernelNode(self._graph, None, 0, parameters))
        if self.handles:
            edge = cu.CUgraphEdgeData()
            if all(each.edge == "programmatic" for each in self._nodes[self._last + 1 : node + 1]):
                edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            before = self.handles[self._last]
            check(cu.cuGraphAddDependencies(self._graph, [before], [handle], [edge], 1))
        self.handles[node] = handle
        self._last = node

    def instantiate(self) -> Any:
        """An executable, which the caller destroys."""
        return check(cu.cuGraphInstantiate(self._graph, 0))
