"""Instances of one graph, over a driver that only keeps what each node was given."""

import random
from dataclasses import replace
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

    def __init__(self):
        self.rebound = []

    def cuGraphExecKernelNodeSetParams(self, chain, node, parameters):
        self.rebound.append(node)
        chain.held[node] = parameters
        return (0,)

    def cuGraphNodeSetEnabled(self, chain, node, enabled):
        (chain.off.discard if enabled else chain.off.add)(node)
        return (0,)

    def cuGraphLaunch(self, chain, stream):
        self.launched = chain
        return (0,)


class Table:
    def __init__(self, launches):
        self.nodes = [launch and 0 for launch in launches]
        self.used = [node for node, launch in enumerate(launches) if launch]
        self.edited = set()

    def edit(self, node, value):
        if node in self.used:
            self.nodes[node] = value
            self.edited.add(frozenset([node]))


def graph_of(plan, tables, regimes):
    context = SimpleNamespace(release_with=lambda *_: None)
    graph = executables.Executables(context, plan, 0, tables[0])
    for regime in regimes:
        graph.add(regime, tables[regime])
    return graph


@pytest.fixture
def parts(tiny, monkeypatch):
    driver = Driver()
    monkeypatch.setattr(executables, "cu", driver)
    monkeypatch.setattr(executables, "KernelChain", Chain)
    source = find_source(tiny("qwen3_moe"))
    plan = mg.plan(source.blueprint.graph(source.limits(), "chunks"), device="h100")
    used = [[node for node, launch in enumerate(r.launches) if launch] for r in plan.regimes]
    assert len(set(map(tuple, used))) > 2
    tables = [Table(regime.launches) for regime in plan.regimes]
    return driver, plan, used, tables, graph_of(plan, tables, [-1])


def test_an_instance_that_returns_gets_only_what_has_changed(parts):
    driver, _, used, tables, graph = parts
    graph.update(-1, used[-1])
    tables[0].edit(used[0][3], 7)
    driver.rebound.clear()
    graph.update(0, used[0])
    graph.update(-1, used[-1])
    assert driver.rebound == [used[0][3]]


def test_a_regime_whose_node_never_runs_has_an_instance_of_its_own(parts):
    driver, plan, used, *_ = parts
    launches = plan.regimes[0].launches
    idle = [each and replace(each, grid=(0, 1, 1)) for each in launches]
    regimes = [SimpleNamespace(launches=each) for each in (launches, launches, idle)]
    plan = SimpleNamespace(nodes=plan.nodes, regimes=regimes)
    graph = graph_of(plan, [Table(launches) for _ in regimes], [1, 2])
    launched = []
    for regime in range(len(regimes)):
        graph.update(regime, used[0])
        graph.launch(None)
        launched.append(driver.launched)
    assert launched[0] is launched[1] is not launched[2]


def test_instances_behave_as_one_graph_and_hold_only_their_regimes_nodes(parts):
    (driver, plan, used, tables, graph), rng = parts, random.Random(0)
    wanted, off = dict.fromkeys(range(len(plan.nodes)), 0), set()
    for step in range(1, 400):
        regime = rng.randrange(len(plan.regimes))
        updated = rng.sample(used[regime], 3)
        for table in tables:
            for node in updated:
                table.edit(node, step)
        wanted |= dict.fromkeys(updated, step)
        if regime not in graph.regimes:
            graph.add(regime, tables[regime])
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
