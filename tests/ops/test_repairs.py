"""Each repair for HTP gives the right result, and without it HTP is wrong, fails or crashes.

That is shown in each release that the repair names, or in the newest if the case is slow.
tests/unit/test_passes.py has the repairs that are checked by structure.
"""

import math
import os
from unittest import mock

import numpy as np
import pytest
from support import graphs
from support.extensions import switch_off
from support.numbers import TOLERANCE, nmse

from ggml_npu import Builder, NpuError
from ggml_npu.htp import registry

TARGETS = {"2.47": "htp", "2.51": "htp-newest"}


def normal(*shape, dtype="f2"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def integers(*shape):
    return np.random.default_rng(1).integers(-(2**31), 2**31, shape, "i4")


def top_k(g, x, count):
    results = [g.tensor((*x.shape[:-1], count), dtype) for dtype in (x.dtype, "i4")]
    return g.multi_op("TopK", [x], results, k=count)[1]


def rms_norm(g, x, *constants):
    rows = [g.weight(np.full(x.shape[3], value, "f2")) for value in constants]
    return g.op("RmsNorm", [x, *rows], epsilon=1e-6, axes=[3])


def running_sums(g, x):
    """As a recurrent layer takes them of its gates."""
    sums = g.linear(g.reshape(g.mul(x, 2.0), (-1, 32)), g.weight(np.tri(32, dtype="f2")))
    return g.mul(g.reshape(sums, x.shape), 0.5)


def normed(x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True))


def bordered(g, x):
    wider = g.concat([x, g.weight(np.zeros((2, 3, 11, 2), "i4"))], 3)
    return g.concat([wider, g.weight(np.zeros((2, 3, 2, 8), "i4"))], 2)


def column_by_row(g, x, weight):
    x, weight = (g.reshape(g.cast(each, "f2"), (-1, 1)) for each in (x, weight))
    return g.cast(g.reshape(g.linear(x, weight), (1, 1, 1, -1)), "f4")


# "repair: variant": the inputs, the public builder's calls, and the same in NumPy.
BUILT = {
    "compose_long_softmax": (
        lambda: [np.random.default_rng(0).uniform(-1, 1, (1, 650_000)).astype("f2")],
        lambda g, x: g.softmax(x),
        lambda x: (np.exp(x) / np.exp(x).sum()).astype("f2"),
    ),
    "accumulate_by_products": (
        lambda: [abs(normal(2, 1500))],
        lambda g, x: g.op("CumulativeSum", [x], axis=1, exclusive=False, reverse=False),
        lambda x: x.cumsum(1),
    ),
    "multiply_parts_of_rows_as_matrices": (
        lambda: [normal(1, 2, 32, 1)],
        running_sums,
        lambda x: x.cumsum(2),
    ),
    "give_norms_a_bias": (lambda: [normal(1, 1, 4, 64)], lambda g, x: rms_norm(g, x, 1), normed),
    "bound_exponents: low": (
        lambda: [np.float16([-30, -150, -1000, -30000, 0])],
        lambda g, x: g.op("ElementWiseExp", [x]),
        np.exp,
    ),
    "bound_exponents: high": (
        lambda: [np.float32([11, 12, 100])],
        lambda g, x: g.op("ElementWiseExp", [x]),
        lambda x: np.minimum(np.exp(x), 65504),
    ),
    "scale_extreme_divisors: large": (
        lambda: [np.float32([9000]), np.float32([17000, -22000, 60000])],
        lambda g, a, b: g.div(a, b),
        np.divide,
    ),
    "scale_extreme_divisors: tiny": (
        lambda: [np.float16([0.001]), np.float16([3, -5, 100]) * 2**-24],
        lambda g, a, b: g.div(a, b),
        np.divide,
    ),
    "tile_outer_products": (
        lambda: list(normal(2, 1, 1, 2, 16)),
        lambda g, a, b: g.mul(g.reshape(a, (1, 2, 16, 1)), g.reshape(b, (1, 2, 1, 16))),
        lambda a, b: a.reshape(2, 16, 1) * b.reshape(2, 1, 16),
    ),
    "tile_selected_integers": (
        lambda: [normal(8, 40), integers(8, 40), integers(1)],
        lambda g, x, a, b: g.op(
            "ElementWiseSelect", [g.binary("ElementWiseGreater", x, 0, bool), a, b], dtype="i4"
        ),
        lambda x, a, b: np.where(x > 0, a, b),
    ),
    "order_finite_numbers: TopK": (
        lambda: [np.float32([[1, -np.inf, 3, np.inf, 2]])],
        lambda g, x: top_k(g, x, 5),
        lambda x: np.argsort(-x),
    ),
    "order_finite_numbers: Argmax": (
        lambda: [np.float32([[1, -np.inf, 3, np.inf, 2]])],
        lambda g, x: g.op("Argmax", [x], [1], "i4", axis=1, keep_dims=False),
        lambda x: x.argmax(1),
    ),
    "ask_long_rows_for_more": (
        lambda: [np.float16([np.arange(-65_000, 1000).clip(0)])],
        lambda g, x: top_k(g, x, 3),
        lambda x: np.argsort(-x)[:, :3],
    ),
    "norm_rows_on_one_axis": (
        lambda: [normal(1, 12, 15, 128) * normal(1, 12, 15, 1)],
        lambda g, x: rms_norm(g, x, 1, 0),
        normed,
    ),
    "lengthen_short_integer_rows": (
        lambda: [integers(32, 8), np.arange(31, -1, -1, "i4")],
        lambda g, x, rows: g.gather(x, rows),
        lambda x, rows: x[rows],
    ),
    "gather_long_rows_in_pieces": (
        lambda: [normal(3, 1 << 20), np.int32([2, 0, 1, 2, 1])],
        lambda g, x, rows: g.gather(x, rows),
        lambda x, rows: x[rows],
    ),
    "compute_constant_borders: around integers": (
        lambda: [integers(2, 3, 11, 6)],
        bordered,
        lambda x: np.pad(x, [(0, 0), (0, 0), (0, 2), (0, 2)]),
    ),
    "compute_constant_borders: after a slice": (
        lambda: [normal(8, 512)],
        lambda g, x: g.concat([g.slice(x, 1, 64, 128), g.weight(np.full((8, 1), -7, "f2"))], 1),
        lambda x: np.insert(x[:, 64:128], 64, -7, 1),
    ),
    "compute_constant_borders: before a slice": (
        lambda: [normal(8, 512)],
        lambda g, x: g.concat([g.weight(np.full((8, 1), -7, "f2")), g.slice(x, 1, 64, 128)], 1),
        lambda x: np.insert(x[:, 64:128], 0, -7, 1),
    ),
    "stack_rows_in_blocks: Concat": (
        lambda: [normal(1, 1, 128, 4224), *normal(2, 1, 1, 64, 4224)[::-1]],
        lambda g, x, a, b: g.add(x, g.concat([a, b], 2)),
        lambda x, a, b: x + np.concatenate([a, b], 2),
    ),
    "stack_rows_in_blocks: Tile": (
        lambda: [normal(1, 1, 128, 4224), normal(1, 1, 32, 4224)],
        lambda g, x, a: g.add(x, g.tile(a, x.shape)),
        lambda x, a: x + np.tile(a, (4, 1)),
    ),
    "multiply_lone_channels_by_element": (
        lambda: [normal(1, 1, 1, 13, dtype="f4"), normal(1, 1, 1, 3, dtype="f4")],
        column_by_row,
        np.outer,
    ),
    "copy_large_inputs_in_tiles": (lambda: [normal(2100, 2048)], lambda g, x: x, lambda x: x),
}


def volumes(g):
    kernel, x = g.x(1, 1, 1, 1101 * 4), g.x(16, 32, 2, 1101 * 2)
    return g.conv_3d_direct(kernel, x, 1, 1, 1, 0, 0, 0, 1, 1, 1, 1101, 2, 4)


def half_of_a_cache(g):
    return g.neg(g.view_3d(g.x(576, 2048, 4, type="F16"), 576, 1024, 4, 1152, 1152 * 2048, 0))


# Repairs of ports and lowerings, as ggml graphs.
LOWERED = {
    "fold_ragged_rows": lambda g: g.neg(g.x(2112, 1025)),
    "fold_long_axes": lambda g: g.neg(g.x(2100 * 2048, type="F16")),
    "fold_long_batches": volumes,
    "move_batches_inwards": lambda g: g.add(g.x(4096, 32, 1, 2), g.x(4096, 32, 1, 2)),
    "keep_lone_rows_apart": lambda g: g.out_prod(g.x(256, 16), g.x(1, 16, 2)),
    "slice_large_inputs_by_rows": half_of_a_cache,
    "widen_halves_on_host": lambda g: g.cpy(g.x(256, 4, type="F16"), g.x(256, 4, type="BF16")),
}
EXACT = {"widen_halves_on_host"}
SLOW = {
    *("compose_long_softmax", "fold_long_axes", "fold_long_batches"),
    *("move_batches_inwards", "slice_large_inputs_by_rows"),
}


def in_its_releases(cases):
    pairs = []
    for case in cases:
        releases = registry.REPAIRS[name_of(case)].releases
        pairs += [(case, TARGETS[each]) for each in (releases[-1:] if case in SLOW else releases)]
    return pytest.mark.parametrize(("case", "target"), pairs)


def name_of(case):
    return case.partition(":")[0]


def error(actual, expected):
    """Integers are right or wrong."""
    if actual.dtype.kind == "i":
        return 0 if np.array_equal(actual.ravel(), expected.ravel()) else math.inf
    return nmse(actual.ravel(), expected.ravel()) if np.isfinite(actual).all() else math.inf


@in_its_releases(BUILT)
def test_a_rule(ggml_host, case):
    def run(without):
        make, build, formula = BUILT[case]
        g, arrays = Builder(), make()
        result = build(g, *(g.input(x.shape, x.dtype) for x in arrays))
        with mock.patch.dict(registry.REPAIRS):
            registry.REPAIRS.pop(without, None)
            model = g.build(result)
        with model:
            actual = model.infer(*arrays)["output"]
        return error(actual, formula(*(x.astype(x.dtype.kind + "8") for x in arrays)))

    assert ggml_host(run, None) <= TOLERANCE["htp"]
    try:
        assert ggml_host(run, name_of(case)) > TOLERANCE["htp"]
    except NpuError as failure:
        assert "graphFinalize failed" in str(failure)


@in_its_releases(LOWERED)
def test_a_helper(ggml_host, start, target, tmp_path, case):
    def run(site=None):
        if site:
            os.environ["PYTHONPATH"] += f":{site}"
        result = graphs.compare(LOWERED[case], stands_in=bool(site))
        if result.counts["cpu_splits"]:
            raise graphs.Failed
        return result.counts["dispatches"], error(result.actual[0], result.expected[0])

    allowed = 0 if case in EXACT else TOLERANCE["htp"]
    dispatches, found = ggml_host(run)
    assert dispatches == 1
    assert found <= allowed

    switch_off(tmp_path / "site", case)
    host = start(target)
    try:
        dispatches, found = host(run, tmp_path / "site")
    except graphs.Failed:
        assert "graphFinalize failed" in host.stderr
    except AssertionError:
        assert host.process.returncode < 0  # HTP wrote beyond the result's end
    else:
        assert dispatches == 1
        assert found > allowed
