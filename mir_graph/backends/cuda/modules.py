"""The kernels that a backend has loaded, and those that it is still compiling."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from mir_graph.backends.cuda import compiler
from mir_graph.backends.cuda.backlog import Backlog
from mir_graph.backends.cuda.driver import check
from mir_graph.backends.cuda.work_queue import WorkQueue
from mir_graph.errors import GraphError
from mir_graph.planner.launch import Kernel
from mir_graph.planner.regime import Regime


def kernels_of(regimes: Iterable[Regime]) -> Iterator[Kernel]:
    return iter({each.kernel: None for regime in regimes for each in regime.launches if each})


class Modules:
    """Call it with its context current."""

    def __init__(self, queue: WorkQueue, architecture: int) -> None:
        self._queue, self._architecture = queue, architecture
        self.functions: dict[Kernel, Any] = {}
        self.backlog = Backlog(architecture)
        weakref.finalize(self, self.backlog.abandon)

    def expect(self, kernels: Iterable[Kernel]) -> None:
        """Leaves those that are not in the cache to the backlog. A custom kernel may be at fault,
        which must be told at once, and so it is never left."""
        shipped = (each for each in kernels if each.digest is None)
        self.backlog.add([k for k in shipped if not compiler.is_cached(k, self._architecture)])

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Loads whichever are new, and waits for them to compile if need be."""
        if new := [each for each in kernels if each not in self.functions]:
            for kernel, cubin in self.backlog.take(new).items():
                self.functions[kernel] = self._function_in(cubin, kernel)

    def _function_in(self, cubin: bytes, kernel: Kernel) -> Any:
        module = check(cu.cuModuleLoadData(cubin))
        self._queue.release_with(self, cu.cuModuleUnload, module)
        status, function = cu.cuModuleGetFunction(module, kernel.name.encode())
        if status:
            raise GraphError(f'the source has no extern "C" kernel named {kernel.name}')
        settings = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": kernel.shared_bytes or None,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": kernel.carveout,
        }
        for name, value in settings.items():
            if value is not None:
                which = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                check(cu.cuFuncSetAttribute(function, which, value))
        return function
