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


def buffer_at(address):
    return Buffer(address, (1 << 20,), "uint8", None)


def test_edits_through_the_binding_table_equal_a_fresh_layout(tiny, monkeypatch):
    monkeypatch.setattr(parameters, "_tensor_map", lambda *key: struct.pack("<5Q88x", *key))
    source = find_source(tiny("qwen3"))
    plan = mg.plan(source.blueprint.graph(source.limits(), "chunks"), device="h100")
    for regime in plan.regimes:
        old = {v.name: v.low for v in plan.variables} | {"tokens": regime.low}
        new = {v.name: v.high for v in plan.variables} | {"tokens": regime.high}
        before = defaultdict(lambda: buffer_at(256), message=[1])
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


class Recorder(ReferenceRunner):
    """Edits real parameter blocks, and checks each launch's nodes against a fresh layout."""

    def block(self, regime, values):
        named = self.bindings.buffers | self.internal[regime] | self.bindings.messages
        return parameters.Parameters(self.plan.regimes[regime].launches, values, named, None)

    def by_node(self, regime, block):
        launches = self.plan.regimes[regime].launches
        nodes = [node for node, launch in enumerate(launches) if launch]
        return dict(zip(nodes, as_the_driver_reads(block, launches), strict=True))

    def prepare(self):
        regimes, values, self.held = enumerate(self.plan.regimes), self.bindings.values, {}
        self.blocks = [self.block(i, values | {"tokens": regime.low}) for i, regime in regimes]

    def setter(self, regime, sites):
        return self.blocks[regime].setter(sites)

    def update(self, regime, nodes):
        edited = self.by_node(regime, self.blocks[regime])
        self.held |= {node: edited[node] for node in nodes}

    def launch(self):
        regime = RegimeFinder(self.plan)(self.bindings.values)
        fresh = self.by_node(regime, self.block(regime, self.bindings.values))
        assert [n for n, on in enumerate(self._enabled) if on and self.held[n] != fresh[n]] == []


@pytest.fixture
def recorded(tiny, monkeypatch):
    """Gives the replay of a model's graph, its runner, and a function that launches it anew."""
    monkeypatch.setattr(parameters, "_tensor_map", lambda *key: struct.pack("<5Q88x", *key))

    def make(name, **options):
        source = find_source(tiny("llama"))
        graph = source.blueprint.graph(source.limits(max_context=64, max_step_tokens=64), name)
        plan, backend = make_plan(graph, card("h100"), PlanOptions(**options)), ReferenceBackend()
        backend.separate_buffers = False
        bindings = Bindings(plan, backend)
        bindings.messages["message"] = []
        bindings.buffers |= {name: buffer_at(256) for name in bindings.specs}
        runner = Recorder(backend, plan, bindings)
        replay = Replay(plan, runner, bindings, backend.stats)

        def launch(**values):
            bindings.values = bindings.values | values
            bindings.changed.update(values)
            replay.launch()

        return replay, runner, launch

    return make


def test_a_replayed_node_holds_what_a_fresh_launch_would_take(recorded):
    """Regimes of an invariant plan share kernels and addresses, but not tensor maps' sizes."""
    *_, launch = recorded("chunks", invariant=True)
    for tokens in (8, 10, 8, 64, 2, 3, 16, 4, 2, 4):
        launch(tokens=tokens)


def test_swapped_buffers_reach_the_nodes_and_regimes_that_run_later(recorded):
    replay, runner, launch = recorded("decode")
    steps = (1, 1), (1, 0), (1, 1), (2, 1), (2, 0), (1, 0), (2, 1), (1, 1)
    for step, (tokens, any_random) in enumerate(steps, 1):
        launch(tokens=tokens, any_random=any_random)
        outputs = {"logits": buffer_at(step << 32), "sampled": buffer_at(step << 40)}
        replay.swap(outputs, "message", [step])
        runner.launch()
