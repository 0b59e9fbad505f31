"""A plan as a CUDA graph, and as single launches for the eager twin."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.base import Backend, Bound, Buffer, Runner, Shape, Sites
from mir_graph.backends.cuda.executables import Executables
from mir_graph.backends.cuda.modules import Modules, kernels_of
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
        modules: Modules,
    ) -> None:
        super().__init__(backend, plan, bindings)
        self._backend = backend  # whose streams the launches use
        self.queue, self._staging, self._modules = queue, staging, modules
        launches = (launch for regime in plan.regimes for launch in regime.launches if launch)
        self._unloaded = {launch.kernel: launch for launch in launches}
        self._load_finished()
        self._parameters: list[Parameters] = []  # of each regime
        self._stand_ins: dict[int, list[Buffer]] = {}  # arrays that were set on single nodes
        queue.release_with(self, _let_go, bindings.buffers, self._stand_ins)

    def _load(self, kernels: Iterable[Kernel]) -> None:
        new = [each for each in kernels if each in self._unloaded]
        self._modules.load(new)
        for each in new:
            _check_signature(self._unloaded[each], self._modules.functions[each])
            del self._unloaded[each]

    def _load_finished(self) -> None:
        """Loads all kernels but those that are still compiling in the background."""
        unfinished = self._modules.backlog.unfinished()
        self._load(each for each in self._unloaded if each not in unfinished)

    def _load_regime(self, regime: int) -> None:
        if self._unloaded:
            self._load(kernels_of([self.plan.regimes[regime]]))

    def _pack(self, regime: int, launches: Sequence[Launch | None]) -> Parameters:
        """For values outside the regime, as at its nearest end, where its grids are valid."""
        bindings, span, values = self.bindings, self.plan.regimes[regime], self.bindings.values
        if name := self.plan.regime_variable:
            values = values | {name: min(max(values[name], span.low), span.high)}
        named = ChainMap[str, Any](bindings.buffers, self.internal[regime], bindings.messages)
        return Parameters(launches, values, named, self._staging)

    def _pack_one(self, regime: int, node: int) -> Parameters:
        launch = self.plan.regimes[regime].launches[node]
        if launch and launch.kernel in self._unloaded:
            self._load_regime(regime)
        parameters = self._pack(regime, [launch])
        parameters.link(self._modules.functions)
        return parameters

    def run_node(self, regime: int, node: int) -> None:
        self._pack_one(regime, node).launch(0, self.queue.stream)

    def prepare(self) -> None:
        self._parameters = [self._pack(i, r.launches) for i, r in enumerate(self.plan.regimes)]

    def setter(self, regime: int, sites: Sites) -> Callable[[Any], None]:
        return self._parameters[regime].setter(sites)

    def parameters(self, regime: int) -> Parameters:
        """A regime's, whole: this waits for any of its kernels that are still compiling."""
        self._load_regime(regime)
        self._parameters[regime].link(self._modules.functions)
        return self._parameters[regime]

    def capture(self, regime: int) -> None:
        self._graph = Executables(self.queue.context, self.plan, regime, self.parameters(regime))
        self._load_finished()
        for index, each in enumerate(self.plan.regimes):
            if index != regime and self._unloaded.keys().isdisjoint(kernels_of([each])):
                self._graph.add(index, self.parameters(index))

    def update(self, regime: int, nodes: Sequence[int]) -> None:
        if regime not in self._graph.regimes:
            self._graph.add(regime, self.parameters(regime))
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
