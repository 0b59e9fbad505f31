"""Kernel choice: from a group of ops, its shapes and the device, to launches."""

from collections.abc import Callable

from mir_graph.planner.context import Context, Group
from mir_graph.planner.kernels import attention, heads, products, rowwise, step, vision
from mir_graph.planner.launch import Launch

# By the kind of a group's anchor. Launches come in the order that they run.
CHOOSERS: dict[str, Callable[[Context, Group], list[Launch]]] = {
    "linear": products.linear,
    "experts": products.experts,
    "route": rowwise.route,
    "grouped_gemm": products.grouped_gemm,
    "paged_attention": attention.choose,
    "batched_attention": attention.choose,
    "rms_norm": rowwise.rms_norm,
    "add": rowwise.elementwise,
    "gated_activation": rowwise.elementwise,
    "embedding": rowwise.embedding,
    "rope": heads.rope,
    "kv_store": rowwise.kv_store,
    "kv_scatter": rowwise.kv_store,
    "custom": rowwise.custom,
    "begin_step": step.begin_step,
    "seen_tokens": step.seen_tokens,
    "sample": step.sample,
    "vision_attention": vision.attention,
    "spatial_rope": vision.spatial_rope,
    "layer_norm": vision.layer_norm,
    "gelu": vision.unary,
    "merge_rows": vision.unary,
    "weighted_rows": vision.weighted_rows,
}
