import gc
import threading

import ml_dtypes
import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from tests.harness import assert_close, assert_same_bits, executor, normal, rounded, stalled

EXAMPLE = {
    "keys": [[[1, 0]], [[0, 1]]],
    "values": [[[2, 4]], [[10, 20]]],
    "query": [[[1, 0]]],
    "key_pages": np.zeros((1, 2, 1, 2)),
    "value_pages": np.zeros((1, 2, 1, 2)),
    "table": [0],
}
ANSWER = rounded([[[4.152, 8.303]]])


def example():
    g = mg.Graph()
    t = {
        name: g.input(name, np.shape(data), "int32" if name == "table" else "bf16")
        for name, data in EXAMPLE.items()
    }
    pools = t["key_pages"], t["value_pages"]
    starts = {name: g.variable(name, 0, 2) for name in ("local_start", "page_start")}
    ops.kv_store(t["keys"], t["values"], *pools, page=0, token_count=1, **starts)
    count, scale = g.variable("token_count", 1, 2), g.variable("scale", 0.5, 8.0, initial=1.0)
    g.output(
        "out", ops.paged_attention(t["query"], *pools, t["table"], token_count=count, scale=scale)
    )
    return g


def doubler(rows=8):
    g = mg.Graph()
    x = g.input("x", (g.variable("tokens", 1, rows), 64))
    g.output("out", ops.linear(x, g.weight("w", (64, 64))))
    return g


TWICE = {"w": 2 * np.eye(64)}


def array_of(backend, data, dtype="bf16"):
    """An array on the backend, as another library would hand one over."""
    g = mg.Graph()
    g.input("data", np.shape(data), dtype)
    x = g.input("x", (1,))
    ops.add(x, x)
    with executor(g, backend, {"data": data}) as holder:
        return holder.array("data")


def test_the_rebind_example(backend):
    with executor(example(), backend, EXAMPLE) as runner:
        runner.launch()
        assert runner.read("out").astype(float).tolist() == [[[2, 4]]]
        assert (runner.nodes("kv_store"), runner.nodes("paged_attention")) == ([0], [1])
        runner.launch(local_start=1, page_start=1, token_count=2)
        np.testing.assert_array_equal(runner.read("out").astype(float), ANSWER)
        assert (runner.stats.captures, runner.stats.steps, runner.stats.rebinds) == (1, 2, 2)
        runner.launch(token_count=2)
        assert runner.stats.rebinds == 2
        runner.launch(scale=2)
        assert runner.stats.rebinds == 3


def test_the_rebind_example_through_single_nodes(backend):
    with executor(example(), backend, EXAMPLE) as runner:
        runner.launch()
        (store,), (attention,) = runner.nodes("kv_store"), runner.nodes("paged_attention")
        runner.set_node(store, local_start=1, page_start=1, grid=1)
        runner.set_node(attention, token_count=2, grid=(1, 3))
        runner.launch()
        np.testing.assert_array_equal(runner.read("out").astype(float), ANSWER)
        runner.set_node(attention, token_count=2, query=array_of(backend, [[[0, 0]]]))
        runner.launch()
        assert runner.read("out").astype(float).tolist() == [[[6, 12]]]
        runner.launch(scale=2.0)  # the plan's values return with its next rebind of the node
        assert runner.read("out").astype(float).tolist() == [[[2, 4]]]
        for arguments, message in [
            ({"token_count": 3}, "must fit table"),
            ({"token_cont": 1}, "did you mean token_count"),
            ({"grid": 0}, "grid.x must be within"),
        ]:
            with pytest.raises(mg.BindingError, match=message):
                runner.set_node(attention, **arguments)


def test_rebinds_and_set_nodes_outlast_regimes_that_use_other_nodes(backend):
    graph, rng = mg.Graph(), np.random.default_rng(0)
    x = graph.input("x", [graph.variable("tokens", 1, 64), 256])
    normed = ops.rms_norm(x, graph.weight("gain", [256]))
    graph.output("y", ops.linear(normed, graph.weight("w", [256, 256])))
    graph.output("capped", ops.soft_cap(graph.input("a", [1, 8]), 64.0))
    data = {"x": rng.normal(size=(64, 256)), "gain": np.ones(256), "w": np.eye(256)}
    data["a"] = np.zeros((1, 8))
    with executor(graph, backend, data) as runner:
        assert len({tuple(map(bool, each.launches)) for each in runner.plan.regimes}) > 1
        for step, tokens in enumerate([1, 64, 2, 64, 2, 64, 2]):
            if step < 3:
                value = 1 + step
                runner.rebind(a=array_of(backend, np.full((1, 8), value)))
            elif step == 4:  # both regimes have seen the last rebind
                value = 4
                runner.set_node(*runner.nodes("soft_cap"), x=array_of(backend, np.full((1, 8), 4)))
            runner.launch(tokens=tokens)
            np.testing.assert_allclose(runner.read("capped").astype(float), value, rtol=0.01)
            rows = data["x"][:tokens]
            wanted = rows / np.sqrt((rows**2).mean(1, keepdims=True))
            np.testing.assert_allclose(runner.read("y").astype(float), wanted, rtol=0.02)
        assert runner.stats.captures == 1


def test_replay_equals_eager_when_one_thing_changes_at_a_time(backend):
    changes = [{}, {"local_start": 1}, {"page_start": 1}, {"token_count": 2}, {"local_start": 0}]
    changes += [{"scale": 3.0}, {"query": array_of(backend, [[[0.5, -1]]])}, {"token_count": 1}]
    with (
        executor(example(), backend, EXAMPLE) as replay,
        executor(example(), backend, EXAMPLE, eager=True) as eager,
    ):
        for change in changes:
            replay.launch(change), eager.launch(change)
            for name in ("out", "key_pages"):
                assert_same_bits(replay.read(name), eager.read(name))
        assert eager.stats.captures == 0


def test_buffers_rebind_in_every_regime(backend):
    inputs = [normal(seed, rows, 64) for seed, rows in enumerate((40, 40, 3))]
    with executor(doubler(40), backend, TWICE) as runner:
        for which, tokens in [(0, 1), (0, 20), (1, 20), (1, 1), (2, 3), (0, 40), (2, 1)]:
            runner.launch(x=array_of(backend, inputs[which]), tokens=tokens)
            assert_close(runner.read("out"), 2 * inputs[which][:tokens], 0)
        runner.launch(w=array_of(backend, -np.eye(64)), tokens=3)
        assert_close(runner.read("out"), -inputs[2], 0)


def test_a_refused_rebind_changes_nothing(backend):
    x = normal(0, 4, 64)
    good = array_of(backend, x)
    refusals = [
        ({"tokens": 9}, r"tokens must be within \[1, 8\]"),
        ({"tokens": 2.0}, "tokens must be an integer"),
        ({"tokens": 5}, "x has 4 rows, but tokens is 5"),
        ({"token": 1}, "did you mean tokens"),
        ({"x": array_of(backend, np.zeros((4, 64)), "float32")}, "x must be bf16, but is float32"),
        ({"x": array_of(backend, np.zeros((4, 32)))}, r"x must have shape \[tokens, 64\]"),
        ({"x": [[0.0] * 64]}, "x needs an array that supports DLPack"),
        ({"x": None}, "x needs an array that supports DLPack"),
        ({"out": good}, "out overlaps x"),
    ]
    with executor(doubler(), backend, TWICE) as runner:
        runner.launch(x=good, tokens=2)
        for change, message in refusals:
            with pytest.raises(mg.BindingError, match=message):
                runner.launch({"w": array_of(backend, np.zeros((64, 64))), "tokens": 3, **change})
            runner.launch()
            assert_close(runner.read("out"), 2 * x[:2], 0)


def test_a_constraint_is_checked_before_the_launch(backend):
    with executor(example(), backend, EXAMPLE) as runner:
        with pytest.raises(
            mg.BindingError, match=r"fit a page of key_pages, but 3 exceeds 2, page_start = 2"
        ):
            runner.launch(page_start=2)
        assert not runner.read("key_pages").astype(float).any()


def test_host_arrays_are_checked_and_shared_in_place():
    x = np.ones((9, 64), ml_dtypes.bfloat16)
    out = np.zeros((8, 64), ml_dtypes.bfloat16)
    frozen = out.copy()
    frozen.flags.writeable = False
    with executor(doubler(), "reference", TWICE) as runner:
        with pytest.raises(mg.BindingError, match="nothing is bound to x"):
            runner.launch()
        for change, message in [
            ({"x": x[::2]}, "x is not contiguous"),
            ({"x": x.reshape(-1)[1:513].reshape(8, 64)}, "x must be aligned to 16 bytes"),
            ({"out": frozen}, "out is read-only"),
        ]:
            with pytest.raises(mg.BindingError, match=message):
                runner.rebind(change)
        runner.launch(x=x, out=out, tokens=2)
    assert out.astype(float).sum(1).tolist() == [128, 128, 0, 0, 0, 0, 0, 0]


def test_write_refuses_what_a_tensor_cannot_hold():
    with mg.Executor(mg.plan(example()), backend="reference") as runner:
        for name, data, message in [
            ("table", [0.5], "cannot hold"),
            ("table", [2**40], "cannot hold"),
            ("table", [0, 0], "must have shape"),
            ("tabel", [0], "did you mean table"),
        ]:
            with pytest.raises(mg.BindingError, match=message):
                runner.write(name, data)


def test_close_frees_memory_and_arrays_outlive_it(backend):
    runner = executor(doubler(), backend, TWICE | {"x": np.ones((8, 64))})
    runner.launch(tokens=2)
    memory, out = runner._instance.backend, runner.array("out")
    runner.close(), runner.close()
    assert memory.allocated_bytes == 8 * 64 * 2
    assert (out.numpy().astype(float) == 2).all()
    del out
    assert memory.allocated_bytes == 0
    with pytest.raises(mg.UsageError, match="closed"):
        runner.launch()


def test_launch_from_another_thread(backend):
    with executor(doubler(), backend, TWICE | {"x": np.ones((8, 64))}) as runner:
        thread = threading.Thread(target=runner.launch, kwargs={"tokens": 5})
        thread.start(), thread.join()
        assert runner.read("out").astype(float).sum() == 5 * 128


def test_cuda_never_falls_back(monkeypatch, caplog):
    monkeypatch.setattr("mir_graph.backends.missing_gpu", lambda: "no driver")
    plan = mg.plan(doubler())
    with pytest.raises(mg.DeviceError, match="no driver"):
        mg.Executor(plan, backend="cuda")
    assert mg.Executor(plan).backend == "reference"
    assert "reference backend" in caplog.text


@pytest.mark.gpu
def test_host_memory_is_refused_on_the_gpu():
    with (
        executor(doubler(), "cuda", TWICE) as runner,
        pytest.raises(mg.BindingError, match="x is on the host"),
    ):
        runner.rebind(x=np.ones((8, 64), ml_dtypes.bfloat16))


@pytest.mark.gpu
def test_a_dropped_buffer_lives_until_its_launch_ends():
    first, second = (array_of("cuda", np.full((8, 64), value)) for value in (3.0, 5.0))
    source = first._backend
    with executor(doubler(), "cuda", TWICE) as runner:
        runner.launch(x=second)
        gc.collect()  # freeing memory waits for the GPU, which must not happen while it is stalled
        with stalled(runner._instance.backend):
            runner.launch(x=first)
            del first
            runner.rebind(x=second)
            assert source.allocated_bytes == 8 * 64 * 2
        assert (runner.read("out").astype(float) == 6).all()
        assert source.allocated_bytes == 0
