"""One kernel launch as data: the kernel, its grid and its arguments."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from mir_graph.graph.expr import Int, Real

# These two are all of a plan that reaches kernel source, so both are kept to plain words.
Identifier = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}$")]
Constant = Annotated[int, Field(ge=-(2**31), lt=2**31)]

Access = Literal["read", "write", "update"]
AXES = ("grid.x", "grid.y", "grid.z")
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True, slots=True)
class Pointer:
    """A buffer's address, or null. The kernel reads an `early` buffer before its wait."""

    buffer: str | None
    access: Access = "read"
    early: bool = False
    kind: Literal["pointer"] = "pointer"


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor of a bf16 matrix, for swizzled boxes of `box_rows` x 64.

    With `heads`, it is of `[rows, heads, columns / heads]`, and a box stays within one head.
    """

    buffer: str
    columns: int
    box_rows: int
    early: bool = False
    access: Literal["read"] = "read"
    heads: int = 0
    kind: Literal["tensor_map"] = "tensor_map"


@dataclass(frozen=True, slots=True)
class Message:
    """A list of integers: by value up to `words` of them, else through pinned memory."""

    name: str
    words: int
    kind: Literal["message"] = "message"


@dataclass(frozen=True, slots=True)
class Scalar:
    value: Real
    type: Literal["int32", "float32"] = "int32"
    kind: Literal["scalar"] = "scalar"


_BUFFERS = (Pointer, TensorMap)
Argument = Annotated[Pointer | TensorMap | Message | Scalar, Field(discriminator="kind")]


@dataclass(frozen=True, slots=True)
class Kernel:
    """`kernels/<name>.cu` with its named constants, or the custom op with this `digest`."""

    name: Identifier
    constants: tuple[tuple[Identifier, Constant], ...] = ()
    digest: str | None = None
    shared_bytes: int = 0
    # The percent of an SM's L1 to set aside as shared memory; by default the driver chooses.
    # Neighbours overlap only if both can run under one setting.
    carveout: int | None = None
    cluster: tuple[Constant, Constant, Constant] | None = None  # blocks that run together


@dataclass(frozen=True, slots=True)
class Launch:
    """What one node runs in one regime. The node is disabled while its grid has a zero."""

    kernel: Kernel
    grid: tuple[Int, Int, Int]
    block: tuple[int, int, int]
    arguments: dict[str, Argument]  # in the kernel's order
    reason: str
    # The ops that it computes, as indices into the plan's. Where an op takes several launches,
    # `stage` counts them and the reference backend runs the op at stage 0.
    ops: tuple[int, ...] = ()
    stage: int = 0
    # Where the ops are those of two phases: the places among them of this one's, its anchor first.
    phase: tuple[int, ...] = ()
    # Of several launches for the same ops, the one runs whose span holds their count of rows.
    rows: tuple[int, int] | None = None
    shared: bool = False  # prepares scratch that several ops read, and computes no op itself
    overlaps: bool = True  # the kernel waits before it touches anything but `early` buffers
    # It lets the next kernel start only after its own wait. Every later one therefore starts after
    # all earlier ones have ended, and may read what those wrote before its own wait.
    releases_late: bool = False
    streams: bool = False  # a dense matrix, and so can ask L2 for the next one's weights
    scratch: dict[str, int] = field(default_factory=dict)  # bytes, placed in the arena
    counters: dict[str, int] = field(default_factory=dict)  # bytes that start and end as zeros

    @property
    def own_ops(self) -> tuple[int, ...]:
        return tuple(self.ops[place] for place in self.phase) or self.ops

    @property
    def can_run(self) -> bool:
        """False if its grid is empty whatever the step."""
        return all(not isinstance(size, int) or size > 0 for size in self.grid)

    def buffers(self) -> list[Pointer | TensorMap]:
        return [a for a in self.arguments.values() if isinstance(a, _BUFFERS) and a.buffer]

    def value_at(self, target: str) -> Real:
        """The expression behind a scalar argument or a grid axis."""
        if target in AXES:
            return self.grid[AXES.index(target)]
        argument = self.arguments[target]
        assert isinstance(argument, Scalar), f"{target} of {self.kernel.name} is no scalar"
        return argument.value


@lru_cache(maxsize=4096)
def read(buffer: str | None, early: bool = False) -> Pointer:
    return Pointer(buffer, "read", early)


@lru_cache(maxsize=4096)
def write(buffer: str | None) -> Pointer:
    return Pointer(buffer, "write")


def update(buffer: str | None) -> Pointer:
    return Pointer(buffer, "update")


def real(value: Real) -> Scalar:
    return Scalar(value, "float32")


def kernel(
    name: str, *, shared_bytes: int = 0, carveout: int | None = None, **constants: int
) -> Kernel:
    if shared_bytes:
        constants["SHARED_BYTES"] = shared_bytes
    pairs = tuple((key, int(value)) for key, value in constants.items())
    return Kernel(name, pairs, None, shared_bytes, carveout)
