"""Runs every row beside its peer, and writes the tables and the plot of docs/performance.md.

python -m benchmarks            # all groups, and then the page
python -m benchmarks affine     # some groups, printed only
"""

import argparse
import gc
from collections.abc import Iterator
from importlib import import_module

import torch

from benchmarks import report
from benchmarks.report import Row

GROUPS = (
    "models",
    "paged_attention",
    "affine",
    "grouped_gemm",
    "vision_attention",
    "vision_tower",
    "startup",
)


def run(group: str) -> Iterator[Row]:
    for row in import_module(f"benchmarks.{group}").rows():
        print(report.line(row), flush=True)
        yield row
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    chosen = parser.parse_args().groups
    if unknown := set(chosen) - set(GROUPS):
        parser.error(f"{min(unknown)} is none of {', '.join(GROUPS)}")
    rows = [row for group in chosen or GROUPS for row in run(group)]
    if not chosen:
        from benchmarks.clock import machine

        report.write(rows, machine())


if __name__ == "__main__":
    main()
