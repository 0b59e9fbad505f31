"""DLPack in both directions, for host and device memory and for types that NumPy's lacks."""

import ctypes
from typing import Any

import numpy as np

from mir_graph.backends.base import Backend, Buffer
from mir_graph.errors import BindingError
from mir_graph.graph.tensor import NUMPY_TYPES, HostArray

CPU, CUDA = 1, 2
_CODES = {  # (type code, bits)
    "int32": (0, 32),
    "int64": (0, 64),
    "uint8": (1, 8),
    "uint32": (1, 32),
    "float16": (2, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "bf16": (4, 16),
    "fp8": (10, 8),
}
_NAMES = {code: name for name, code in _CODES.items()}
_VERSIONED_HEADER, _FLAGS_OFFSET, _READ_ONLY = 32, 24, 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """The tensor in a capsule, and whether it may be written."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), True
    flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value
    return _Tensor.from_address(address + _VERSIONED_HEADER), not flags & _READ_ONLY


class _Memory:
    """Shows a buffer to NumPy as unsigned integers, and keeps `owner` alive with the array."""

    def __init__(self, buffer: Buffer, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (buffer.address, False),
            "shape": buffer.shape,
            "typestr": f"<u{NUMPY_TYPES[buffer.dtype].itemsize}",
        }


def host_array(buffer: Buffer) -> HostArray:
    """A buffer in host memory as an array, without a copy."""
    return np.asarray(_Memory(buffer, buffer.owner)).view(NUMPY_TYPES[buffer.dtype])


def export(
    buffer: Buffer, device: tuple[int, int], owner: object, max_version: tuple[int, int] | None
) -> Any:
    """A capsule that keeps `owner` alive.

    NumPy makes it, never touching the memory, and we correct its type and device. That way the
    deleter is NumPy's C code, which is safe from any thread and at interpreter exit.
    """
    capsule = np.asarray(_Memory(buffer, owner)).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = _CODES[buffer.dtype]
    return capsule


def _place(device: tuple[int, int]) -> str:
    kinds = {CPU: "the host", CUDA: f"GPU {device[1]}"}
    return kinds.get(device[0], f"a device of DLPack type {device[0]}")


def adopt(backend: Backend, name: str, source: Any) -> Buffer:
    """The caller's array as a buffer, without a copy.

    The buffer's dtype may be one that no tensor has; the caller compares it with what it wants.
    """
    if not hasattr(source, "__dlpack_device__"):
        raise BindingError(
            f"{name} needs an array that supports DLPack, not {type(source).__name__}"
        )
    kind, index = source.__dlpack_device__()
    if (int(kind), index) != backend.dlpack_device and (kind, backend.dlpack_device[0]) != (
        CPU,
        CPU,
    ):
        raise BindingError(
            f"{name} is on {_place((int(kind), index))}, but this executor runs on "
            f"{_place(backend.dlpack_device)}: move it there, or copy it in with write()"
        )
    dtype: Any
    if isinstance(source, np.ndarray):  # NumPy cannot export bf16 or FP8
        dtype = next((n for n, t in NUMPY_TYPES.items() if t == source.dtype), str(source.dtype))
        address, shape, owner = source.ctypes.data, source.shape, source
        contiguous, writable = source.flags.c_contiguous, source.flags.writeable
    else:
        try:
            try:
                owner = source.__dlpack__(stream=backend.dlpack_stream, max_version=(1, 0))
            except TypeError:  # a producer from before DLPack 1.0
                owner = source.__dlpack__(stream=backend.dlpack_stream)
        except (BufferError, RuntimeError) as error:
            raise BindingError(f"{name} cannot be shared through DLPack: {error}") from None
        # The capsule stays unconsumed, so dropping it runs the producer's deleter.
        tensor, writable = _open(owner)
        dtype = _NAMES.get((tensor.code, tensor.bits), f"DLPack type {tensor.code}:{tensor.bits}")
        address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
        contiguous, stride = True, 1
        for axis in reversed(range(tensor.ndim) if tensor.strides else ()):
            contiguous &= shape[axis] <= 1 or tensor.strides[axis] == stride
            stride *= shape[axis]
    if not contiguous:
        raise BindingError(f"{name} is not contiguous in row-major order: pass a contiguous copy")
    buffer = Buffer(address, shape, dtype, owner, foreign=True)
    buffer.writable = writable
    return buffer
