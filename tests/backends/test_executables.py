"""Instances of one graph, over a driver that only keeps what each node was given."""

import random
from types import SimpleNamespace

import pytest

import mir_graph as mg
from mir_graph.runtime.request import find_source

pytest.importorskip("cuda.bindings")
from mir_graph.backends.cuda import executables


class Chain:
    def __init__(self, context, nodes):
        self.handles, self.held, self.off = {}, {}, set()

    def append(self, node, parameters):
        self.handles[node], self.held[node] = node, parameters

    def instantiate(self):
        return self


class Driver:
    cuGraphExecDestroy = None

    def cuGraphExecKernelNodeSetParams(self, chain, node, parameters):
        chain.held[node] = parameters
        return (0,)

    def cuGraphNodeSetEnabled(self, chain, node, enabled):
        (chain.off.discard if enabled else chain.off.add)(node)
        return (0,)

    def cuGraphLaunch(self, chain, stream):
        self.launched = chain
        return (0,)


def test_instances_behave_as_one_graph_and_hold_only_their_regimes_nodes(tiny, monkeypatch):
    driver, rng = Driver(), random.Random(0)
    monkeypatch.setattr(executables, "cu", driver)
    monkeypatch.setattr(executables, "KernelChain", Chain)
    source = find_source(tiny("qwen3_moe"))
    plan = mg.plan(source.blueprint.graph(source.limits(), "chunks"), device="h100")
    used = [[node for node, launch in enumerate(r.launches) if launch] for r in plan.regimes]
    assert len(set(map(tuple, used))) > 2
    tables = [SimpleNamespace(nodes=[launch and 0 for launch in r.launches]) for r in plan.regimes]
    context = SimpleNamespace(release_with=lambda *_: None)
    graph = executables.Executables(context, plan, tables, 0)

    wanted, off = dict.fromkeys(range(len(plan.nodes)), 0), set()
    for step in range(1, 400):
        regime = rng.randrange(len(plan.regimes))
        updated = rng.sample(used[regime], 3)
        for table in tables:
            for node in updated:
                table.nodes[node] = step
        wanted |= dict.fromkeys(updated, step)
        graph.update(regime, updated)
        node, switched = rng.sample(used[regime], 2)
        if step % 7 == 0:
            wanted[node] = -step
            graph.override(node, SimpleNamespace(nodes=[-step]))
        graph.enable([switched], switched in off)
        off ^= {switched}
        graph.launch(None)
        assert driver.launched.held == {node: wanted[node] for node in used[regime]}
        assert driver.launched.off == off.intersection(used[regime])
