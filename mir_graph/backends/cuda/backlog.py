"""Compiles kernels in the background, so that a step waits only for its own."""

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from mir_graph.backends.cuda import compiler
from mir_graph.planner.launch import Kernel


class Backlog:
    """It works on half of the cores, and begins no kernel while a caller waits for others.

    It ends with the main thread, so an exit waits only for the kernels that it has begun.
    """

    def __init__(self, architecture: int) -> None:
        self._architecture = architecture
        self._waiting = OrderedDict[Kernel, None]()
        self._begun: dict[Kernel, Future[bytes]] = {}
        self._turn = threading.Lock()
        self._workers: list[threading.Thread] = []

    def add(self, kernels: Iterable[Kernel]) -> None:
        with self._turn:
            self._waiting.update((each, None) for each in kernels if each not in self._begun)
            for _ in range(min(len(self._waiting), max(1, (os.cpu_count() or 1) // 2))):
                worker = threading.Thread(target=self._work, name="mir-graph compiler")
                worker.start()
                self._workers.append(worker)

    def _work(self) -> None:
        while threading.main_thread().is_alive():
            with self._turn:
                try:
                    kernel, _ = self._waiting.popitem(last=False)
                except KeyError:
                    return
                future = self._begun[kernel] = Future()
            try:
                future.set_result(compiler.cubin(kernel, self._architecture))
            except Exception as error:  # for whoever takes this kernel
                future.set_exception(error)

    def unfinished(self) -> set[Kernel]:
        with self._turn:
            return {*self._waiting, *(each for each, f in self._begun.items() if not f.done())}

    def take(self, kernels: Collection[Kernel]) -> dict[Kernel, bytes]:
        """The cubins of any kernels. Those not yet begun are compiled now, on all cores."""
        with self._turn:
            rest = [each for each in kernels if each not in self._begun]
            cubins = compiler.cubins(rest, self._architecture)
            for each in kernels:
                self._waiting.pop(each, None)
                if each in self._begun:
                    cubins[each] = self._begun.pop(each).result()
            return cubins

    def wait(self) -> None:
        for worker in self._workers:
            worker.join()

    def abandon(self) -> None:
        """Takes no lock, since the garbage collector calls it."""
        self._waiting.clear()
