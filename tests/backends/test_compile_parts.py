"""The checks of compiling.py, on the kernels that leave parts and that add them up."""

import pytest

import mir_graph as mg
from tests.backends.compiling import check_kernels
from tests.ops.test_parts import branch_graph, product_graph, routes_graph
from tests.runtime.test_wide_steps import plan_of, request_in


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_they_compile_without_spills_and_take_the_planned_arguments(card, tmp_path):
    cases = product_graph("bf16", 8192, 128), branch_graph(), routes_graph(1003)
    regimes = [r for case, *_ in cases for r in mg.plan(case.graph, device=card).regimes]
    request = request_in(tmp_path, "head_norms")
    regimes += [plan_of(request, graph, card).regimes[-2] for graph in ("decode", "chunks")]
    launches = [launch for regime in regimes for launch in regime.launches if launch]
    wanted = {"PARTS", "INPUT_PARTS", "LEAVES_PARTS"}
    found = {
        launch.kernel: launch
        for launch in launches
        if any(name in wanted and value for name, value in launch.kernel.constants)
    }
    assert {variant.name for variant in found} >= {"gemm_packed", "paged_attention", "rms_norm"}
    check_kernels(found, card)
