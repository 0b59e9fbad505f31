"""Launches of part of a captured graph, for the tools that look inside a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mir_graph.backends.base import Buffer
from mir_graph.backends.instance import Instance
from mir_graph.backends.replay import _members


@contextmanager
def only(instance: Instance, nodes: range) -> Iterator[None]:
    """Rebinds the graph, and has `instance.runner.launch()` run none but `nodes` in this block."""
    replay = instance.replay()
    replay._flush()
    others = [node for node in _members(replay._enabled or 0) if node not in nodes]
    try:
        instance.runner.enable(others, False)
        yield
    finally:
        instance.runner.enable(others, True)


def launch_part(instance: Instance, nodes: range) -> None:
    if instance.eager:
        regime, enabled = instance.enabled_nodes()
        for node in enabled:
            if node in nodes:
                instance.runner.run_node(regime, node)
    else:
        with only(instance, nodes):
            instance.runner.launch()


def counters(instance: Instance) -> dict[str, Buffer]:
    """What a whole launch leaves as zeros, and a part of one may not."""
    return {name: instance.runner.internal[0][name] for name in instance.plan.counters}


def counter_reset(instance: Instance) -> Callable[[], None]:
    """A function that zeroes the counters, in stream order."""
    backend, buffers = instance.backend, counters(instance).values()
    zeros = backend.allocate((max((b.nbytes for b in buffers), default=0),), "uint8", zeroed=True)

    def reset() -> None:
        for buffer in buffers:
            backend.copy(buffer, zeros.rows(0, buffer.nbytes))

    return reset


@contextmanager
def intercepted(instance: Instance, launch: Callable[[], None]) -> Iterator[None]:
    """Has whoever drives `instance` call `launch` in place of its own."""
    vars(instance)["launch"] = launch
    try:
        yield
    finally:
        del vars(instance)["launch"]
