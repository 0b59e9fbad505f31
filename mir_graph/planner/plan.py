"""The plan: pure data that says what to capture, where buffers live and what each step rebinds."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny, ValidationError

import mir_graph.ops  # noqa: F401  (fills OP_TYPES)
from mir_graph.errors import GraphError
from mir_graph.files import data_folder, write_atomically
from mir_graph.graph.expr import Ranges, names_in
from mir_graph.graph.graph import Graph, describe
from mir_graph.graph.op import OP_TYPES, Op, Use
from mir_graph.graph.tensor import Constraint, TensorSpec, Variable
from mir_graph.planner.device import Device
from mir_graph.planner.launch import AXES, Launch, Scalar

FORMAT, VERSION = "mir-graph-plan", 1
MAX_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Node:
    """A kernel node. Over a programmatic edge it may start before the one before it ends."""

    name: str
    edge: Literal["plain", "programmatic"]


@dataclass(frozen=True, slots=True)
class Placement:
    """A buffer's bytes in the arena, from the first node that uses it through the last."""

    offset: int
    bytes: int
    first: int
    last: int


@dataclass(frozen=True, slots=True)
class Regime:
    """What every node does while the plan's regime variable is within `[low, high]`."""

    low: int
    high: int
    launches: tuple[Launch | None, ...]  # one for each node; None disables it
    placements: dict[str, Placement]
    # Each step variable or bindable tensor, and the (node, argument or grid axis) that it changes.
    bindings: dict[str, tuple[tuple[int, str], ...]]


def _typed_op(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if not isinstance(kind := value.get("kind"), str) or kind not in OP_TYPES:
        raise ValueError(f"there is no op of kind {kind!r}")
    return OP_TYPES[kind].model_validate(value)


@cache
def kernels_digest() -> str:
    """Identifies the kernel sources, whose parameters a plan's launches spell out."""
    sources = sorted(data_folder("kernels").glob("*.cu*"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


class Plan(BaseModel):
    """A planned graph. It keeps the graph too, so that a later release can plan it again."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )

    device: Device
    kernels: str
    variables: tuple[Variable, ...]
    constraints: tuple[Constraint, ...]
    tensors: dict[str, TensorSpec]
    ops: tuple[Annotated[SerializeAsAny[Op], BeforeValidator(_typed_op)], ...]
    nodes: tuple[Node, ...]
    regime_variable: str | None
    regimes: tuple[Regime, ...]
    arena_bytes: int
    counters: dict[str, int]

    def __repr__(self) -> str:
        return f"<Plan of {len(self.nodes)} nodes in {len(self.regimes)} regimes>"

    __str__ = __repr__

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **self.model_dump(mode="json")})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        if len(text) > MAX_BYTES:
            raise GraphError(f"the plan has {len(text):,} bytes; the limit is {MAX_BYTES:,}")
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise GraphError(f"the plan is not valid JSON: {error}") from None
        if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
            raise GraphError(f'this is no saved plan: its "format" is not "{FORMAT}"')
        if (version := data.pop("version", None)) != VERSION:
            raise GraphError(
                f"the plan has version {version!r}, and this release reads version {VERSION}: "
                "upgrade mir-graph"
            )
        try:
            plan = cls.model_validate(data)
        except ValidationError as error:
            raise GraphError(f"the plan is malformed: {describe(error)}") from None
        graph_of(plan)
        _check_references(plan)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            write_atomically(Path(path), self.to_json().encode())
        except OSError as error:
            raise GraphError(f"cannot write the plan to {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).open("rb") as file:
                return cls.from_json(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise GraphError(f"cannot read the plan {path}: {error.strerror}") from None
        except GraphError as error:
            raise GraphError(f"{path}: {error}") from None


def _check_references(plan: Plan) -> None:
    """Refuses a plan that names a node, an op or a variable that it lacks."""
    variables = {variable.name for variable in plan.variables}
    if not plan.regimes or plan.regime_variable not in {None, *variables}:
        raise GraphError("the plan is malformed: it has no regimes over one of its variables")
    for index, regime in enumerate(plan.regimes):
        problem = f"the plan is malformed: regime {index}"
        if len(regime.launches) != len(plan.nodes):
            raise GraphError(f"{problem} does not have one launch for each node")
        launches = {node: launch for node, launch in enumerate(regime.launches) if launch}
        for node, launch in launches.items():
            scalars = [a.value for a in launch.arguments.values() if isinstance(a, Scalar)]
            if not all(names_in(value) <= variables for value in (*launch.grid, *scalars)):
                raise GraphError(f"{problem} gives node {node} an unknown step variable")
            if not all(0 <= op < len(plan.ops) for op in launch.ops):
                raise GraphError(f"{problem} gives node {node} an unknown op")
        for name, sites in regime.bindings.items():
            for node, target in sites:
                if node not in launches or target not in (*AXES, *launches[node].arguments):
                    raise GraphError(f"{problem} binds {name} to {target} of node {node}")


def ranges_of(plan: Plan, regime: Regime | None = None) -> Ranges:
    """Each variable's range, within one regime or over all."""
    ranges = {variable.name: (variable.low, variable.high) for variable in plan.variables}
    if regime and plan.regime_variable:
        ranges[plan.regime_variable] = regime.low, regime.high
    return ranges


def graph_of(plan: Plan) -> Graph:
    """Builds the plan's graph again, with every check that it passed the first time."""
    graph = Graph()
    for variable in plan.variables:
        graph.variable(variable.name, variable.low, variable.high, initial=variable.initial)
    results = {name for op in plan.ops for _, name, use in op.tensors() if use is Use.RESULT}
    for name, spec in plan.tensors.items():
        if name not in results:
            graph._declare(name, spec.shape, spec.dtype, spec.role)
    outputs = {name for name, spec in plan.tensors.items() if spec.role == "output"}
    for op in plan.ops:
        graph._add(op, outputs)
    if graph._tensors != plan.tensors:
        wrong = next(n for n in graph._tensors if graph._tensors[n] != plan.tensors.get(n))
        raise GraphError(f"the plan's tensor {wrong} is not what its op gives")
    graph._constraints = list(dict.fromkeys(graph._open(plan.constraints) + graph._constraints))
    return graph
