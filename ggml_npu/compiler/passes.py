"""The compiler's order of work on a lowered graph."""

from collections.abc import Callable

from ggml_npu.htp.registry import repair
from ggml_npu.ir.graph import Graph
from ggml_npu.passes.fusions import fold_gains, merge_products
from ggml_npu.passes.rewrite import rewrite
from ggml_npu.qnn.builder import Builder


def fuse(g: Builder, graph: Graph) -> Graph:
    return rewrite(g, graph, (fold_gains, merge_products))


def repair_values(g: Builder, graph: Graph) -> Graph:
    return repair(g, graph, "values")


def repair_layouts(g: Builder, graph: Graph) -> Graph:
    return repair(g, graph, "layout")


def copy_in_tiles(g: Builder, graph: Graph) -> Graph:
    return repair(g, graph, "copies")


PASSES = (fuse, repair_values, repair_layouts, copy_in_tiles)


def run_passes(
    g: Builder, graph: Graph, after: Callable[[str, Graph], None] = lambda *_: None
) -> Graph:
    """`g` holds the constants that graphs share. `after` gets each pass's name and result."""
    for each in PASSES:
        graph = each(g, graph)
        after(each.__name__, graph)
    return graph
