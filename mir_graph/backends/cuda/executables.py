"""A plan's captured graph, instantiated once for each set of nodes that its regimes use.

A disabled node still delays its successor by about 0.4 µs, and a rebind cannot change a cluster.
So each executable has only its regimes' nodes. When its turn comes, it gets the parameters that
differ from those that it holds.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.cuda.chain import KernelChain
from mir_graph.backends.cuda.driver import PrimaryContext, fail
from mir_graph.backends.cuda.parameters import Parameters
from mir_graph.planner.launch import Launch
from mir_graph.planner.plan import Plan


class _Executable:
    def __init__(self, context: PrimaryContext, plan: Plan, parameters: Parameters) -> None:
        self.chain = KernelChain(context, plan.nodes)
        for node, given in enumerate(parameters.nodes):
            if given is not None:
                self.chain.append(node, given)
        self.handle = self.chain.instantiate()
        context.release_with(self, cu.cuGraphExecDestroy, self.handle)
        self.disabled: set[int] = set()  # once the nodes in `owed` have been toggled
        self.owed: set[int] = set()
        self.holds(parameters)

    def holds(self, parameters: Parameters) -> None:
        self._sent = parameters, parameters.snapshot()
        self.set_since: set[int] = set()

    def differing_from(self, parameters: Parameters) -> set[int]:
        source, snapshot = self._sent
        if source is not parameters:
            return set(self.chain.handles)
        return self.set_since | parameters.changed_since(snapshot)


def _shape(launch: Launch | None) -> Hashable:
    """What no rebind of a node can change: whether it ever runs, and its cluster."""
    return launch and (launch.can_run, launch.kernel.cluster)


class Executables:
    """They behave as one graph. Work is crossed off only once done, so an interrupt loses none."""

    def __init__(
        self, context: PrimaryContext, plan: Plan, parameters: Sequence[Parameters], regime: int
    ) -> None:
        self._nodes, self._parameters = plan.nodes, parameters
        shapes = [tuple(map(_shape, each.launches)) for each in plan.regimes]
        examples = dict(zip(shapes, parameters, strict=True))
        made = {shape: _Executable(context, plan, each) for shape, each in examples.items()}
        self._of_regime = [made[shape] for shape in shapes]
        self._overridden: dict[int, Parameters] = {}
        self._disabled: set[int] = set()
        self._take_turn(regime)

    def _set(self, executable: _Executable, nodes: Collection[int], parameters: Any) -> None:
        executable.set_since.update(nodes)
        handle, handles = executable.handle, executable.chain.handles
        set_parameters = cu.cuGraphExecKernelNodeSetParams
        for node in nodes:
            if status := set_parameters(handle, handles[node], parameters[node])[0]:
                raise fail(status, f" while rebinding {self._nodes[node].name}")

    def _take_turn(self, regime: int) -> None:
        executable, parameters = self._of_regime[regime], self._parameters[regime]
        if differing := executable.differing_from(parameters):
            self._set(executable, differing, parameters.nodes)
            executable.holds(parameters)
        by_hand = {node: own.nodes[0] for node, own in self._overridden.items()}
        self._set(executable, [n for n in by_hand if n in executable.chain.handles], by_hand)
        self._toggled, self._current = True, executable

    def update(self, regime: int, nodes: Sequence[int]) -> None:
        if self._overridden:
            for node in nodes:
                self._overridden.pop(node, None)
        if self._of_regime[regime] is self._current:
            self._set(self._current, nodes, self._parameters[regime].nodes)
        else:
            self._take_turn(regime)

    def override(self, node: int, parameters: Parameters) -> None:
        """`parameters` are of this node alone."""
        self._set(self._current, [node], {node: parameters.nodes[0]})
        self._overridden[node] = parameters

    def enable(self, nodes: Iterable[int], enabled: bool) -> None:
        self._toggled = True
        (self._disabled.difference_update if enabled else self._disabled.update)(nodes)

    def launch(self, stream: Any) -> None:
        if self._toggled:
            self._toggle(self._current)
        if status := cu.cuGraphLaunch(self._current.handle, stream)[0]:
            raise fail(status)

    def _toggle(self, executable: _Executable) -> None:
        handle, handles, disabled = executable.handle, executable.chain.handles, self._disabled
        executable.owed |= handles.keys() & (executable.disabled ^ disabled)
        executable.disabled = set(disabled)
        for node in executable.owed:
            if status := cu.cuGraphNodeSetEnabled(handle, handles[node], node not in disabled)[0]:
                raise fail(status, f" while toggling {self._nodes[node].name}")
        executable.owed.clear()
        self._toggled = False
