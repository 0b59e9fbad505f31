"""A plan as a CUDA graph, and as single launches for the eager twin."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.base import Backend, Bound, Buffer, Runner, Shape, Sites
from mir_graph.backends.cuda.executables import Executables
from mir_graph.backends.cuda.parameters import Parameters, size_of
from mir_graph.backends.cuda.staging import Staging
from mir_graph.backends.cuda.work_queue import WorkQueue
from mir_graph.errors import GraphError
from mir_graph.planner.launch import AXES, Kernel, Launch
from mir_graph.planner.plan import Plan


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


def _let_go(*held: object) -> None:
    """Being its arguments keeps a dropped runner's buffers alive until its launches have ended."""


class CudaRunner(Runner):
    _graph: Executables  # made by `capture`

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        bindings: Bound,
        queue: WorkQueue,
        staging: Staging,
        functions: Mapping[Kernel, Any],
    ) -> None:
        super().__init__(backend, plan, bindings)
        self._backend = backend  # whose modules hold the functions
        self.queue, self._staging, self._functions = queue, staging, functions
        launches = (launch for regime in plan.regimes for launch in regime.launches if launch)
        for variant, launch in {launch.kernel: launch for launch in launches}.items():
            _check_signature(launch, functions[variant])
        self.parameters: list[Parameters] = []  # of each regime
        self._stand_ins: dict[int, list[Buffer]] = {}  # arrays that were set on single nodes
        queue.release_with(self, _let_go, bindings.buffers, self._stand_ins)

    def _pack(self, regime: int, launches: Sequence[Launch | None]) -> Parameters:
        """For values outside the regime, as at its nearest end, where its grids are valid."""
        bindings, span, values = self.bindings, self.plan.regimes[regime], self.bindings.values
        if name := self.plan.regime_variable:
            values = values | {name: min(max(values[name], span.low), span.high)}
        named = ChainMap[str, Any](bindings.buffers, self.internal[regime], bindings.messages)
        return Parameters(launches, self._functions, values, named, self._staging)

    def _pack_one(self, regime: int, node: int) -> Parameters:
        return self._pack(regime, [self.plan.regimes[regime].launches[node]])

    def run_node(self, regime: int, node: int) -> None:
        self._pack_one(regime, node).launch(0, self.queue.stream)

    def prepare(self) -> None:
        self.parameters = [self._pack(i, r.launches) for i, r in enumerate(self.plan.regimes)]

    def setter(self, regime: int, sites: Sites) -> Callable[[Any], None]:
        return self.parameters[regime].setter(sites)

    def capture(self, regime: int) -> None:
        self._graph = Executables(self.queue.context, self.plan, self.parameters, regime)

    def update(self, regime: int, nodes: Sequence[int]) -> None:
        self._graph.update(regime, nodes)

    def enable(self, nodes: Iterable[int], enabled: bool) -> None:
        self._graph.enable(nodes, enabled)

    def override(self, regime: int, node: int, grid: Shape, arguments: Mapping[str, Any]) -> None:
        parameters = self._pack_one(regime, node)
        for target, value in (*zip(AXES, grid, strict=True), *arguments.items()):
            parameters.set(0, target, value)
        self._graph.override(node, parameters)
        for buffer in self._stand_ins.get(node, ()):
            self.queue.hold(buffer)
        self._stand_ins[node] = [value for value in arguments.values() if isinstance(value, Buffer)]

    def launch(self) -> None:
        self._graph.launch(self.queue.stream)
