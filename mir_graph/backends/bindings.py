"""The current value of every step variable, buffer and message, and the checks on new ones."""

import math
import numbers
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from mir_graph.backends import dlpack
from mir_graph.backends.base import Backend, Bound, Buffer
from mir_graph.errors import BindingError
from mir_graph.graph.expr import Expr, Values, evaluate, evaluator, names_in
from mir_graph.graph.op import Use
from mir_graph.graph.tensor import Constraint, TensorSpec, Variable
from mir_graph.planner.plan import Plan


def unknown_name(name: object, known: Sequence[str], what: str) -> BindingError:
    close = get_close_matches(str(name), known, 1)
    hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known[:12]) or 'none'}"
    return BindingError(f"{name!r} is no {what}: {hint}")


def violation(constraint: Constraint, values: Values) -> BindingError:
    value, limit = evaluate(constraint.value, values), evaluate(constraint.limit, values)
    names = sorted(names_in(constraint.value) | names_in(constraint.limit))
    given = "".join(f", {name} = {values[name]}" for name in names)
    return BindingError(f"{constraint.reason}, but {value} exceeds {limit}{given}")


def checked_scalar(variable: Variable, value: Any) -> int | float:
    number: int | float
    if variable.is_real and isinstance(value, numbers.Real) and math.isfinite(value):
        number = float(value)
    elif not variable.is_real and isinstance(value, numbers.Integral):
        number = operator.index(value)
    else:
        kind = "a finite number" if variable.is_real else "an integer"
        raise BindingError(f"{variable.name} must be {kind}, not {value!r:.80}")
    if not variable.low <= number <= variable.high:
        raise BindingError(
            f"{variable.name} must be within [{variable.low}, {variable.high}], not {number}"
        )
    return number


class Bindings(Bound):
    """A refused update changes nothing. `changed` collects names until someone clears it."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        super().__init__({variable.name: variable.initial for variable in plan.variables})
        self._backend = backend
        self.variables = {variable.name: variable for variable in plan.variables}
        self.specs = {name: s for name, s in plan.tensors.items() if s.role != "temporary"}
        self.changed: set[str] = set()
        uses = [(name, use) for op in plan.ops for _, name, use in op.tensors()]
        self._written = {name for name, use in uses if use is not Use.READ}
        self.unbound = {name for name, _ in uses} & self.specs.keys()
        self._constraints = [(evaluator(c.value), evaluator(c.limit), c) for c in plan.constraints]
        self._varying = [
            (name, evaluator(spec.rows))
            for name, spec in self.specs.items()
            if isinstance(spec.rows, Expr) and spec.role != "message"
        ]
        self._checked = False  # the initial values may break a constraint

    def update(self, changes: Mapping[str, Any]) -> None:
        values, variables, buffers = self.values, self.variables, self.buffers
        scalars: dict[str, Any] = {}
        accepted: dict[str, Buffer] = {}
        messages: dict[str, Sequence[int]] = {}
        for name, value in changes.items():
            if name in values:
                variable = variables[name]
                if type(value) is not int or not variable.low <= value <= variable.high:
                    value = checked_scalar(variable, value)
                if value != values[name]:
                    scalars[name] = value
            elif name not in self.specs:
                raise unknown_name(name, [*values, *self.specs], "step variable or buffer")
            elif self.specs[name].role == "message":
                messages[name] = self._message(self.specs[name], value)
            elif type(value) is not Buffer:
                accepted[name] = self.accept(name, value)
            elif value is not buffers.get(name):  # one of our own, made for this tensor
                accepted[name] = value

        if scalars or accepted:
            values = values | scalars
            self._check(values, accepted, constraints=bool(scalars))
            for name in accepted:
                if name in buffers and buffers[name].foreign:
                    self._backend.hold(buffers[name])
            self.changed.update(scalars, accepted)  # first, so that an interrupt loses no change
            self.values = values
            buffers |= accepted
        self.messages |= messages
        if self.unbound:
            self.unbound.difference_update(accepted, messages)

    def swap(self, buffers: Mapping[str, Buffer], message: str, words: list[int]) -> None:
        """As `update` with no checks: for our own buffers, which have the rows they need."""
        if not buffers.items() <= self.buffers.items():
            self.changed.update(buffers)
            self.buffers.update(buffers)
        self.messages[message] = words

    def unbind(self, names: Iterable[str]) -> None:
        """Lets go of our own buffers. Others must be bound before the next launch."""
        for name in names:
            if self.buffers.pop(name, None):
                self.unbound.add(name)

    def check_complete(self) -> None:
        if self.unbound:
            names = ", ".join(sorted(self.unbound)[:8])
            raise BindingError(f"nothing is bound to {names}: rebind or write each before a launch")
        if not self._checked:
            self._check(self.values, {}, constraints=True)

    def _check(self, values: Values, accepted: Mapping[str, Buffer], constraints: bool) -> None:
        for value, limit, constraint in self._constraints if constraints else ():
            if value(values) > limit(values):
                raise violation(constraint, values)
        for name, rows in self._varying:
            buffer = accepted.get(name) or self.buffers.get(name)
            if buffer is not None and buffer.shape[0] < rows(values):
                raise BindingError(
                    f"{name} has {buffer.shape[0]} rows, but {self.specs[name].rows} is "
                    f"{rows(values)}: bind a larger buffer"
                )
        for name, buffer in accepted.items():
            if buffer.foreign:
                self._check_overlap(name, buffer, self.buffers | dict(accepted))
        self._checked |= constraints

    def _check_overlap(self, name: str, buffer: Buffer, buffers: Mapping[str, Buffer]) -> None:
        start, end = buffer.address, buffer.address + buffer.nbytes
        for other in buffers.keys() if name in self._written else self._written & buffers.keys():
            theirs = buffers[other]
            if other != name and theirs.address < end and start < theirs.address + theirs.nbytes:
                raise BindingError(f"{name} overlaps {other}, and the graph writes to one of them")

    def _message(self, spec: TensorSpec, words: Any) -> Sequence[int]:
        if isinstance(words, list) and len(words) <= spec.dim(0):
            with suppress(OverflowError, TypeError):
                return array("i", words)
        raise BindingError(f"{spec.name} must be a list of at most {spec.rows} 32-bit integers")

    def accept(self, name: str, source: Any) -> Buffer:
        """`source` as a buffer, if it suits the tensor `name`."""
        spec = self.specs[name]
        buffer = dlpack.adopt(self._backend, name, source, written=name in self._written)
        if buffer.dtype != spec.dtype:
            raise BindingError(f"{name} must be {spec.dtype}, but is {buffer.dtype}")
        self.check_shape(name, buffer.shape)
        if buffer.address % spec.alignment:
            raise BindingError(
                f"{name} must be aligned to {spec.alignment} bytes, but is at {buffer.address:#x}"
            )
        return buffer

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        spec = self.specs[name]
        varies = isinstance(spec.rows, Expr)
        if len(shape) != len(spec.shape) or shape[varies:] != spec.shape[varies:]:
            raise BindingError(f"{name} must have shape {list(spec.shape)}, but has {list(shape)}")
