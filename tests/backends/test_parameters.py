"""The parameter blocks that the driver reads, checked without a GPU."""

import ctypes
import struct
from collections import defaultdict

import pytest

import mir_graph as mg
from mir_graph.backends.base import Buffer
from mir_graph.backends.bindings import Bindings
from mir_graph.backends.reference import ReferenceBackend, ReferenceRunner
from mir_graph.backends.replay import RegimeFinder, Replay
from mir_graph.graph.expr import evaluate
from mir_graph.planner.device import card
from mir_graph.planner.launch import AXES
from mir_graph.planner.plan import make_plan
from mir_graph.planner.plan_options import PlanOptions
from mir_graph.runtime.request import find_source

pytest.importorskip("cuda.bindings")
from mir_graph.backends.cuda import parameters


def as_the_driver_reads(block, launches):
    seen = []
    for node, launch in zip(block.nodes, launches, strict=True):
        if launch:
            listed = (ctypes.c_uint64 * len(launch.arguments)).from_address(node.kernelParams)
            sizes = map(parameters.size_of, launch.arguments.values())
            grid = node.gridDimX, node.gridDimY, node.gridDimZ
            seen.append((grid, node.blockDimX, list(map(ctypes.string_at, listed, sizes))))
    return seen


def test_edits_through_the_binding_table_equal_a_fresh_layout(tiny, monkeypatch):
    monkeypatch.setattr(parameters, "_tensor_map", lambda *key: struct.pack("<5Q88x", *key))
    source = find_source(tiny("qwen3"))
    plan = mg.plan(source.blueprint.graph(source.limits(), "chunks"), device="h100")
    for regime in plan.regimes:
        old = {v.name: v.low for v in plan.variables} | {"tokens": regime.low}
        new = {v.name: v.high for v in plan.variables} | {"tokens": regime.high}
        before = defaultdict(lambda: Buffer(256, (1 << 20,), "uint8", None), message=[1])
        after = before.copy()
        for index, name in enumerate(regime.bindings.keys() - new.keys()):
            after[name] = (
                [4, 5, 6] if name == "message" else Buffer(index << 32, (1 << 21,), "uint8", None)
            )

        edited = parameters.Parameters(regime.launches, old, before, None)
        earlier = as_the_driver_reads(edited, regime.launches)
        for name, sites in regime.bindings.items():
            if name not in new:
                edited.setter(sites)(after[name])
                continue
            for node, target in sites:
                value = evaluate(regime.launches[node].value_at(target), new)
                edited.setter([(node, target)])(max(1, value) if target in AXES else value)
        fresh = parameters.Parameters(regime.launches, new, after, None)
        seen = as_the_driver_reads(fresh, regime.launches)
        assert as_the_driver_reads(edited, regime.launches) == seen
        assert seen[0][2][0][:24] == struct.pack("<Q4i", 0, 3, 4, 5, 6)
        nodes = [node for node, launch in enumerate(regime.launches) if launch]
        changed = {node for node, a, b in zip(nodes, earlier, seen, strict=True) if a != b}
        bound = {node for sites in regime.bindings.values() for node, _ in sites}
        assert changed <= set().union(*edited.edited) == bound
        functions = {regime.launches[node].kernel: 64 * (1 + node) for node in nodes}
        edited.link(functions)
        assert as_the_driver_reads(edited, regime.launches) == seen
        for node in nodes:
            assert int(edited.nodes[node].func) == functions[regime.launches[node].kernel]
        edited.edited.clear()
        edited.setter([(nodes[-1], AXES[0])])(12345)
        assert edited.edited == {frozenset([nodes[-1]])}


def test_a_replayed_node_holds_what_a_fresh_launch_would_take(tiny, monkeypatch):
    """Regimes of an invariant plan share kernels and addresses, but not tensor maps' sizes."""
    monkeypatch.setattr(parameters, "_tensor_map", lambda *key: struct.pack("<5Q88x", *key))
    source = find_source(tiny("llama"))
    graph = source.blueprint.graph(source.limits(max_context=64, max_step_tokens=64), "chunks")
    plan = make_plan(graph, card("h100"), PlanOptions(invariant=True))
    backend = ReferenceBackend()
    monkeypatch.setattr(backend, "separate_buffers", False)
    bindings, held = Bindings(plan, backend), {}
    bindings.messages["message"] = []
    bindings.buffers |= {name: Buffer(256, (1 << 20,), "uint8", None) for name in bindings.specs}

    class Recorder(ReferenceRunner):
        def fresh(self, regime):
            launches = plan.regimes[regime].launches
            named = bindings.buffers | self.internal[regime] | bindings.messages
            block = parameters.Parameters(launches, bindings.values, named, None)
            nodes = [node for node, launch in enumerate(launches) if launch]
            return dict(zip(nodes, as_the_driver_reads(block, launches), strict=True))

        def update(self, regime, nodes):
            fresh = self.fresh(regime)
            held.update({node: fresh[node] for node in nodes})

        def launch(self):
            fresh = self.fresh(RegimeFinder(plan)(bindings.values))
            assert [n for n, on in enumerate(self._enabled) if on and held[n] != fresh[n]] == []

    runner = Recorder(backend, plan, bindings)
    replay = Replay(plan, runner, bindings, backend.stats)
    for tokens in (8, 10, 8, 64, 2, 3, 16, 4, 2, 4):
        bindings.values = bindings.values | {"tokens": tokens}
        bindings.changed.add("tokens")
        replay.launch()
