"""A product's results as rows that a later node adds up, and the operands of parts.cuh."""

from typing import NamedTuple

from mir_graph.planner.launch import Argument, read, write


class Parts(NamedTuple):
    """Those with no `experts` are the sums of splits of K."""

    rows: str | None = None  # scratch
    per_token: int = 0
    outputs: tuple[tuple[str, int], ...] = ()  # the tensors side by side in a row, and their widths
    residual: str | None = None
    experts: int = 0
    ids: str | None = None  # these two unless the routes have their weights already
    routing: str | None = None

    @property
    def width(self) -> int:
        return sum(width for _, width in self.outputs)

    @property
    def token_bytes(self) -> int:
        return self.per_token * self.width * (2 if self.experts else 4)

    def start_of(self, tensor: str) -> int:
        names = [name for name, _ in self.outputs]
        return sum(width for _, width in self.outputs[: names.index(tensor)])

    def constants(self) -> dict[str, int]:
        return {
            "PARTS": self.per_token,
            "SPLITS": bool(self.rows) and not self.experts,
            "EXPERTS": self.experts,
            "WEIGHED": self.routing is None,
            "CARRIES": self.residual is not None,
        }

    def arguments(self) -> dict[str, Argument]:
        return {
            "parts": read(self.rows),
            "ids": read(self.ids),
            "routing": read(self.routing),
            "carried": read(self.residual),
            "joined": write(self.outputs[0][0] if self.outputs else None),
        }
