"""Which graphs can be planned so that a token's results do not depend on the other tokens.

Such a plan sums in one order at every token count. Products run as tiles whose splits of K follow
from the matrices alone, attention never splits, recurrent layers work in tiles at fixed positions,
and a fusion that only some steps allow is made only if it rounds alike.
"""

from collections.abc import Iterable

from mir_graph.errors import GraphError
from mir_graph.graph.op import Op
from mir_graph.ops.projection import Projection

# The first two lines' lowerings heed the option. The others treat each row alike in any case.
_KINDS = frozenset(
    (
        *("linear", "experts", "paged_attention", "batched_attention", "sample"),
        *("gated_delta", "mamba2"),
        *("rms_norm", "layer_norm", "rope", "route", "embedding", "kv_store", "kv_scatter"),
        *("add", "multiply", "gated_activation", "gelu", "soft_cap"),
        *("slice", "concat", "take_columns", "begin_step", "seen_tokens", "log_probs"),
        *("recurrent_spans", "draft_rows", "accept_drafts", "look_up_drafts"),
    )
)


def check_invariance(ops: Iterable[Op]) -> None:
    rounding = "a product that rounds x to FP8"
    kinds = {
        rounding if isinstance(op, Projection) and op.encoding == "w8a8" else op.kind for op in ops
    }
    if others := sorted(kinds - _KINDS):
        raise GraphError(
            f"invariant=True cannot be kept by {', '.join(others)}, whose results may depend on "
            "the batch or on how a prompt is cut: leave it out"
        )
