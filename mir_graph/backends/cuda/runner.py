"""A plan as a CUDA graph, and as single launches for the eager twin."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu

from mir_graph.backends.base import Buffer, Runner, Shape, Sites
from mir_graph.backends.bindings import Bindings
from mir_graph.backends.cuda.driver import check, fail
from mir_graph.backends.cuda.parameters import Parameters, size_of
from mir_graph.errors import GraphError
from mir_graph.planner.launch import AXES, Launch
from mir_graph.planner.plan import Plan

if TYPE_CHECKING:
    from mir_graph.backends.cuda.backend import CudaBackend


def _check_signature(launch: Launch, function: Any) -> None:
    """A wrong argument list would be read past its end, so the driver's own view decides."""
    sizes: list[int] = []
    while not (info := cu.cuFuncGetParamInfo(function, len(sizes)))[0]:
        sizes.append(info[2])
    declared = [size_of(argument) for argument in launch.arguments.values()]
    if sizes != declared:
        raise GraphError(
            f"the kernel {launch.kernel.name} takes parameters of {sizes} bytes, but "
            f"{list(launch.arguments)} are declared with {declared}"
        )


def _wait_and_release(*held: object) -> None:
    """Holds the bound buffers of a dropped runner until its launches have ended."""
    cu.cuCtxSynchronize()


class CudaRunner(Runner):
    def __init__(self, backend: CudaBackend, plan: Plan, bindings: Bindings) -> None:
        super().__init__(backend, plan, bindings)
        self._backend = backend
        launches = [launch for regime in plan.regimes for launch in regime.launches if launch]
        examples = {launch.kernel: launch for launch in launches}
        self._functions = backend.load(examples)
        for variant, launch in examples.items():
            _check_signature(launch, self._functions[variant])
        self._parameters: list[Parameters] = []
        self._handles: list[Any] = []
        self._executable: Any = None
        self._stand_ins: dict[int, list[Buffer]] = {}  # arrays that were set on single nodes
        backend.context.release_with(self, _wait_and_release, bindings.buffers, self._stand_ins)

    def _pack(self, regime: int, launches: Sequence[Launch | None]) -> Parameters:
        bindings = self.bindings
        named = ChainMap[str, Any](bindings.buffers, self.internal[regime], bindings.messages)
        return Parameters(launches, self._functions, bindings.values, named, self._backend.staging)

    def _pack_one(self, regime: int, node: int) -> Parameters:
        return self._pack(regime, [self.plan.regimes[regime].launches[node]])

    def run_node(self, regime: int, node: int) -> None:
        self._pack_one(regime, node).launch(0, self._backend.stream)

    def prepare(self) -> None:
        self._parameters = [self._pack(i, r.launches) for i, r in enumerate(self.plan.regimes)]

    def setter(self, regime: int, sites: Sites) -> Callable[[Any], None]:
        return self._parameters[regime].setter(sites)

    def capture(self, regime: int) -> None:
        context = self._backend.context
        graph = check(cu.cuGraphCreate(0))
        context.release_with(self, cu.cuGraphDestroy, graph)  # its nodes name the executable's
        tables = [self._parameters[regime], *self._parameters]
        self._handles = []
        for node in range(len(self.plan.nodes)):
            parameters = next(
                table.nodes[node] for table in tables if table.nodes[node] is not None
            )
            self._handles.append(check(cu.cuGraphAddKernelNode(graph, None, 0, parameters)))
        for (before, after), later in zip(
            pairwise(self._handles), self.plan.nodes[1:], strict=True
        ):
            edge = cu.CUgraphEdgeData()
            if later.edge == "programmatic":
                edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            check(cu.cuGraphAddDependencies(graph, [before], [after], [edge], 1))
        self._executable = check(cu.cuGraphInstantiate(graph, 0))
        context.release_with(self, cu.cuGraphExecDestroy, self._executable)

    def update(self, regime: int, nodes: Iterable[int]) -> None:
        executable, handles, parameters = (
            self._executable,
            self._handles,
            self._parameters[regime].nodes,
        )
        set_parameters = cu.cuGraphExecKernelNodeSetParams
        for node in nodes:
            if status := set_parameters(executable, handles[node], parameters[node])[0]:
                raise fail(status, f" while rebinding {self.plan.nodes[node].name}")

    def enable(self, nodes: Iterable[int], enabled: bool) -> None:
        for node in nodes:
            if status := cu.cuGraphNodeSetEnabled(self._executable, self._handles[node], enabled)[
                0
            ]:
                raise fail(status, f" while toggling {self.plan.nodes[node].name}")

    def override(self, regime: int, node: int, grid: Shape, arguments: Mapping[str, Any]) -> None:
        parameters = self._pack_one(regime, node)
        for target, value in (*zip(AXES, grid, strict=True), *arguments.items()):
            parameters.set(0, target, value)
        handle = self._handles[node]
        check(cu.cuGraphExecKernelNodeSetParams(self._executable, handle, parameters.nodes[0]))
        for buffer in self._stand_ins.get(node, ()):
            self._backend.hold(buffer)
        self._stand_ins[node] = [value for value in arguments.values() if isinstance(value, Buffer)]

    def launch(self) -> None:
        check(cu.cuGraphLaunch(self._executable, self._backend.stream))
