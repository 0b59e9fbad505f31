"""What every op provides: operands, a shape rule, a NumPy definition and a cost."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, NamedTuple, NoReturn

from pydantic import BaseModel, ConfigDict

from mir_graph.errors import GraphError
from mir_graph.graph.expr import Expr, Int, Values
from mir_graph.graph.tensor import Constraint, DType, TensorSpec


class Use(enum.Enum):
    READ = "read"
    RESULT = "result"
    UPDATE = "update"


# Field types that name a tensor.
Input = Annotated[str, Use.READ]
OptionalInput = Annotated[str | None, Use.READ]
Result = Annotated[str, Use.RESULT]
OptionalResult = Annotated[str | None, Use.RESULT]
State = Annotated[str, Use.UPDATE]
OptionalState = Annotated[str | None, Use.UPDATE]

# An op's fields by name, with each tensor name replaced by its spec, or by its array.
Operands = SimpleNamespace
Shapes = Mapping[str, tuple[tuple[int | Expr, ...], DType]]


class Cost(NamedTuple):
    resident_bytes: int  # weights and KV, which outlive a step and come from device memory
    activation_bytes: int
    flops: int = 0


OP_TYPES: dict[str, type[Op]] = {}


@cache
def _uses(op_type: type[Op]) -> dict[str, Use]:
    fields = op_type.model_fields.items()
    return {name: use for name, field in fields for use in field.metadata if isinstance(use, Use)}


class Op(BaseModel):
    """One operation of a graph. It runs only while `when` is above zero."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )
    # Real-valued fields that must stay finite and above zero.
    POSITIVE: ClassVar[tuple[str, ...]] = ()

    kind: str
    when: Int = 1

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if isinstance(kind := cls.model_fields["kind"].default, str):
            OP_TYPES[kind] = cls

    def shapes(self, t: Operands) -> Shapes:
        """Checks the operands' specs, and gives the shape and type of each result field."""
        raise NotImplementedError

    def constraints(self, t: Operands) -> list[Constraint]:
        """What the step variables must satisfy for the op to stay inside its buffers."""
        return []

    def run(self, a: Operands) -> None:
        """The op's definition in NumPy. Scalars arrive evaluated; results are filled in place."""
        raise NotImplementedError

    def cost(self, t: Operands, values: Values) -> Cost:
        """The least memory traffic, and the arithmetic.

        By default, weights and the results of ops move once, and other inputs are negligible.
        """
        specs = [getattr(t, field) for field, _, _ in self.tensors()]
        return Cost(
            sum(spec.bytes_at(values) for spec in specs if spec.role == "weight"),
            sum(spec.bytes_at(values) for spec in specs if spec.role in ("temporary", "output")),
        )

    def tensors(self) -> Iterator[tuple[str, str, Use]]:
        """The field, tensor name and use of each operand that is present."""
        for field, use in _uses(type(self)).items():
            if (name := getattr(self, field)) is not None:
                yield field, name, use

    @classmethod
    def tensor_fields(cls) -> Mapping[str, Use]:
        return _uses(cls)

    def is_real(self, field: str) -> bool:
        """Whether a scalar field takes floats."""
        return field in self.POSITIVE

    def renamed(self, old: str, new: str) -> Op:
        fields = {field: new for field, name, _ in self.tensors() if name == old}
        return self.model_copy(update=fields) if fields else self

    def scalars(self) -> dict[str, Any]:
        """The fields that are not tensors."""
        uses = _uses(type(self))
        return {field: value for field, value in self.__dict__.items() if field not in uses}

    def operands(self, lookup: Mapping[str, Any]) -> Operands:
        found = {field: lookup.get(name) for field, name, _ in self.tensors()}
        return Operands(**{**dict.fromkeys(_uses(type(self))), **self.scalars(), **found})

    def refuse(self, problem: str) -> NoReturn:
        raise GraphError(f"{self.kind}: {problem}")

    def expect(
        self,
        t: Operands,
        field: str,
        dtype: str,
        shape: tuple[int | Expr | None, ...] | None = None,
    ) -> None:
        """Refuses an operand of another type or shape. `None` matches any size; "a|b" any type."""
        spec: TensorSpec | None = getattr(t, field)
        if spec is None:
            return
        if spec.dtype not in dtype.split("|"):
            wanted = dtype.replace("|", " or ")
            self.refuse(f"{field} ({spec.name}) must be {wanted}, but is {spec.dtype}")
        if shape is not None and (
            len(shape) != len(spec.shape)
            or any(size not in (None, got) for size, got in zip(shape, spec.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(
                f"{field} ({spec.name}) must have shape [{wanted}], but has {list(spec.shape)}"
            )

    def expect_fixed(self, t: Operands, *fields: str) -> None:
        for field in fields:
            spec = getattr(t, field)
            if spec is not None and isinstance(spec.rows, Expr):
                self.refuse(f"{field} ({spec.name}) must have a fixed shape, not {spec.rows} rows")
