"""Kernels that compile in the background, while steps that do not need them run."""

import subprocess
import sys
import threading

import pytest

import mir_graph as mg
from mir_graph.planner.launch import kernel
from tests.runtime.test_step import TOKENS, assert_at

pytest.importorskip("cuda.bindings")
from mir_graph.backends.cuda import backlog, compiler
from mir_graph.backends.cuda.modules import kernels_of

KERNELS = [kernel("copy_rows", THREADS=32 * count) for count in range(1, 6)]


class Compiler:
    """Holds up the background at its first kernel, until it is `free`."""

    def __init__(self):
        self.asked, self.begun, self.free = [], threading.Event(), threading.Event()

    def __call__(self, kernel, architecture):
        self.asked.append(kernel)
        if kernel == KERNELS[0]:
            self.begun.set()
            assert self.free.wait(60)
        if kernel == KERNELS[1]:
            raise mg.DeviceError("it does not compile")
        return repr(kernel).encode()


@pytest.fixture
def held_up(monkeypatch):
    monkeypatch.setattr(compiler, "cubin", fake := Compiler())
    monkeypatch.setattr(backlog.os, "cpu_count", lambda: 2)
    pending = backlog.Backlog(90)
    pending.add(KERNELS)
    assert fake.begun.wait(60)
    yield pending, fake
    fake.free.set()
    pending.wait()


def test_a_kernel_that_is_needed_overtakes_the_rest_and_is_compiled_once(held_up):
    pending, fake = held_up
    assert pending.take([KERNELS[3]]) == {KERNELS[3]: repr(KERNELS[3]).encode()}
    assert pending.unfinished() == set(KERNELS) - {KERNELS[3]}
    fake.free.set()
    assert pending.take([KERNELS[0]]) == {KERNELS[0]: repr(KERNELS[0]).encode()}
    pending.wait()
    assert not pending.unfinished()
    assert [KERNELS.index(each) for each in fake.asked] == [0, 3, 1, 2, 4]


def test_a_failure_reaches_whoever_needs_that_kernel_every_time(held_up):
    pending, fake = held_up
    fake.free.set()
    pending.wait()
    for _ in range(2):
        with pytest.raises(mg.DeviceError, match="does not compile"):
            pending.take(KERNELS[1:3])
    assert pending.take([KERNELS[2]])


def test_an_abandoned_backlog_begins_no_more(held_up):
    pending, fake = held_up
    pending.abandon()
    fake.free.set()
    pending.wait()
    assert fake.asked == KERNELS[:1]


EXITS = """
import os, threading
from mir_graph.backends.cuda import backlog, compiler
begun = threading.Event()
def cubin(kernel, architecture):
    begun.set()
    threading.main_thread().join()
    print(kernel)
compiler.cubin, os.cpu_count = cubin, lambda: 2
backlog.Backlog(90).add(range(100))
begun.wait()
"""


def test_an_exit_waits_only_for_the_kernels_that_were_begun():
    done = subprocess.run([sys.executable, "-c", EXITS], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("0\n", "")


@pytest.mark.gpu
def test_waiting_leaves_every_kernel_in_the_cache(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("MIR_GRAPH_CACHE", str(tmp_path))
    with mg.load(tiny(), backend="cuda", max_context=64, max_batch=2, max_step_tokens=8) as model:
        assert_at(model.step({model.sequence(): TOKENS[:7]}).logits, [6])
        model.wait_for_kernels()
        for plan in model.plans.values():
            for each in kernels_of(plan.regimes):
                assert compiler.is_cached(each, plan.device.architecture)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_a_step_loads_its_own_regime_when_no_kernel_is_ready(tiny, monkeypatch, eager):
    monkeypatch.setattr(compiler, "is_cached", lambda *_: False)
    monkeypatch.setattr(backlog.Backlog, "_work", lambda self: None)
    with mg.load(tiny(), backend="cuda", max_context=256, max_batch=20, eager=eager) as model:
        modules, left = model._handle.engine().backend.modules, []
        for batch in (1, 2, 20, 5, 1, 20, 2):
            sequences = [model.sequence() for _ in range(batch)]
            assert_at(model.step(dict.fromkeys(sequences, TOKENS[:7])).logits, [6] * batch)
            for place in (7, 8):
                inputs = dict.fromkeys(sequences, TOKENS[place : place + 1])
                assert_at(model.step(inputs).logits, [place] * batch)
            left.append(len(modules.backlog.unfinished()))
        assert left[0] > left[2] >= left[3] == left[-1]
        assert model.stats.captures == (0 if eager else 2)
