"""The fusions, in the order that they are tried."""

from mir_graph.planner.fusions import around_branches, around_heads, around_parts, around_products
from mir_graph.planner.fusions.proposal import Fusion

# These do not ask how many tokens a regime has, so they are tried once for all.
IN_EVERY_REGIME: tuple[Fusion, ...] = (
    around_products.shared_input,
    around_products.gating,
    around_products.ungated_activation,
    around_products.residual,
    around_heads.rotate_and_store,
)
FUSIONS: tuple[Fusion, ...] = (
    *IN_EVERY_REGIME,
    around_heads.store_from_projection,
    around_heads.store_in_attention,
    around_heads.slice_in_heads,
    around_heads.gate_in_attention,
    around_branches.add_after_norm,
    around_branches.scalar_after_add,
    around_products.norm_in_projection,
    around_products.norm_in_rounding,
    around_products.route_in_experts,
    around_branches.branch_in_projection,
    around_branches.norm_after_add,
    around_branches.norm_of_other_term,
    # Last, since no other takes a group that has phases.
    around_parts.parts_in_norm,
    around_parts.parts_in_heads,
)
