"""A plan with its memory on a backend: what executors and models both run."""

from collections.abc import Callable, Mapping

from mir_graph.backends.base import Backend, Buffer
from mir_graph.backends.bindings import Bindings
from mir_graph.backends.replay import RegimeFinder, Replay, is_enabled
from mir_graph.planner.plan import Plan, ranges_of


class Instance:
    """Call it inside `with backend.active:`."""

    def __init__(self, backend: Backend, plan: Plan, eager: bool) -> None:
        self.backend, self.plan, self.eager = backend, plan, eager
        self.bindings = Bindings(plan, backend)
        self.runner = backend.runner(plan, self.bindings)
        self.find_regime = RegimeFinder(plan)
        self._replay: Replay | None = None
        # Set by a tool that looks inside launches, and called in place of `run`.
        self.interceptor: Callable[[], None] | None = None

    def allocate(self, name: str) -> None:
        spec = self.bindings.specs[name]
        shape = spec.largest_shape(ranges_of(self.plan))
        self.bindings.update({name: self.backend.allocate(shape, spec.dtype, zeroed=True)})

    def complete(self) -> None:
        for name in sorted(self.bindings.unbound):
            if self.bindings.specs[name].role == "output":
                self.allocate(name)
        self.bindings.check_complete()

    def replay(self) -> Replay:
        if self._replay is None:
            self.complete()
            self._replay = Replay(self.plan, self.runner, self.bindings, self.backend.stats)
        return self._replay

    def enabled_nodes(self) -> tuple[int, list[int]]:
        """The current regime, and the nodes that run in it."""
        self.complete()
        values = self.bindings.values
        regime = self.find_regime(values)
        launches = self.plan.regimes[regime].launches
        return regime, [node for node, launch in enumerate(launches) if is_enabled(launch, values)]

    def launch(self) -> None:
        (self.interceptor or self.run)()

    def launch_again(self, buffers: Mapping[str, Buffer], message: str, words: list[int]) -> None:
        """Launches with the same variables, and with these as for `Bindings.swap`.

        For this one, `with backend.launching:` is enough.
        """
        if self._replay and not self.bindings.changed:
            self._replay.swap(buffers, message, words)
            if not self.interceptor:
                self.runner.launch()
                return
        else:
            self.bindings.swap(buffers, message, words)
        with self.backend.active:
            self.launch()

    def run(self) -> None:
        if self.eager:
            regime, nodes = self.enabled_nodes()
            for node in nodes:
                self.runner.run_node(regime, node)
        else:
            (self._replay or self.replay()).launch()
