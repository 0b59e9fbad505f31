"""What the planner knows about a GPU."""

from dataclasses import dataclass, replace

from mir_graph.errors import UsageError

PORTABLE_SHARED_BYTES = 99 * 1024  # the least that a block can have on any supported card


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    architecture: int  # compute capability, as 90 for 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    memory_bytes: int
    bandwidth: float  # bytes a second, by the data sheet
    portable: bool = False  # keeps to the kernels and edges that any GPU from sm_80 up runs

    @property
    def hopper(self) -> bool:
        return self.architecture == 90 and not self.portable

    def as_portable(self) -> "Device":
        return replace(self, portable=True, shared_bytes=PORTABLE_SHARED_BYTES)


CARDS = {
    "h100": Device("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024, 81559 << 20, 3.35e12),
    "h200": Device("NVIDIA H200", 90, 132, 227 * 1024, 143771 << 20, 4.8e12),
    "a100": Device("NVIDIA A100 80GB", 80, 108, 163 * 1024, 80 << 30, 2.04e12),
    "rtx4090": Device("NVIDIA GeForce RTX 4090", 89, 128, 99 * 1024, 24 << 30, 1.01e12),
    "rtx5090": Device("NVIDIA GeForce RTX 5090", 120, 170, 99 * 1024, 32 << 30, 1.79e12),
}


def card(name: str) -> Device:
    if not isinstance(name, str) or name.lower() not in CARDS:
        raise UsageError(f"there is no card named {name!r}; choose from {', '.join(CARDS)}")
    return CARDS[name.lower()]
