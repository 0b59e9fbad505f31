"""Sound graphs pass, and each planted fault is caught and named."""

from dataclasses import replace

import numpy as np
import pytest

import mir_graph as mg
from mir_graph import ops
from mir_graph.backends.reference import ReferenceRunner
from mir_graph.backends.replay import Replay
from mir_graph.graph.graph import apply
from mir_graph.ops.log_probs import LogProbs
from mir_graph.testing import verify
from mir_graph.testing.checking import Checker
from mir_graph.testing.verifying import drive_graph
from mir_graph.testing.views import View
from tests.backends.test_executor import doubler, example
from tests.ops.test_custom import SIGNATURE, SOURCE, definition, graph_with, rule
from tests.testing.plans import block, edit_launch, edit_regimes, node_of
from tests.tiny import TINY


def unaudited(plan, backend):
    with mg.Executor(plan, backend=backend) as executor:
        return drive_graph(executor, 12, np.random.default_rng(0), 0.01, {})


def grouped():
    g = mg.Graph()
    sizes = [g.input(name, (6,), "int32") for name in ("rows", "offsets")]
    ops.grouped_gemm(g.input("a", (9, 64)), g.weight("w", (6, 8, 64)), *sizes, g.input("c", (9, 8)))
    return g


@pytest.mark.parametrize("graph", [example, block, grouped, lambda: doubler(300)])
def test_a_sound_graph_passes_in_every_regime(backend, graph):
    result = verify(graph(), backend=backend)
    assert result, str(result)
    assert (result.steps, result.backend) == (24, backend)
    assert result.rebinds > 0
    assert result.comparisons >= 24
    assert "never launched" not in str(result)


@pytest.mark.parametrize(
    ("name", "kv_dtype"), [("llama", "bf16"), ("qwen2", "bf16"), ("qwen3", "fp8")]
)
def test_a_sound_model_passes_in_every_regime(backend, tiny, name, kv_dtype):
    result = verify(tiny(name), backend=backend, kv_dtype=kv_dtype, steps=15)
    assert result, str(result)
    assert result.comparisons > 15 * 5 * TINY[name]["num_hidden_layers"]
    assert "never launched" not in str(result)


@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", "mlx-qwen3_moe"])
def test_packed_and_expert_models_pass(backend, tiny, name):
    result = verify(tiny(name), backend=backend, steps=6, max_step_tokens=64)
    assert result, str(result)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_a_vision_model_is_given_images(backend, tiny, name, monkeypatch):
    launched, launch = [], Checker.launch
    monkeypatch.setattr(Checker, "launch", lambda self: (launch(self), launched.append(self)))
    result = verify(tiny(name), backend=backend, steps=12, max_step_tokens=64)
    assert result, str(result)
    assert len(set(launched)) == 3


def test_the_traffic_fits_the_tightest_limits(tiny):
    limits = {"max_batch": 3, "max_sequences": 2, "max_context": 5, "max_step_tokens": 40}
    assert verify(tiny(), backend="reference", steps=40, **limits)
    assert verify(tiny(), backend="reference", kv_tokens=48)


def test_a_seed_repeats_a_run():
    first, again, other = (verify(block(), backend="reference", seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_skipped_rebind_is_named(backend):
    def forget(regime):
        return replace(regime, bindings={k: v for k, v in regime.bindings.items() if k != "eps"})

    plan = edit_regimes(mg.plan(block()), forget)
    assert "a change of eps would not rebind its epsilon" in str(verify(plan, backend=backend))
    (fault,) = unaudited(plan, backend).faults
    assert fault.kind == "replay"
    assert fault.node in ("rms_norm0", "linear0")  # the second has the norm, for one token
    assert "other bits than in the eager twin" in fault.problem


@pytest.mark.parametrize("seed", range(4))
def test_a_rebind_that_the_executor_skips_in_a_model_is_named(backend, tiny, monkeypatch, seed):
    def flush_all_but_the_logits(replay, flush=Replay._flush):
        replay._bindings.changed.discard("logits")
        flush(replay)

    monkeypatch.setattr(Replay, "_flush", flush_all_but_the_logits)
    (fault,) = verify(tiny(), backend=backend, steps=15, seed=seed).faults
    assert (fault.kind, fault.node) == ("replay", "logits")


@pytest.mark.parametrize("seed", range(2))
def test_a_rebind_that_a_repeated_step_skips_is_named(backend, tiny, monkeypatch, seed):
    def swap_all_but_the_logits(replay, enabled, names, plan=Replay._plan_swap):
        return plan(replay, enabled, tuple(name for name in names if name != "logits"))

    monkeypatch.setattr(Replay, "_plan_swap", swap_all_but_the_logits)
    (fault,) = verify(tiny(), backend=backend, seed=seed).faults
    assert (fault.kind, fault.node) == ("replay", "logits")


@pytest.mark.parametrize(("gap", "is_sound"), [(1e-6, True), (1e-4, False)])
def test_a_sure_tokens_log_probability_may_differ_only_by_rounding(monkeypatch, gap, is_sound):
    def define_otherwise(view, *given, define=View.define):
        found = define(view, *given)
        return found | {"out": found["out"] + np.float32(gap)}

    monkeypatch.setattr(View, "define", define_otherwise)
    g = mg.Graph()
    tensors = {"logits": g.input("x", (1, 2), "float32"), "logit_rows": g.input("r", (1,), "int32")}
    tokens, out = apply(LogProbs, ("tokens", "out"), **tensors)
    g.output("tokens", tokens), g.output("out", out)
    result = verify(g, backend="reference", steps=1, inputs={"x": [[20.0, 9.5]], "r": [0]})
    assert [fault.kind for fault in result.faults] == ([] if is_sound else ["kernel"])


@pytest.mark.usefixtures("arenas")
def test_overlapping_buffers_are_named(backend):
    def collide(regime):
        places = dict(regime.placements)
        places["gated_activation0"] = replace(
            places["gated_activation0"], offset=places["add0"].offset
        )
        return replace(regime, placements=places)

    plan = mg.plan(block(low=2))
    plan = edit_regimes(plan, collide).model_copy(update={"arena_bytes": 2 * plan.arena_bytes})
    result = verify(plan, backend=backend)
    assert result.steps == 0
    assert "overlap fault in node linear0: gated_activation0 lies on add0" in str(result)
    (fault,) = unaudited(plan, backend).faults
    assert (fault.kind, fault.node) == ("kernel", "linear2")  # the next to read add0


def test_a_wrong_kernel_is_named_on_the_reference_backend(monkeypatch):
    plan, run = mg.plan(block()), ReferenceRunner._run

    def run_with_gelu(runner, node):
        gelu = [op.model_copy(update={"activation": "gelu_tanh"}) for op in plan.ops]
        with monkeypatch.context() as patch:
            patch.setattr(runner, "plan", plan.model_copy(update={"ops": gelu}))
            run(runner, node)

    monkeypatch.setattr(ReferenceRunner, "_run", run_with_gelu)
    (fault,) = verify(plan, backend="reference").faults
    assert (fault.kind, fault.node) == ("kernel", "linear0")
    assert fault.problem.startswith("gated_activation, run by gem")


def test_a_wrong_kernel_is_named_on_the_gpu(gpu_backend):
    def with_gelu(launch):
        constants = tuple((dict(launch.kernel.constants) | {"ACTIVATION": 2}).items())
        return replace(launch, kernel=replace(launch.kernel, constants=constants))

    plan = mg.plan(block())
    plan = edit_launch(plan, node_of(plan, "linear0"), with_gelu)
    (fault,) = verify(plan, backend=gpu_backend).faults
    assert (fault.kind, fault.node) == ("kernel", "linear0")
    assert fault.problem.startswith("gated_activation, run by gem")


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("* by", "* by", None),
        ("* by", "+ by", "kernel"),
        ("i < n", "i < n - 1", "kernel"),  # which only the poison shows
        ("*calls += 1;", "*calls += 1, const_cast<__nv_bfloat16*>(x)[0] = 9.f;", "bounds"),
    ],
)
def test_a_users_kernel_is_checked(gpu_backend, old, new, kind):
    op = ops.CustomOp("scale", SOURCE.replace(old, new), SIGNATURE, rule, definition)
    faults = verify(graph_with(op), backend=gpu_backend).faults
    assert [(fault.kind, fault.node) for fault in faults] == [(kind, "scale0.y")] * bool(kind)


def test_a_kernel_without_a_definition_is_still_replayed(gpu_backend):
    source = SOURCE + "// Ops with equal sources share a definition.\n"
    result = verify(graph_with(ops.CustomOp("scale", source, SIGNATURE, rule)), backend=gpu_backend)
    assert result
    assert "no NumPy definition to compare with: scale0.y" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("victim", "problem"), [("add0", "wrote outside its buffers"), ("out", "past its last row")]
)
def test_a_write_outside_a_buffer_is_named(monkeypatch, victim, problem):
    plan, run = mg.plan(block(low=2)), ReferenceRunner.run_node

    def run_and_stray(runner, regime, node):
        run(runner, regime, node)
        if node == len(plan.nodes) - 1:
            held = runner.bindings.buffers.get(victim) or runner.internal[regime][victim]
            runner._backend.write(held.view(held.nbytes - 4, (1,), "int32"), np.int32([7]))

    monkeypatch.setattr(ReferenceRunner, "run_node", run_and_stray)
    monkeypatch.setattr("mir_graph.testing.verifying.walk", lambda *_: iter([{"tokens": 2}]))
    (fault,) = verify(plan, backend="reference").faults
    assert (fault.kind, fault.node) == ("bounds", "out")
    assert problem in fault.problem


def test_inputs_can_follow_the_step_variables():
    seen = []

    def inputs(values, rng):
        seen.append(values)
        return {"table": [0]}

    result = verify(example(), backend="reference", inputs=inputs, steps=40)
    assert result
    assert "table" not in str(result)
    assert {values["page_start"] for values in seen} == {0, 1}  # 2 is in range, but refused
    assert {0.5, 8.0} < {values["scale"] for values in seen}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"max_batch": 2}, "max_batch can be set for a model"),
        ({"eager": True}, "eager is no limit"),
        ({"inputs": [1]}, "inputs must be"),
        ({"inputs": {"tabel": [0]}}, "did you mean table"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(mg.MirGraphError, match=message):
        verify(example(), backend="reference", **options)


def test_layers_with_a_window_are_verified_in_their_own_pool(tiny, monkeypatch):
    pools = set()

    def launch(checker):
        state = (checker._instance.plan.tensors[name] for name in checker._state)
        pools.update(spec.rows for spec in state if len(spec.shape) == 4)

    monkeypatch.setattr(Checker, "launch", launch)
    verify(tiny("gpt_oss"), backend="reference", steps=1, max_context=2048)
    assert len(pools) == 2
