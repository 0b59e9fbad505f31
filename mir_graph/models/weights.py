"""Puts a graph's weights on a backend: from a checkpoint, or as seeded random numbers."""

import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from mir_graph.backends.base import Backend, Buffer
from mir_graph.checkpoint import Weights
from mir_graph.errors import CheckpointError
from mir_graph.graph.tensor import NUMPY_TYPES, TensorSpec
from mir_graph.models.decoder import computed_weights
from mir_graph.models.request import Source

_FLOATS = [NUMPY_TYPES[name] for name in ("bf16", "float16", "float32")]


@contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = "Loading weights", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)


def _random(backend: Backend, specs: Mapping[str, TensorSpec], seed: int) -> dict[str, Buffer]:
    """Matrices keep the size of their input, and norms are near one."""
    buffers = backend.allocate_together({n: (s.shape_at({}), s.dtype) for n, s in specs.items()})
    for name, buffer in buffers.items():
        center = float(len(buffer.shape) == 1 and name.endswith(".weight"))
        spread = (3 / buffer.shape[-1]) ** 0.5 if len(buffer.shape) > 1 else 0.25
        backend.fill_random(buffer, seed << 32 | zlib.crc32(name.encode()), center, spread)
    return buffers


def load_weights(
    backend: Backend, source: Source, specs: Mapping[str, TensorSpec], progress: bool
) -> dict[str, Buffer]:
    computed = computed_weights(source.config)
    dtypes = {name: spec.dtype for name, spec in specs.items()}
    stored = {name: spec for name, spec in specs.items() if name not in computed}
    buffers = backend.load_weights(computed, dtypes, lambda size: None)
    if source.folder is None:
        return buffers | _random(backend, stored, source.seed)
    with Weights(source.folder) as weights:
        arrays = {name: weights.require(name, spec.shape_at({})) for name, spec in stored.items()}
    for name, array in arrays.items():
        if array.dtype not in _FLOATS:
            raise CheckpointError(
                f"{source.folder}: the tensor {name} is {array.dtype}. Use a checkpoint whose "
                "weights are BF16, F16 or F32."
            )
    with _progress_bar(sum(array.nbytes for array in arrays.values()), progress) as advance:
        return buffers | backend.load_weights(arrays, dtypes, advance)
