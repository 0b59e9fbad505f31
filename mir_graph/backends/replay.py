"""Captures a plan once, and before each launch updates only the nodes whose values changed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mir_graph.backends.base import Runner, Shape, Sites, Stats
from mir_graph.backends.bindings import Bindings
from mir_graph.graph.expr import Values, evaluate, evaluator
from mir_graph.planner.launch import AXES, Launch, Scalar
from mir_graph.planner.plan import Plan


def is_enabled(launch: Launch | None, values: Values) -> bool:
    return launch is not None and all(evaluate(size, values) > 0 for size in launch.grid)


class RegimeFinder:
    def __init__(self, plan: Plan) -> None:
        self._variable = plan.regime_variable
        self._tops = [regime.high for regime in plan.regimes]

    def __call__(self, values: Values) -> int:
        return bisect_left(self._tops, values[self._variable]) if self._variable else 0


class _Watch:
    """One distinct expression, buffer or message of a regime, and every place where it stands."""

    __slots__ = ("evaluate", "is_grid", "nodes", "set", "value")

    def __init__(self, runner: Runner, regime: int, sites: Sites, expr: Any = None) -> None:
        self.evaluate, self.set = evaluator(expr), runner.setter(regime, sites)
        self.nodes = frozenset(node for node, _ in sites)
        self.is_grid = sites[0][1] in AXES
        self.value: Any = None


class _Regime:
    """A regime's binding table, indexed for the step."""

    def __init__(self, plan: Plan, index: int, runner: Runner, bindings: Bindings) -> None:
        regime = plan.regimes[index]
        places: dict[tuple[Any, str], dict[tuple[int, str], None]] = defaultdict(dict)
        keys: dict[str, set[tuple[Any, str]]] = defaultdict(set)
        self.buffers: dict[str, _Watch] = {}
        self.messages: dict[str, _Watch] = {}
        for name, sites in regime.bindings.items():
            if name in bindings.specs:
                is_message = bindings.specs[name].role == "message"
                (self.messages if is_message else self.buffers)[name] = _Watch(runner, index, sites)
                continue
            for node, target in sites:
                launch = regime.launches[node]
                assert launch is not None
                argument = launch.arguments.get(target)
                key = (
                    launch.value_at(target),
                    argument.type if isinstance(argument, Scalar) else "grid",
                )
                places[key][node, target] = None
                keys[name].add(key)
        watches = {key: _Watch(runner, index, list(sites), key[0]) for key, sites in places.items()}
        self.watches = {name: frozenset(watches[key] for key in keys[name]) for name in keys}
        self.empty_grids: set[_Watch] = set()
        self.nodes = frozenset(
            node
            for node, launch in enumerate(regime.launches)
            if launch and all(not isinstance(size, int) or size > 0 for size in launch.grid)
        )
        self.enabled = self.nodes
        self.forms: list[int] = []  # for each node, a number that equal launches share
        self.stale = set(self.watches)  # names that changed since this regime last ran


def _number_forms(plan: Plan, runner: Runner, regimes: list[_Regime]) -> None:
    numbers: dict[Any, int] = {None: -1}
    for regime, planned, internal in zip(regimes, plan.regimes, runner.internal, strict=True):
        for launch in planned.launches:
            form = None
            if launch:
                addresses = [
                    internal[a.buffer].address for a in launch.buffers() if a.buffer in internal
                ]
                form = (
                    launch.kernel,
                    launch.grid,
                    launch.block,
                    *launch.arguments.values(),
                    *addresses,
                )
            regime.forms.append(numbers.setdefault(form, len(numbers)))


class Replay:
    def __init__(self, plan: Plan, runner: Runner, bindings: Bindings, stats: Stats) -> None:
        self._runner, self._bindings, self._stats = runner, bindings, stats
        self._find_regime = RegimeFinder(plan)
        runner.prepare()
        self._regimes = [_Regime(plan, i, runner, bindings) for i in range(len(plan.regimes))]
        _number_forms(plan, runner, self._regimes)
        # Each piece of pending work is cleared only once it is done, so an interrupt loses none.
        self._dirty: set[int] = set()
        self._current = self._find_regime(bindings.values)
        self._forms = [-1] * len(plan.nodes)  # of the launch that each node has, or is due to get
        self._enter(self._current)
        self._edit_parameters()
        runner.capture(self._current)
        self._enabled: frozenset[int] | None = self._regimes[self._current].enabled
        self._all = frozenset(range(len(plan.nodes)))
        runner.enable(self._all - self._enabled, False)
        self._dirty -= self._enabled
        stats.captures += 1

    def _enter(self, index: int) -> None:
        """Marks the nodes that a regime runs differently, or whose inputs changed since it ran."""
        regime, forms, dirty = self._regimes[index], self._forms, self._dirty
        for name in regime.stale:
            dirty.update(*(watch.nodes for watch in regime.watches.get(name, ())))
        for node in regime.nodes:
            if forms[node] != regime.forms[node]:
                dirty.add(node)
                forms[node] = regime.forms[node]
        self._current = index

    def _edit_parameters(self) -> None:
        bindings, dirty = self._bindings, self._dirty
        values = bindings.values
        if bindings.changed:
            for other in self._regimes:
                other.stale |= bindings.changed
            index = self._find_regime(values)
            if index != self._current:
                self._enter(index)
            bindings.changed.clear()
        regime = self._regimes[self._current]
        if not regime.stale:
            return
        watches: set[_Watch] = set()
        for name in regime.stale:
            if name in regime.watches:
                watches |= regime.watches[name]
            elif name in regime.buffers:
                regime.buffers[name].set(bindings.buffers[name])
                dirty |= regime.buffers[name].nodes
        for watch in watches:
            value = watch.evaluate(values)
            if value == watch.value:
                continue
            if watch.is_grid and (value <= 0) != (watch in regime.empty_grids):
                empty = regime.empty_grids ^ {watch}
                regime.enabled = regime.nodes.difference(*(other.nodes for other in empty))
                regime.empty_grids = empty
            watch.set(max(1, value) if watch.is_grid else value)
            dirty |= watch.nodes
            watch.value = value
        regime.stale.clear()

    def _flush(self) -> None:
        self._edit_parameters()
        runner, regime, dirty = self._runner, self._regimes[self._current], self._dirty
        for name, watch in regime.messages.items():
            watch.set(self._bindings.messages[name])
            dirty |= watch.nodes
        # A disabled node stays dirty until it is needed.
        touched = dirty & regime.enabled
        runner.update(self._current, touched)
        dirty -= touched
        if self._enabled is not regime.enabled:
            before, self._enabled = self._enabled, None  # unknown, should the toggles be cut short
            toggled = self._all if before is None else before ^ regime.enabled
            runner.enable(toggled & regime.enabled, True)
            runner.enable(toggled - regime.enabled, False)
            self._enabled = regime.enabled
            touched |= toggled
        self._stats.rebinds += len(touched)

    def launch(self) -> None:
        self._flush()
        self._runner.launch()

    def override(self, node: int, grid: Shape, arguments: Mapping[str, Any]) -> None:
        self._flush()
        self._runner.override(self._current, node, grid, arguments)
        self._stats.rebinds += 1
