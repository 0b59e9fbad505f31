"""A plan's captured graph, instantiated once for each set of nodes that its regimes use.

A disabled node still delays its successor by about 0.4 µs, and a rebind cannot change a cluster.
So each executable has only its regimes' nodes, and catches up on rebinds when its turn comes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.chain import KernelChain
from mir_graph.backends.cuda.driver import PrimaryContext, check, fail
from mir_graph.backends.cuda.parameters import Parameters
from mir_graph.planner.plan import Plan


class _Executable:
    def __init__(self, context: PrimaryContext, plan: Plan, parameters: Parameters) -> None:
        self.chain = KernelChain(context, plan.nodes)
        for node, given in enumerate(parameters.nodes):
            if given is not None:
                self.chain.append(node, given)
        self.handle = self.chain.instantiate()
        context.release_with(self, cu.cuGraphExecDestroy, self.handle)
        self.stale = set(self.chain.handles)
        self.enabled: dict[int, bool | None] = dict.fromkeys(self.chain.handles, True)


class Executables:
    """They behave as one graph. Work is crossed off only once done, so an interrupt loses none."""

    def __init__(
        self, context: PrimaryContext, plan: Plan, parameters: Sequence[Parameters], regime: int
    ) -> None:
        self._nodes, self._parameters = plan.nodes, parameters
        shapes = [
            tuple(launch and (launch.kernel.cluster or ()) for launch in each.launches)
            for each in plan.regimes
        ]
        examples = dict(zip(shapes, parameters, strict=True))
        made = {shape: _Executable(context, plan, each) for shape, each in examples.items()}
        self._all, self._of_regime = list(made.values()), [made[shape] for shape in shapes]
        self._current = self._of_regime[regime]
        self._updated: set[int] = set()  # since the current one took over
        self._overridden: dict[int, Parameters] = {}
        self._disabled: set[int] = set()
        self._toggled = False
        self.update(regime, ())

    def _set(self, nodes: Iterable[int], parameters: Any) -> None:
        executable, handles = self._current.handle, self._current.chain.handles
        set_parameters = cu.cuGraphExecKernelNodeSetParams
        for node in nodes:
            if status := set_parameters(executable, handles[node], parameters[node])[0]:
                raise fail(status, f" while rebinding {self._nodes[node].name}")

    def update(self, regime: int, nodes: Sequence[int]) -> None:
        current, parameters = self._of_regime[regime], self._parameters[regime].nodes
        if current is not self._current:
            for other in self._all:
                if other is not self._current:
                    other.stale |= self._updated & other.chain.handles.keys()
            self._current, self._updated, self._toggled = current, set(), True
        self._updated.update(nodes)
        for node in nodes if self._overridden else ():
            self._overridden.pop(node, None)
        self._set(nodes, parameters)
        if current.stale:
            by_hand = {node: own.nodes[0] for node, own in self._overridden.items()}
            self._set(current.stale.difference(nodes, by_hand), parameters)
            self._set(current.stale & by_hand.keys(), by_hand)
            current.stale.clear()

    def override(self, node: int, parameters: Parameters) -> None:
        """`parameters` are of this node alone."""
        self._updated.add(node)
        self._set([node], {node: parameters.nodes[0]})
        self._overridden[node] = parameters

    def enable(self, nodes: Iterable[int], enabled: bool) -> None:
        self._toggled = True
        (self._disabled.difference_update if enabled else self._disabled.update)(nodes)

    def launch(self, stream: Any) -> None:
        current = self._current
        if self._toggled:
            for node, handle in current.chain.handles.items():
                if current.enabled[node] is not (enabled := node not in self._disabled):
                    current.enabled[node] = None  # unknown, should this be cut short
                    if status := cu.cuGraphNodeSetEnabled(current.handle, handle, enabled)[0]:
                        raise fail(status, f" while toggling {self._nodes[node].name}")
                    current.enabled[node] = enabled
            self._toggled = False
        check(cu.cuGraphLaunch(current.handle, stream))
