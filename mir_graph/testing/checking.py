"""One launch, made three ways: by the ops' definitions, kernel by kernel, and by replay."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from mir_graph.backends.instance import Instance
from mir_graph.backends.parts import counter_reset, counters, launch_part
from mir_graph.graph.op import Use
from mir_graph.graph.tensor import NUMPY_TYPES, HostArray
from mir_graph.ops.log_probs import LogProbs
from mir_graph.ops.sample import Sample
from mir_graph.testing.compare import measure
from mir_graph.testing.faults import Fault, FaultFound, Kind, spelled
from mir_graph.testing.poison import Poisoner, as_bytes, scratch, stray_write
from mir_graph.testing.views import POISON, Unit, View, bits, lacks_definition

# NumPy takes seconds over a gigabyte of weights, so past this each kernel is compared only once.
_THOROUGH_WEIGHT_BYTES = 1 << 30
_WATCHED_BYTES = 64 << 20  # the most that a launch copies to look for stray writes in the arena
_FP8_STEP = 2.0**-3
_LOG_ROUNDING = 1e-5  # of a log-probability in float32, however small it is


def _first_change(actual: HostArray, expected: HostArray) -> str | None:
    wrong = bits(actual) != bits(expected)
    if not wrong.any():
        return None
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return f"at {list(at)} it has {float(actual[at]):g}, not {float(expected[at]):g}"


class Checker:
    """Its `launch` stands in for the instance's, and raises `FaultFound`."""

    def __init__(self, instance: Instance, poison: Poisoner, tolerance: float) -> None:
        self._instance, self._poison, self._tolerance = instance, poison, tolerance
        self._backend, plan = instance.backend, instance.plan
        uses = [(name, use) for op in plan.ops for _, name, use in op.tensors()]
        self._state = list(dict.fromkeys(name for name, use in uses if use is Use.UPDATE))
        self._outputs = [name for name, spec in plan.tensors.items() if spec.role == "output"]
        weights = sum(s.bytes_at({}) for s in plan.tensors.values() if s.role == "weight")
        self.thorough = weights <= _THOROUGH_WEIGHT_BYTES
        self._compared: set[object] = set()
        self._reset_counters = counter_reset(instance)
        self.regimes: set[int] = set()
        self.undefined: set[str] = set()  # nodes whose ops have no NumPy definition
        self.launches = self.comparisons = 0
        self.worst_error = 0.0

    def launch(self) -> None:
        view = self._view = View(self._instance)
        self.launches += 1
        self.regimes.add(view.regime)
        before = view.read(self._state)
        self._start_from({})
        eager = self._run_eagerly(before)
        self._start_from(before)
        self._instance.run()
        kept = {*self._state, *self._outputs}
        last = {name: i for i, written in enumerate(eager) for name in written if name in kept}
        for name, index in last.items():
            if change := _first_change(view.read([name])[name], eager[index][name]):
                self._find_first_difference(before, eager)
                problem = f"{name} differs from the eager twin's, but not on a second try: {change}"
                self._fail("replay", view.units[index], problem)
        self._check_leftovers()

    def _fail(self, kind: Kind, unit: Unit | None, problem: str) -> NoReturn:
        node = self._view.plan.nodes[unit.nodes[0]].name if unit else None
        raise FaultFound(Fault(kind, node, problem, spelled(self._view.values)))

    def _start_from(self, state: Mapping[str, HostArray]) -> None:
        for name, array in state.items():
            if buffer := self._view.buffer(name):
                self._backend.write(buffer, array)
        outputs = [self._instance.bindings.buffers[name] for name in self._outputs]
        self._poison([*scratch(self._instance, self._view.regime), *outputs])

    def _run_eagerly(self, state: Mapping[str, HostArray]) -> list[dict[str, HostArray]]:
        """What each unit wrote. A definition is given its inputs as their writers left them, so
        errors do not add up, and a buffer that is overwritten too soon shows at its reader."""
        view, backend = self._view, self._backend
        arenas = [] if backend.separate_buffers else scratch(self._instance, view.regime)
        arena = next((a for a in arenas if a.nbytes * len(view.units) <= _WATCHED_BYTES), None)
        image = backend.read(arena) if arena else None
        known, results = dict(state), []
        for unit in view.units:
            for node in unit.nodes:
                self._instance.runner.run_node(view.regime, node)
            results.append(view.read(unit.written()))
            if arena and image is not None:
                earlier, image = image, backend.read(arena)
                if (at := stray_write(view, unit.nodes, earlier, image)) is not None:
                    self._fail("bounds", unit, f"it wrote outside its buffers, at arena byte {at}")
            key = view.regime, *(view.launches[node].kernel for node in unit.nodes)
            if any(map(lacks_definition, unit.ops)):
                self.undefined.add(view.plan.nodes[unit.nodes[0]].name)
            elif unit.ops and (self.thorough or key not in self._compared):
                self._compared.add(key)
                inputs = known | view.read(name for name in unit.inputs() if name not in known)
                self._compare(unit, inputs, results[-1])
            known |= results[-1]
        self._check_leftovers()
        return results

    def _compare(
        self, unit: Unit, inputs: Mapping[str, HostArray], actual: Mapping[str, HostArray]
    ) -> None:
        expected, updated = self._view.define(unit, inputs), unit.names(Use.UPDATE)
        self.comparisons += 1
        for name, got in actual.items():
            wanted = expected[name]
            ours, theirs = got, wanted
            if name in updated:  # the rest of a pool would drown out the few rows that change
                old = bits(inputs[name])
                changed = (bits(got) != old) | (bits(wanted) != old)
                ours, theirs = got[changed], wanted[changed]
            error, at = measure(ours, theirs)
            if got.dtype == NUMPY_TYPES["fp8"] and error <= _FP8_STEP / 2:
                continue  # a value close to halfway may round to either neighbour
            is_chance = isinstance(unit.written()[name], Sample | LogProbs) and got.dtype == "f4"
            if is_chance and np.allclose(got, wanted, rtol=0, atol=_LOG_ROUNDING):
                continue  # a sure token's is a small difference of large logits
            self.worst_error = max(self.worst_error, error)
            if error > self._tolerance:
                index = np.argwhere(changed)[at[0]].tolist() if name in updated else list(at)
                kernels = dict.fromkeys(self._view.launches[n].kernel.name for n in unit.nodes)
                self._fail(
                    "kernel",
                    unit,
                    f"{unit.written()[name].kind}, run by {' and '.join(kernels)}, gives {name} "
                    f"with a relative error of {error:.3g}: at {index} it has "
                    f"{float(ours[at]):g}, not {float(theirs[at]):g}",
                )

    def _check_leftovers(self) -> None:
        view, backend = self._view, self._backend
        for name in self._outputs:
            whole = as_bytes(self._instance.bindings.buffers[name])
            rest = whole.rows(view.plan.tensors[name].bytes_at(view.values), whole.nbytes)
            if (backend.read(rest) != POISON).any():
                writer = next((unit for unit in view.units if name in unit.written()), None)
                self._fail("bounds", writer, f"{name} was written past its last row")
        for name, buffer in counters(self._instance).items():
            if backend.read(buffer).any():
                self._fail("kernel", None, f"the counters {name} were not left as zeros")

    def _find_first_difference(
        self, state: Mapping[str, HostArray], eager: list[dict[str, HostArray]]
    ) -> None:
        """Replays ever longer prefixes, since the arena keeps a result only for a while."""
        for unit, expected in zip(self._view.units, eager, strict=True):
            self._start_from(state)
            self._reset_counters()
            launch_part(self._instance, range(unit.nodes[-1] + 1))
            for name, got in self._view.read(expected).items():
                if change := _first_change(got, expected[name]):
                    op = unit.written()[name].kind
                    problem = f"{op} gives {name} other bits than in the eager twin: {change}"
                    self._fail("replay", unit, problem)
