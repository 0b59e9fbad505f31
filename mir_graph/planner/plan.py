"""The plan: pure data that says what to capture, where buffers live and what each step rebinds."""

import hashlib
import json
import os
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny, ValidationError

import mir_graph.ops  # noqa: F401  (fills OP_TYPES)
from mir_graph.errors import GraphError
from mir_graph.fields import first_complaint
from mir_graph.files import data_folder, write_atomically
from mir_graph.graph.expr import Ranges, names_in
from mir_graph.graph.graph import Graph
from mir_graph.graph.op import OP_TYPES, Op, Use
from mir_graph.graph.tensor import Constraint, TensorSpec, Variable
from mir_graph.planner.device import Device
from mir_graph.planner.launch import AXES, Scalar
from mir_graph.planner.passes import run_passes, whole_span
from mir_graph.planner.plan_options import PlanOptions
from mir_graph.planner.regime import Node as Node
from mir_graph.planner.regime import Placement as Placement
from mir_graph.planner.regime import Regime as Regime

FORMAT, VERSION = "mir-graph-plan", 2
MAX_BYTES = 64 << 20
_MAX_BUFFER_BYTES = 1 << 48


def _typed_op(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if not isinstance(kind := value.get("kind"), str) or kind not in OP_TYPES:
        raise ValueError(f"there is no op of kind {kind!r}")
    return OP_TYPES[kind].model_validate(value)


@cache
def planner_digest() -> str:
    """Identifies all that decides a plan's launches: the kernels, the ops and the passes."""
    package = Path(__file__).parent.parent
    sources = sorted(data_folder("kernels").glob("*.cu*"))
    sources += sorted(p for name in ("ops", "planner") for p in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


class Unplanned(BaseModel):
    """All that a saved plan needs in order to open. Later releases read these fields alone."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )

    device: Device
    options: PlanOptions = PlanOptions()
    variables: tuple[Variable, ...]
    constraints: tuple[Constraint, ...]
    tensors: dict[str, TensorSpec]
    ops: tuple[Annotated[SerializeAsAny[Op], BeforeValidator(_typed_op)], ...]


class Plan(Unplanned):
    """A planned graph. It keeps the graph too, so that a later release can plan it again."""

    kernels: str  # the `planner_digest` of the release that made the fields below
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
        if (version := data.pop("version", None)) not in range(1, VERSION + 1):
            raise GraphError(
                f"the plan has version {version!r}, and this release reads up to {VERSION}: "
                "upgrade mir-graph"
            )
        if data.get("kernels") == planner_digest():
            plan = _validated(cls, data)
            graph_of(plan)
            _check_references(plan)
            return plan
        saved = _validated(Unplanned, {n: data[n] for n in Unplanned.model_fields if n in data})
        graph = graph_of(saved)
        warnings.warn("the plan was saved by another release, so it is planned again", stacklevel=2)
        return cast(Self, make_plan(graph, saved.device, saved.options))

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


Saved = TypeVar("Saved", bound=Unplanned)


def _validated(model: type[Saved], data: dict[str, Any]) -> Saved:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise GraphError(f"the plan is malformed: {first_complaint(error)}") from None


def make_plan(graph: Graph, device: Device, options: PlanOptions | None = None) -> Plan:
    options = options or PlanOptions()
    if options.portable or device.portable:
        device, options = device.as_portable(), replace(options, portable=True)
    return Plan.model_construct(
        device=device,
        options=options,
        kernels=planner_digest(),
        variables=tuple(graph._variables.values()),
        constraints=tuple(graph._constraints),
        tensors=dict(graph._tensors),
        ops=tuple(graph._ops),
        **run_passes(graph, device, options),
    )


def _check_references(plan: Plan) -> None:
    """Refuses a plan that names a node, an op, a variable or memory that it lacks."""
    variables = {variable.name for variable in plan.variables}
    if not plan.regimes or plan.regime_variable not in {None, *variables}:
        raise GraphError("the plan is malformed: it has no regimes over one of its variables")
    if not all(
        0 <= size < _MAX_BUFFER_BYTES for size in (plan.arena_bytes, *plan.counters.values())
    ):
        raise GraphError("the plan is malformed: its arena or a counter has an impossible size")
    for index, regime in enumerate(plan.regimes):
        problem = f"the plan is malformed: regime {index}"
        if len(regime.launches) != len(plan.nodes):
            raise GraphError(f"{problem} does not have one launch for each node")
        for name, at in regime.placements.items():
            if not 0 <= at.offset <= at.offset + at.bytes <= plan.arena_bytes or at.offset % 16:
                raise GraphError(f"{problem} places {name} outside the arena, or misaligns it")
        launches = {node: launch for node, launch in enumerate(regime.launches) if launch}
        for node, launch in launches.items():
            scalars = [a.value for a in launch.arguments.values() if isinstance(a, Scalar)]
            if not all(names_in(value) <= variables for value in (*launch.grid, *scalars)):
                raise GraphError(f"{problem} gives node {node} an unknown step variable")
            ops, places = range(len(plan.ops)), range(len(launch.ops))
            if not (all(i in ops for i in launch.ops) and all(i in places for i in launch.phase)):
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


def planned_ranges(plan: Plan, regime: Regime) -> Ranges:
    """The ranges that a regime's kernels were chosen for, which may exceed its own."""
    ranges = dict(ranges_of(plan))
    if plan.regime_variable:
        ranges[plan.regime_variable] = whole_span(regime.low, regime.high)
    return ranges


def graph_of(plan: Unplanned) -> Graph:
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
