"""Captures a plan once, and before each launch updates only the nodes whose values changed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce
from operator import or_
from typing import Any

from mir_graph.backends.base import Buffer, Runner, Shape, Sites, Stats
from mir_graph.backends.bindings import Bindings
from mir_graph.graph.expr import Values, evaluate, evaluator
from mir_graph.planner.launch import AXES, Launch, Scalar, TensorMap
from mir_graph.planner.plan import Plan


def is_enabled(launch: Launch | None, values: Values) -> bool:
    return launch is not None and all(evaluate(size, values) > 0 for size in launch.grid)


class RegimeFinder:
    def __init__(self, plan: Plan) -> None:
        self.variable = plan.regime_variable
        self._tops = [regime.high for regime in plan.regimes]

    def __call__(self, values: Values) -> int:
        return bisect_left(self._tops, values[self.variable]) if self.variable else 0


def _mask(nodes: Iterable[int]) -> int:
    """Sets of nodes are the bits of an integer, which a step can combine in no time."""
    return sum(1 << node for node in set(nodes))


@lru_cache(maxsize=1024)
def _members(mask: int) -> tuple[int, ...]:
    return tuple(node for node in range(mask.bit_length()) if (mask >> node) & 1)


class _Watch:
    """One distinct expression, buffer or message of a regime, and every place where it stands."""

    __slots__ = ("evaluate", "is_grid", "nodes", "set", "value")

    def __init__(self, runner: Runner, regime: int, sites: Sites, expr: Any = None) -> None:
        self.evaluate, self.set = evaluator(expr), runner.setter(regime, sites)
        self.nodes = _mask(node for node, _ in sites)
        self.is_grid = sites[0][1] in AXES
        self.value: Any = None


class _Regime:
    """A regime's binding table, indexed for the step."""

    def __init__(self, plan: Plan, index: int, runner: Runner, bindings: Bindings) -> None:
        regime, internal = plan.regimes[index], runner.internal[index]
        places: dict[tuple[Any, str], dict[tuple[int, str], None]] = defaultdict(dict)
        keys: dict[str, set[tuple[Any, str]]] = defaultdict(set)
        self.buffers: dict[str, _Watch] = {}
        self.messages: dict[str, _Watch] = {}
        # By a set of enabled nodes and the names of some buffers: where those stand in them.
        self.swaps: dict[tuple[int, tuple[str, ...]], list[tuple[str, _Watch]]] = {}
        for name, sites in regime.bindings.items():
            if name in bindings.specs:
                is_message = bindings.specs[name].role == "message"
                (self.messages if is_message else self.buffers)[name] = _Watch(runner, index, sites)
                continue
            for node, target in sites:
                launch = regime.launches[node]
                assert launch is not None
                argument = launch.arguments.get(target)
                kind = argument.type if isinstance(argument, Scalar) else "grid"
                places[launch.value_at(target), kind][node, target] = None
                keys[name].add((launch.value_at(target), kind))
        watches = {key: _Watch(runner, index, list(sites), key[0]) for key, sites in places.items()}
        self.watches = {name: frozenset(watches[key] for key in keys[name]) for name in keys}
        self.nodes_of = {name: _mask(n for n, _ in regime.bindings[name]) for name in keys}

        # What decides each node's parameters, apart from the bindings. A tensor map holds a size.
        self.forms = {
            node: (
                (launch.kernel, launch.grid, launch.block, launch.arguments),
                [
                    (buffer.address, buffer.nbytes if isinstance(argument, TensorMap) else None)
                    for argument in launch.buffers()
                    if (buffer := internal.get(argument.buffer or ""))
                ],
            )
            for node, launch in enumerate(regime.launches)
            if launch and launch.can_run
        }
        self.nodes = self.enabled = _mask(self.forms)
        self.lacking = self.nodes  # those that hold another regime's launch, or none
        self.empty_grids: set[_Watch] = set()
        self.variables = frozenset(self.watches)
        self.stale = set(self.watches)  # names that changed since this regime last ran

    def conflicts(self, other: "_Regime") -> int:
        return _mask(n for n, form in self.forms.items() if other.forms.get(n, form) != form)


class Replay:
    """Pending work is cleared only once it is done, so an interrupt loses none."""

    def __init__(self, plan: Plan, runner: Runner, bindings: Bindings, stats: Stats) -> None:
        self._runner, self._bindings, self._stats = runner, bindings, stats
        self._find_regime = RegimeFinder(plan)
        runner.prepare()
        self._regimes = [_Regime(plan, i, runner, bindings) for i in range(len(plan.regimes))]
        self._conflicts = [[a.conflicts(b) for b in self._regimes] for a in self._regimes]
        self._all, self._dirty = _mask(range(len(plan.nodes))), 0
        self._changed: set[str] = set()  # names, since the current regime was entered
        self._swapped: set[str] = set()  # buffers that only the enabled nodes have been given
        self._current = self._find_regime(bindings.values)
        self._enter(self._current)
        self._edit_parameters()
        runner.capture(self._current)
        self._enabled: int | None = self._regimes[self._current].enabled
        runner.enable(_members(self._all & ~self._enabled), False)
        self._dirty &= ~self._enabled
        stats.captures += 1

    def _enter(self, index: int) -> None:
        """Marks the nodes that a regime runs differently, or whose inputs changed since it ran."""
        regime, last = self._regimes[index], self._regimes[self._current]
        for other in self._regimes:
            if other is not last:
                other.stale |= self._changed
        dirty, others = regime.lacking, ~regime.nodes
        for name in regime.stale & regime.variables:
            dirty |= regime.nodes_of[name]
        self._dirty |= dirty
        for other, conflicts in zip(self._regimes, self._conflicts[index], strict=True):
            other.lacking = (other.lacking & others) | conflicts
        self._current, self._changed = index, set()

    def _edit_parameters(self) -> None:
        bindings, regime = self._bindings, self._regimes[self._current]
        if changed := bindings.changed:
            changed |= self._swapped
            self._swapped.clear()
            self._changed |= changed
            regime.stale |= changed
            find = self._find_regime
            if find.variable in changed and (index := find(bindings.values)) != self._current:
                self._enter(index)
                regime = self._regimes[index]
            changed.clear()
        watched, buffers, dirty = regime.buffers, bindings.buffers, self._dirty
        for name in regime.stale:
            if name in watched:
                watch = watched[name]
                watch.set(buffers[name])
                dirty |= watch.nodes
        self._dirty = dirty
        if names := regime.stale & regime.variables:
            self._edit_scalars(regime, names)
        regime.stale.clear()

    def _edit_scalars(self, regime: _Regime, names: set[str]) -> None:
        values = self._bindings.values
        for watch in {watch for name in names for watch in regime.watches[name]}:
            value = watch.evaluate(values)
            if value == watch.value:
                continue
            if watch.is_grid and (value <= 0) != (watch in regime.empty_grids):
                empty = regime.empty_grids ^ {watch}
                regime.enabled = regime.nodes & ~reduce(or_, (other.nodes for other in empty), 0)
                regime.empty_grids = empty
            watch.set(max(1, value) if watch.is_grid else value)
            self._dirty |= watch.nodes
            watch.value = value

    def _flush(self) -> None:
        self._edit_parameters()
        runner, regime = self._runner, self._regimes[self._current]
        for name, watch in regime.messages.items():
            watch.set(self._bindings.messages[name])
            self._dirty |= watch.nodes
        touched = self._dirty & regime.enabled  # a disabled node stays dirty until it is needed
        runner.update(self._current, _members(touched))
        self._dirty ^= touched
        if self._enabled != regime.enabled:
            before, self._enabled = self._enabled, None  # unknown, should the toggles be cut short
            toggled = self._all if before is None else before ^ regime.enabled
            runner.enable(_members(toggled & regime.enabled), True)
            runner.enable(_members(toggled & ~regime.enabled), False)
            self._enabled = regime.enabled
            touched |= toggled
        self._stats.rebinds += touched.bit_count()

    def launch(self) -> None:
        self._flush()
        self._runner.launch()

    def swap(self, buffers: Mapping[str, Buffer], message: str, words: list[int]) -> None:
        """As `Bindings.swap`, and rebinds at once: for when nothing else changed since a launch.

        Disabled nodes, which are most of a sampler's, get the buffers at the next change.
        """
        bindings, regime = self._bindings, self._regimes[self._current]
        bindings.messages[message], watch = words, regime.messages[message]
        watch.set(words)
        touched = watch.nodes & regime.enabled
        try:
            if not buffers.items() <= bindings.buffers.items():
                bindings.buffers.update(buffers)
                self._swapped.update(buffers)
                key = regime.enabled, tuple(buffers)
                for name, watch in regime.swaps.get(key) or self._plan_swap(*key):
                    watch.set(buffers[name])
                    touched |= watch.nodes
            self._runner.update(self._current, nodes := _members(touched))
        except BaseException:
            bindings.changed.update(buffers)
            raise
        self._stats.rebinds += len(nodes)

    def _plan_swap(self, enabled: int, names: tuple[str, ...]) -> list[tuple[str, _Watch]]:
        table = self._runner.plan.regimes[self._current].bindings
        watches = self._regimes[self._current].swaps[enabled, names] = [
            (name, _Watch(self._runner, self._current, sites))
            for name in names
            if (sites := [site for site in table.get(name, ()) if (enabled >> site[0]) & 1])
        ]
        return watches

    def launch_only(self, nodes: range) -> None:
        """As `launch`, with every other node disabled for the while."""
        self._flush()
        others = [node for node in _members(self._enabled or 0) if node not in nodes]
        try:
            self._runner.enable(others, False)
            self._runner.launch()
        finally:
            self._runner.enable(others, True)

    def override(self, node: int, grid: Shape, arguments: Mapping[str, Any]) -> None:
        self._flush()
        self._runner.override(self._current, node, grid, arguments)
        self._stats.rebinds += 1
