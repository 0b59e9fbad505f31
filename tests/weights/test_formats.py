"""Each quantizer's checkpoints, against what its own package makes of them."""

import json
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

import mir_graph as mg
from mir_graph.backends.base import size_of
from mir_graph.models.qwen3 import Qwen3
from mir_graph.runtime.request import find_source
from mir_graph.weights import read_json
from mir_graph.weights.manifest import Manifest
from mir_graph.weights.places import Rows, Transposed
from mir_graph.weights.quantization import parse_quantization
from mir_graph.weights.tensors import GivenTensors
from tests.models.test_accuracy import logits_in_pieces
from tests.oracle import Oracle
from tests.weights.quantized import (
    MODELS,
    RECORDED,
    RUNS,
    SAMPLE_ROWS,
    SAMPLE_SHAPE,
    VARIANTS,
    compressed,
    fp8,
    sample,
    stream,
    write_quantized,
)
from tests.weights.test_stored import edited, layouts, logits, rewritten, without

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*activation order")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @cache
    def folder(name, model="dense"):
        return write_quantized(name, model, tmp_path_factory.mktemp(name))

    return folder


def declared(section, arrays, shape=SAMPLE_SHAPE, place="m"):
    """The declaration of the module "m", and its values."""
    tensors = GivenTensors(arrays)
    manifest = Manifest(parse_quantization({"quantization_config": section}), tensors)
    manifest.matrix(mg.Graph(), "m", shape, place)
    form = manifest.declarations["m"].pieces[0].format
    return manifest.declarations["m"], form.dequantize(form.read(tensors, "m", shape), shape)


@pytest.mark.parametrize("name", VARIANTS)
def test_values_are_exactly_those_of_the_oracle(name):
    declaration, values = declared(VARIANTS[name].section, sample(name))
    assert declaration.resident.packed
    resident = sum(size_of(*part) for part in declaration.parts.values())
    assert resident <= 1.15 * sum(array.nbytes for array in sample(name).values())
    expected = np.load(RECORDED / f"{name}.npz")["values"]
    # compressed-tensors divides where we multiply, and rounds its result to bf16.
    rounding = 2**-8 if name == "nvfp4-divided" else 0
    np.testing.assert_allclose(values[SAMPLE_ROWS], expected, rtol=rounding, atol=0)


# A model takes many compiles, so only those that add a layout or a kernel run on a GPU every time.
QUICK = [("gptq-act-order", "dense"), ("fp8-activations", "dense"), ("gguf-k", "dense")]
QUICK += [("nvfp4", "experts")]
OTHERS = [run for run in product(VARIANTS, MODELS) if run not in RUNS]


def on_both_backends(run):
    yield pytest.param("reference", *run, marks=[pytest.mark.soak] * (run in OTHERS))
    yield pytest.param(
        "cuda", *run, marks=[pytest.mark.gpu] + [pytest.mark.soak] * (run not in QUICK)
    )


@pytest.mark.parametrize(
    ("backend", "name", "model"), [each for run in RUNS + OTHERS for each in on_both_backends(run)]
)
def test_tiny_models(backend, quantized, name, model):
    truth = Oracle.load(RECORDED / f"{name}.{model}.npz")
    limits = {"max_batch": 1, "max_context": 32, "max_step_tokens": 32}
    with mg.load(quantized(name, model), backend=backend, **limits) as loaded:
        for sizes in ([28], [5, 1, 1, 18, 3]):
            truth.check(logits_in_pieces(loaded, np.array(truth.tokens), sizes))


@pytest.mark.parametrize(
    ("name", "model"), [(n, m) for n, m in RUNS if "order" not in n and "gguf" not in n]
)
def test_the_config_alone_gives_the_layouts_that_the_tensors_have(quantized, name, model):
    folder = quantized(name, model)
    assert layouts(folder, weights=False) == layouts(folder, weights=True)


def test_plan_requests_have_random_weights_of_the_usual_size(quantized, tmp_path):
    for name in dict(RUNS):
        config = read_json(quantized("awq") / "config.json")
        config["quantization_config"] = VARIANTS[name].section
        request = {"format": "mir-graph-plan-request", "version": 1, "config": config}
        (tmp_path / "request.json").write_text(json.dumps(request))
        assert 0.5 < logits(tmp_path / "request.json").std() < 2


def test_a_zero_point_of_zero_in_the_first_gptq_format():
    """GPTQModel subtracts one from every field of a word at once, and so borrows."""
    tensors = sample("gptq-v2")
    tensors["m.qzeros"] = stream(np.resize([0, 5, 0, 0, 15, 1, 0], (24, 256)), 4)
    _, expected = declared(VARIANTS["gptq-v2"].section, tensors)
    tensors["m.qzeros"] -= 0x11111111
    _, values = declared(VARIANTS["gptq-v2"].section | {"checkpoint_format": "gptq"}, tensors)
    np.testing.assert_array_equal(values, expected)


def test_an_invariant_model_does_not_round_its_activations(quantized):
    def change(invariant):
        options = {"backend": "reference", "max_batch": 1, "invariant": invariant}
        with mg.load(quantized("fp8-activations"), max_context=32, **options) as model:
            whole, cut = (logits_in_pieces(model, np.arange(20), n) for n in ([20], [10, 10]))
        return abs(whole - cut).max()

    assert change(invariant=True) == 0
    assert change(invariant=False) > 0.05


def test_towers_and_what_follows_the_last_norm_are_never_rounded(quantized):
    """Their rows are not a step's tokens."""
    section = VARIANTS["fp8-activations"].section
    manifest = Manifest(
        parse_quantization({"quantization_config": section}), GivenTensors(sample("fp8"))
    )
    for role, encoding in (("linear", "w8a8"), ("tower", "fp8")):
        assert manifest.matrix(mg.Graph(), "m", SAMPLE_SHAPE, role=role).encoding == encoding

    class WithTransform(Qwen3):
        def logits(self, b, x):
            return super().logits(b, b.linear("transform", x, self.hidden_size))

    source = find_source(quantized("fp8-activations"), weights=False)
    model = WithTransform.model_validate(read_json(source.folder / "config.json"))
    graph = replace(source.blueprint, architecture=model).graph(source.limits(), "chunks")
    products = [op for op in mg.plan(graph, device="h100").ops if op.kind == "linear"]
    assert [op.encoding for op in products[-3:]] == ["w8a8", "fp8", None]


@pytest.mark.parametrize(
    ("grid", "take", "banded"),
    [
        ((3, 2), range(384), True),
        ((3, 2), range(128, 300), True),
        ((3, 2), range(64, 128), True),
        ((3, 2), range(64, 192), False),
        ((3, 2), range(0, 384, 2), False),
        ((1,), range(0, 384, 2), True),
        ((384, 1), range(384), False),
    ],
)
def test_fp8_is_banded_only_where_its_rows_share_scales(grid, take, banded):
    stored = fp8("m", 384, 256, lambda *_: grid)
    manifest = Manifest(
        parse_quantization({"quantization_config": VARIANTS["fp8"].section}),
        GivenTensors({f"m.{part}": array for part, array in stored.items()}),
    )
    matrix = manifest.matrix(mg.Graph(), "part", (len(take), 256), Rows("m", 384, take))
    assert matrix.banded == banded


def test_fp8_experts_in_one_parameter_either_way_round():
    section, tensors = VARIANTS["fp8"].section, sample("fp8")
    expected = declared(section, tensors)[1]
    for place, turn in (("m", np.array), (Transposed("m"), np.transpose)):
        stack = {"m": tensors["m.weight"], "m_scale_inv": tensors["m.weight_scale_inv"]}
        stack = {name: np.stack([turn(array)] * 2) for name, array in stack.items()}
        _, values = declared(section, stack, (2, *SAMPLE_SHAPE), place)
        np.testing.assert_array_equal(values[1], expected)


def test_projections_of_one_input_share_its_sorted_copy(quantized):
    source = find_source(quantized("gptq-act-order"))
    graph = source.blueprint.graph(source.limits(), "decode")
    assert sum(op.kind == "take_columns" for op in graph._ops) == 4 * source.blueprint.layers


def test_experts_in_activation_order_warn_that_they_are_unpacked(quantized):
    with pytest.warns(UserWarning, match="held unpacked"):
        layouts(quantized("gptq-act-order", "experts"), weights=True)


@pytest.mark.parametrize(
    ("name", "file", "section"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(quantized, tmp_path, name, file, section):
    rewritten(quantized(name), tmp_path, quantization_config=None)
    (tmp_path / file).write_text(json.dumps(section))
    np.testing.assert_array_equal(logits(tmp_path), logits(quantized(name)))
    (tmp_path / file).write_text(json.dumps({"quant_algo": "INT3"}))
    with pytest.raises(mg.CheckpointError, match=f"{file}: .*INT3"):
        layouts(tmp_path)


def test_a_config_names_modules_in_three_ways():
    section = VARIANTS["int4"].section | {"ignore": ["gate", "layers.1.*", r"re:.*\.o_"]}
    quantization = parse_quantization({"quantization_config": section})
    names = "layers.0.gate", "layers.1.up", "layers.0.o_proj", "layers.0.gate_proj", "layers.10.up"
    packed = [quantization.packing(name, (64, 64)) is not None for name in names]
    assert packed == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"bits": 8}, "bits.*not 8"),
        ("awq", {"group_size": 16}, "multiple of 32 weights, not 16"),
        ("awq", {"modules_to_not_convert": "gate"}, "modules_to_not_convert is 'gate'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format.*marlin"),
        ("gptq", {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("gptq", {"dynamic": {"-:(": {}}}, "dynamic has a faulty expression"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, r"q_proj\.qzeros has zero points other than 8"),
        ("int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int4", {"config_groups": []}, r"q_proj\.weight_packed is packed"),
        (
            "int4",
            compressed("pack-quantized", num_bits=4, group_size=32, actorder="group"),
            r"q_proj\.weight_g_idx.*missing",
        ),
        ("fp8", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("fp8", {"weight_block_size": [128, 48]}, "multiple of 32"),
        ("nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("int4", {"quant_method": "bitsandbytes"}, "'bitsandbytes', which is unsupported"),
    ],
)
def test_refusals_name_the_setting(quantized, tmp_path, name, change, message):
    rewritten(quantized(name), tmp_path, quantization_config=VARIANTS[name].section | change)
    with pytest.raises(mg.CheckpointError, match=message):
        layouts(tmp_path, weights=True)


def added(part, value=1):
    return lambda tensors: (
        tensors | {f"model.layers.0.mlp.up_proj.{part}": np.full(256, value, "f")}
    )


def test_parts_that_change_no_value_pass(quantized, tmp_path):
    def change(tensors):
        return added("output_scale")(added("weight_zero_point", 0)(tensors))

    changed = rewritten(quantized("fp8"), tmp_path, change)
    np.testing.assert_array_equal(logits(changed), logits(quantized("fp8")))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", without("1.mlp.up_proj.qzeros"), r"1\.mlp\.up_proj\.qzeros.*missing"),
        ("awq", edited("o_proj.qweight", lambda t: t[:-8]), r"o_proj\.qweight has shape"),
        ("gptq", edited("v_proj.qweight", lambda t: t[:-4]), r"v_proj\.qweight.*not 3\.5"),
        ("gptq-act-order", without("k_proj.g_idx"), r"k_proj\.g_idx.*missing"),
        ("gptq-act-order", edited("k_proj.g_idx", lambda t: t // 2), r"g_idx.*groups of 64"),
        ("int4-zeros", without("q_proj.weight_zero_point"), r"weight_zero_point.*missing"),
        ("fp8", without("up_proj.weight_scale_inv"), r"up_proj\.weight_scale_inv.*missing"),
        ("fp8", edited("up_proj.weight_scale_inv", lambda t: t[:2]), r"scale_inv has shape"),
        ("fp8", edited("o_proj.weight", lambda t: t + t), r"o_proj\.weight holds NaN"),
        ("nvfp4", without("k_proj.weight_scale_2"), r"k_proj\.weight_scale_2.*missing"),
        (
            "nvfp4",
            edited("k_proj.weight_scale", np.negative),
            r"k_proj\.weight_scale holds NaN, or",
        ),
        ("nvfp4", edited("k_proj.weight_scale_2", np.negative), r"k_proj\.weight_scale_2 holds"),
        ("awq", edited("up_proj.scales", lambda t: t * np.nan), r"up_proj\.scales holds NaN"),
        (
            "int4",
            edited("v_proj.weight_scale", lambda t: t * t.dtype.type("inf")),
            r"v_proj\.weight_scale holds",
        ),
        ("fp8", edited("weight_scale_inv", lambda t: t * np.inf), r"weight_scale_inv holds"),
        ("mxfp4", edited("q_proj.weight_scale", lambda t: t | 255), r"q_proj\.weight_scale holds"),
        ("nvfp4", added("pre_quant_scale"), r"up_proj\.pre_quant_scale is no known part.*nvfp4"),
        ("fp8", added("weight_zero_point"), r"up_proj\.weight_zero_point is no known part"),
        ("int8-bytes", without("q_proj.weight_scale"), r"q_proj\.weight_scale.*missing"),
    ],
)
def test_refusals_name_the_tensor(quantized, tmp_path, name, change, message):
    with pytest.raises(mg.CheckpointError, match=message):
        logits(rewritten(quantized(name), tmp_path, change))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_damaged_tensor_is_refused_or_changes_nothing(name):
    section, whole = VARIANTS[name].section, sample(name)
    expected = declared(section, whole)[1]
    damages = [
        lambda t: t[:0],
        lambda t: t[..., :0],
        lambda t: t[..., :-1],
        lambda t: t[None],
        lambda t: t.reshape(-1),
        lambda t: np.ones(t.shape, bool),
        lambda t: np.ones(t.shape, np.float64),
    ]
    for tensor, array in whole.items():
        for damage in damages:
            try:
                _, values = declared(section, whole | {tensor: damage(np.atleast_1d(array))})
            except mg.UsageError as error:
                assert "the tensor m" in str(error)  # noqa: PT017
            else:
                np.testing.assert_array_equal(values, expected)
