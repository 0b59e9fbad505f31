"""A plan's captured graph, instantiated once for each set of nodes that its regimes use.

A disabled node still delays its successor by about 0.4 µs, and a rebind cannot change a cluster.
So each executable has only its regimes' nodes. When its turn comes, it gets the parameters that
were edited since its last.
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
        self._source = parameters
        self.set_since: set[int] = set()
        parameters.edited.clear()

    def differing_from(self, parameters: Parameters) -> set[int]:
        if self._source is not parameters:
            return set(self.chain.handles)
        return self.set_since.union(*parameters.edited)


def _shape(launch: Launch | None) -> Hashable:
    """What no rebind of a node can change: whether it ever runs, and its cluster."""
    return launch and (launch.can_run, launch.kernel.cluster)


class Executables:
    """They behave as one graph. Work is crossed off only once done, so an interrupt loses none."""

    def __init__(
        self, context: PrimaryContext, plan: Plan, regime: int, parameters: Parameters
    ) -> None:
        self._context, self._plan = context, plan
        self.regimes: dict[int, tuple[_Executable, Parameters]] = {}
        self._of_shape: dict[Hashable, _Executable] = {}
        self._overridden: dict[int, Parameters] = {}
        self._disabled: set[int] = set()
        self.add(regime, parameters)
        self._take_turn(*self.regimes[regime])

    def add(self, regime: int, parameters: Parameters) -> None:
        """Call it before the regime's first `update`."""
        shape = tuple(map(_shape, self._plan.regimes[regime].launches))
        if shape not in self._of_shape:
            self._of_shape[shape] = _Executable(self._context, self._plan, parameters)
        self.regimes[regime] = self._of_shape[shape], parameters

    def _set(self, executable: _Executable, nodes: Collection[int], parameters: Any) -> None:
        executable.set_since.update(nodes)
        handle, handles = executable.handle, executable.chain.handles
        set_parameters = cu.cuGraphExecKernelNodeSetParams
        for node in nodes:
            if status := set_parameters(handle, handles[node], parameters[node])[0]:
                raise fail(status, f" while rebinding {self._plan.nodes[node].name}")

    def _take_turn(self, executable: _Executable, parameters: Parameters) -> None:
        if differing := executable.differing_from(parameters):
            self._set(executable, differing, parameters.nodes)
            executable.holds(parameters)
        if self._overridden:
            by_hand = {node: own.nodes[0] for node, own in self._overridden.items()}
            self._set(executable, by_hand.keys() & executable.chain.handles, by_hand)
        self._toggled, self._current = True, executable

    def update(self, regime: int, nodes: Sequence[int]) -> None:
        if self._overridden:
            for node in nodes:
                self._overridden.pop(node, None)
        executable, parameters = self.regimes[regime]
        if executable is self._current:
            self._set(executable, nodes, parameters.nodes)
        else:
            self._take_turn(executable, parameters)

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
                raise fail(status, f" while toggling {self._plan.nodes[node].name}")
        executable.owed.clear()
        self._toggled = False
