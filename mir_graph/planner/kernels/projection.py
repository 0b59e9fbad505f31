"""Kernels for up to three projections of one input, with whatever was fused around them."""

from typing import NamedTuple, get_args

from mir_graph.graph.expr import ceil_div, maximum, minimum
from mir_graph.ops.elementwise import Activation, Add, GatedActivation
from mir_graph.ops.kv import KVScatter
from mir_graph.ops.norm import RMSNorm
from mir_graph.ops.projection import Linear
from mir_graph.ops.rotary import Rope
from mir_graph.planner.context import Context, Group
from mir_graph.planner.kernels import tuning
from mir_graph.planner.kernels.rowwise import query_and_key, store_arguments
from mir_graph.planner.launch import (
    Argument,
    Launch,
    Scalar,
    TensorMap,
    kernel,
    read,
    real,
    update,
    write,
)

TOKEN_TILES = (16, 32, 64, 128, 256)
_GEMV_MAX_K = 32768
_DEPTH = 64
_PLAIN, _GATED, _ROTARY = range(3)


class Projections(NamedTuple):
    """A group's projections in the kernel's order, with lists padded to three."""

    linears: list[Linear]
    sizes: list[int]
    outputs: list[str | None]
    residual: str | None
    gated: bool
    activation: int

    def ending_arguments(self, early: bool) -> dict[str, Argument]:
        biases = [*(op.bias for op in self.linears), None, None]
        return {
            **{f"bias{i}": read(biases[i], early) for i in range(3)},
            **{f"out{i}": write(self.outputs[i]) for i in range(3)},
            "residual": read(self.residual),
        }


def _projections(context: Context, group: Group) -> Projections:
    by_output = {op.out: op for op in context.members(group, Linear)}
    order, outputs = list(by_output), list(by_output)
    residual, gated, activation = None, False, 0
    for gate in context.members(group, GatedActivation):
        order, outputs, gated = [gate.gate, gate.up], [gate.out], True
        activation = get_args(Activation).index(gate.activation)
    for add in context.members(group, Add):
        outputs, residual = [add.out], add.b if add.a in by_output else add.a
    for store in context.members(group, KVScatter):
        query, key = query_and_key(context, group)
        order, outputs = [query.x, key.x, store.values], [query.out]
    sizes = [context.flow.tensors[name].width for name in order]
    linears = [by_output[name] for name in order]
    padded = [*outputs, None, None][:3]
    return Projections(linears, [*sizes, 0, 0][:3], padded, residual, gated, activation)


def takes_one_token(context: Context, group: Group) -> bool:
    x = context.anchor(group, Linear)[1].x
    return context.most(x.rows) <= 1 and x.width % 8 == 0 and x.width <= _GEMV_MAX_K


def choose(context: Context, group: Group) -> list[Launch]:
    return [(_gemv if takes_one_token(context, group) else _gemm)(context, group)]


def _gemv(context: Context, group: Group) -> Launch:
    op, t = context.anchor(group, Linear)
    p = _projections(context, group)
    norm = next(iter(context.members(group, RMSNorm)), None)
    store = next(iter(context.members(group, KVScatter)), None)
    rope = next(iter(context.members(group, Rope)), None)

    vectors = t.x.width // 8
    row_loads = min(
        -(-vectors // tuning.GEMV_THREADS), max(tuning.GEMV_ROW_LOADS, -(-vectors // 1024))
    )
    threads = -(-vectors // (32 * row_loads)) * 32
    pairs = 1 << max(1, tuning.GEMV_LOADS // (2 * row_loads)).bit_length() - 1
    rows = p.sizes[:1] if p.gated else [-(-size // 2) for size in p.sizes]
    blocks = sum(-(-count // pairs) for count in rows)
    registers = 4 * row_loads * (2 * pairs + 1 + bool(norm)) + tuning.GEMV_SPARE_REGISTERS
    # Each quarter of an SM has 512 registers a lane, handed to warps in eights.
    resident = min(4 * (512 // (-(-registers // 8) * 8)), 48) * 32 // threads

    weights = [*(linear.weight for linear in p.linears), None, None]
    arguments: dict[str, Argument] = {
        "x": read(norm.x if norm else op.x),
        **{f"w{i}": read(weights[i], early=True) for i in range(3)},
        **p.ending_arguments(early=True),
        "norm_weight": read(norm.weight if norm else None, early=True),
        "epsilon": real(norm.epsilon if norm else 0),
        "positions": read(rope.positions if rope else None, early=True),
        "frequencies": read(rope.frequencies if rope else None, early=True),
        "factor": real(rope.factor if rope else 1),
        **store_arguments(context, store),
    }
    pool = context.flow.tensors[store.key_pages] if store else None
    if store:
        arguments |= {"out1": update(store.key_pages), "out2": update(store.value_pages)}
    variant = kernel(
        "gemv",
        carveout=tuning.ONE_TOKEN_CARVEOUT,
        K=t.x.width,
        N0=p.sizes[0],
        N1=p.sizes[1],
        N2=p.sizes[2],
        THREADS=threads,
        PAIRS=pairs,
        MIN_BLOCKS=max(1, min(resident, 16)),
        NORM=norm is not None,
        BIASED=any(linear.bias for linear in p.linears),
        RESIDUAL=p.residual is not None,
        ENDING=_ROTARY if store else _GATED if p.gated else _PLAIN,
        ACTIVATION=p.activation,
        HEAD_DIM=pool.dim(3) if pool else 2,
        FP8=pool is not None and pool.dtype == "fp8",
        WIDE_OUTPUT=op.dtype == "float32",
    )
    reason = f"one token: a block streams {2 * pairs} weight rows through registers"
    return Launch(variant, (blocks * t.x.rows, 1, 1), (threads, 1, 1), arguments, reason)


def _gemm(context: Context, group: Group) -> Launch:
    op, t = context.anchor(group, Linear)
    p, device, k = _projections(context, group), context.device, t.x.width
    hopper = device.hopper and k % 8 == 0
    widths = TOKEN_TILES if hopper else TOKEN_TILES[:-1]
    tokens = next((width for width in widths if width >= context.most(t.x.rows)), widths[-1])
    rows = 128 if tokens >= tuning.GEMM_WIDE_FROM else 64
    sums_bytes = tokens * (rows + 4) * 4
    weights = [linear.weight for linear in p.linears]
    shape = {"TOKENS": tokens, "ROWS": rows, "GATED": p.gated, "ACTIVATION": p.activation}

    operands: dict[str, Argument]
    if hopper:
        stage_bytes = (rows + tokens) * _DEPTH * 2
        stages = (tuning.GEMM_RING_BYTES if tokens < 128 else 200 * 1024) // stage_bytes
        threads, shared = 2 * rows + 32, stages * stage_bytes + 1024
        variant = kernel(
            "gemm_hopper",
            shared_bytes=shared,
            carveout=100,
            THREADS=threads,
            STAGES=stages,
            **shape,
        )
        operands = {"x": TensorMap(op.x, k, tokens)}
        for i in range(3):
            operands[f"w{i}"] = TensorMap(weights[i % len(weights)], k, rows // 2, early=True)
    else:
        stage_bytes = (rows + tokens) * (_DEPTH * 2 + 16)
        threads, stages = 128, max(2, min(4, 80 * 1024 // stage_bytes))
        variant = kernel(
            "gemm_portable",
            shared_bytes=max(stages * stage_bytes, sums_bytes),
            carveout=100,
            THREADS=threads,
            STAGES=stages,
            ALIGNED=k % 8 == 0,
            **shape,
        )
        operands = {"x": read(op.x)}
        operands |= {f"w{i}": read([*weights, None, None][i]) for i in range(3)}

    row_tiles = -(-p.sizes[0] // (rows // 2)) if p.gated else sum(-(-n // rows) for n in p.sizes)
    token_tiles = ceil_div(t.x.rows, tokens)
    blocks = int(device.multiprocessors * (tuning.GEMM_BLOCKS_PER_SM if tokens < 128 else 1))
    wanted = blocks // row_tiles // maximum(1, token_tiles)
    splits = maximum(1, minimum(wanted, min(8, k // (4 * _DEPTH))))
    split = context.most(splits) > 1
    partials = f"@partials{group.anchor}"
    arguments = {
        **operands,
        **p.ending_arguments(early=False),
        "partials": write(partials if split else None),
        "counters": update("@arrivals" if split else None),
        **context.count(t.x.rows),
        "k": Scalar(k),
        **{f"n{i}": Scalar(size) for i, size in enumerate(p.sizes)},
        "wide_output": Scalar(int(op.dtype == "float32")),
    }
    reason = (
        f"tiles of {rows} weight rows by {tokens} tokens on {'wgmma' if hopper else 'mma.sync'}"
    )
    return Launch(
        variant,
        (token_tiles, row_tiles, splits),
        (threads, 1, 1),
        arguments,
        reason + ("; K is split to fill the GPU" if split else ""),
        scratch={partials: blocks * rows * tokens * 4} if split else {},
        counters={"@arrivals": 4 * blocks} if split else {},
    )
