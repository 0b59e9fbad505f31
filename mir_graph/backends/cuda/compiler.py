"""Compiles kernels to cubins with NVRTC, through a cache on disk. It needs no GPU."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from mir_graph.errors import DeviceError, GraphError
from mir_graph.files import data_folder, write_atomically
from mir_graph.ops.custom import custom_source
from mir_graph.planner.launch import Kernel

_log = logging.getLogger("mir_graph")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = _check(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError):
        raise DeviceError("NVRTC was not found: pip install 'nvidia-cuda-nvrtc>=13'") from None
    return major, minor


@cache
def toolkit_headers() -> str | None:
    """The folder of cuda_bf16.h and its kin, which only custom kernels include."""
    from cuda.pathfinder import find_nvidia_header_directory

    folder: str | None = find_nvidia_header_directory("cudart")
    return folder


@cache
def _shipped() -> dict[str, str]:
    return {path.name: path.read_text() for path in data_folder("kernels").glob("*.cu*")}


@lru_cache(maxsize=1024)
def _digest(source: str) -> str:
    """Of `source`, and of the shipped files that it includes, directly or not."""
    names = re.findall(r'#\s*include\s*["<](.+?)[">]', source)
    included = [_digest(_shipped()[name]) for name in names if name in _shipped()]
    return hashlib.sha256(repr((source, included)).encode()).hexdigest()


def _source(kernel: Kernel) -> str:
    if kernel.digest is not None:
        return custom_source(kernel.name, kernel.digest)
    if f"{kernel.name}.cu" not in _shipped():
        raise GraphError(f"the plan names a kernel that this release lacks: {kernel.name!r}")
    constants = "".join(f"constexpr int {name} = {value:d};\n" for name, value in kernel.constants)
    if kernel.cluster:
        constants += "#define CLUSTER_DIMS __cluster_dims__({:d}, {:d}, {:d})\n".format(
            *kernel.cluster
        )
    return f'{constants}#include "{kernel.name}.cu"\n'


def _options(kernel: Kernel, architecture: int) -> list[str]:
    options = [f"-arch=sm_{architecture}{'a' if architecture == 90 else ''}", "-std=c++20"]
    if kernel.digest is not None and (headers := toolkit_headers()):
        options.append(f"-I{headers}")
    return options


def compile_kernel(kernel: Kernel, architecture: int, extra: Iterable[str] = ()) -> Compiled:
    nvrtc_version()
    names, texts = zip(
        *((n.encode(), text.encode()) for n, text in _shipped().items()), strict=True
    )
    program = _check(
        nvrtc.nvrtcCreateProgram(
            _source(kernel).encode(), b"kernel", len(names), list(texts), list(names)
        )
    )

    def fetch(size: Any, contents: Any) -> bytes:
        data = bytearray(_check(size(program)))
        _check(contents(program, data))
        return bytes(data)

    try:
        options = [option.encode() for option in (*_options(kernel, architecture), *extra)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            error = DeviceError if kernel.digest is None else GraphError
            raise error(f"the kernel {kernel.name} does not compile for sm_{architecture}:\n{log}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
        return Compiled(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    if chosen := os.environ.get("MIR_GRAPH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mir-graph"


@cache
def _warn_unwritable(folder: Path, reason: str | None) -> None:
    _log.warning(
        "mir-graph: cannot write the kernel cache in %s (%s), so every start will compile. "
        "Set MIR_GRAPH_CACHE to a writable folder",
        folder,
        reason,
    )


def _entry_path(kernel: Kernel, architecture: int) -> Path:
    identity = _digest(_source(kernel)), _options(kernel, architecture), nvrtc_version()
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    return cache_folder() / f"{kernel.name}-{key}.cubin"


def is_cached(kernel: Kernel, architecture: int) -> bool:
    return os.access(_entry_path(kernel, architecture), os.R_OK)


def cubin(kernel: Kernel, architecture: int) -> bytes:
    """A cache entry is a checksum and then the cubin. A damaged one is compiled again."""
    path = _entry_path(kernel, architecture)
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    if entry[:32] == hashlib.sha256(entry[32:]).digest():
        return entry[32:]
    data = compile_kernel(kernel, architecture).cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(data).digest() + data)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)
    return data


def cubins(kernels: Sequence[Kernel], architecture: int) -> dict[Kernel, bytes]:
    """Side by side: NVRTC releases the interpreter lock."""
    _shipped()  # or every thread would read them
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = pool.map(partial(cubin, architecture=architecture), kernels)
        return dict(zip(kernels, compiled, strict=True))
