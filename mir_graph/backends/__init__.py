"""Where plans run: on a GPU, or in NumPy."""

import importlib.util
import logging
import os
from typing import Literal

from mir_graph.backends.base import Backend
from mir_graph.errors import DeviceError, UsageError
from mir_graph.planner.device import CARDS, Device

BackendName = Literal["auto", "cuda", "reference"]

_log = logging.getLogger("mir_graph")


def missing_gpu() -> str | None:
    """Why this machine has no GPU to offer, or None if it has one."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return "the cuda-bindings package is not installed"
    from mir_graph.backends.cuda import driver

    return driver.missing_gpu()


def _as_forced(device: Device) -> Device:
    return device.as_portable() if os.environ.get("MIR_GRAPH_PORTABLE") == "1" else device


def local_device(index: int = 0) -> Device:
    """That GPU's description, or an H100's if the machine has none."""
    if missing_gpu():
        return _as_forced(CARDS["h100"])
    from mir_graph.backends.cuda import driver

    return _as_forced(driver.describe(index))


def open_backend(name: str, device: int = 0, stream: object = None) -> Backend:
    """`auto` takes the reference backend only where there is no GPU; a broken GPU is an error."""
    if name not in ("auto", "cuda", "reference"):
        raise UsageError(f"backend must be auto, cuda or reference, not {name!r}")
    missing = "it was not asked for" if name == "reference" else missing_gpu()
    if missing is None:
        from mir_graph.backends.cuda.backend import CudaBackend

        backend: Backend = CudaBackend(device, stream)
    elif name == "cuda":
        raise DeviceError(f'no GPU is available: {missing}. backend="reference" runs without one')
    elif stream is not None or device != 0:
        raise UsageError(f"device and stream need the cuda backend, but {missing}")
    else:
        from mir_graph.backends.reference import ReferenceBackend

        if name == "auto":
            _log.warning("mir-graph: running on the reference backend (NumPy): %s", missing)
        backend = ReferenceBackend()
    backend.device = _as_forced(backend.device)
    return backend
