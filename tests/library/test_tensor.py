import copy
import ctypes as c
import gc
import math
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.graphs import Graph, bindings

from ggml_npu import Tensor
from ggml_npu.library.tensors.dtypes import ALL, EXTRA

PROPERTY = settings(max_examples=300, deadline=None, derandomize=True, database=None)
SHAPES = st.lists(st.sampled_from([1, 2, 2, 3, 4, 4, 6, 6, 0]), max_size=4).map(tuple)


def noise(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    data = np.random.default_rng(size).integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return data.view(dtype).reshape(shape)


def factors(draw, length):
    first = draw(st.sampled_from([n for n in range(1, max(length, 2) + 1) if length % n == 0]))
    return draw(st.permutations([first, length // first, *draw(st.sampled_from([(), (1,)]))]))


def step(draw, tensor, array):
    """One view operation on the tensor, and NumPy's on the array."""
    if not array.ndim:
        return tensor.permute([]), array
    shape, dims = array.shape, st.integers(0, array.ndim - 1)
    match draw(st.sampled_from(["slice", "merge", "merge", "split", "permute"])):
        case "slice":
            cuts = []
            for dim in draw(st.lists(dims, min_size=1, max_size=2)):
                start = draw(st.integers(0, array.shape[dim] // 2))
                stop = array.shape[dim] - draw(st.integers(0, (array.shape[dim] - start + 1) // 3))
                cuts.append((dim - draw(st.sampled_from([0, array.ndim])), start, stop - start))
                array = array[(slice(None),) * dim + (slice(start, stop),)]
            return tensor.slice(*cuts[0]) if len(cuts) == 1 else tensor.slice(cuts), array
        case "merge":
            first, last = sorted([draw(dims), draw(dims)])
            lengths = (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
            merged = array.reshape(lengths)
            if not array.size or np.shares_memory(merged, array):
                return tensor.dim_merge(first, last), merged
            with pytest.raises(ValueError, match="without a copy"):  # just when NumPy copies
                tensor.dim_merge(first, last)
            return tensor, array
        case "split":
            dim = draw(dims)
            sizes = factors(draw, shape[dim])
            split = array.reshape(*shape[:dim], *sizes, *shape[dim + 1 :])
            return tensor.dim_split(dim, sizes), split
    order = draw(st.permutations(range(array.ndim)))
    return tensor.permute(order), array.transpose(order)


def chain(draw, tensor, array):
    for _ in range(draw(st.integers(0, 6))):
        tensor, array = step(draw, tensor, array)
    return tensor, array


@PROPERTY
@given(st.data(), SHAPES, st.sampled_from(ALL), st.booleans())
def test_chains_of_views_equal_numpys(data, shape, dtype, backwards):
    base = noise(shape, dtype)
    start = np.flip(base) if backwards and shape else base
    tensor, array = chain(data.draw, Tensor.from_numpy(start), start)
    assert (tensor.shape, tensor.ndim, tensor.dtype) == (array.shape, array.ndim, dtype)
    assert (tensor.nbytes, tensor.is_contiguous) == (array.nbytes, array.flags.c_contiguous)
    assert tensor.numpy().tobytes() == array.tobytes()
    if array.size:
        assert tensor.numpy().ctypes.data == array.ctypes.data  # nothing was copied
        assert tensor.data_offset == array.ctypes.data - base.ctypes.data
        for length, ours, theirs in zip(array.shape, tensor.strides, array.strides, strict=True):
            assert length == 1 or ours * dtype.itemsize == theirs


@PROPERTY
@given(st.data(), SHAPES, st.sampled_from(ALL), st.booleans())
def test_copies_between_any_layouts_equal_numpys(data, shape, dtype, overlapping):
    size = math.prod(shape)
    expected = noise((3 * size + 4,), dtype)
    whole = Tensor.weight(expected)
    target = whole.slice(0, 2, size).dim_split(0, shape or (1,))
    target, place = chain(data.draw, target, expected[2 : 2 + size].reshape(target.shape))

    # The source has the target's shape, and its own offset, step and order of axes.
    start, gap = data.draw(st.integers(0, 4)), data.draw(st.integers(1, 3))
    order = data.draw(st.permutations(range(place.ndim)))
    lengths, back = [place.shape[axis] for axis in order], np.argsort(order)
    other = whole if overlapping else Tensor.weight(expected)
    source = other.slice(0, start, gap * place.size).dim_split(0, [place.size, gap]).slice(1, 0, 1)
    source = source.dim_merge(0, 1).dim_split(0, lengths).permute(back)
    place[...] = expected[start::gap][: place.size].reshape(lengths).transpose(back).copy()

    target.copy_from(source)
    assert whole.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ALL, ids=str)
@pytest.mark.quick
def test_every_type_crosses_without_a_copy(dtype, tmp_path):
    values = np.arange(6).reshape(2, 3)
    values = (values * (1 - 2j) if "complex" in dtype.name else values).astype(dtype)
    tensor = Tensor.weight(values).permute([1, 0])
    assert not np.shares_memory(tensor.numpy(), values)
    views = [np.asarray(tensor), Tensor.from_dlpack(tensor).numpy()]
    for view in views if dtype in EXTRA else [*views, np.from_dlpack(tensor)]:
        assert view.dtype == dtype and np.shares_memory(view, tensor.numpy())
        assert_array_equal(view, values.T)
    tensor.debug(tmp_path / "t.npy")
    assert_array_equal(np.load(tmp_path / "t.npy"), values.T.astype(np.complex128))


@pytest.mark.parametrize(
    ("dtype", "label"),
    [
        (ml_dtypes.bfloat16, [4, 16]),
        (ml_dtypes.float8_e4m3fn, [10, 8]),
        (np.float32, [2, 32]),
        (ml_dtypes.complex32, [5, 32]),
        (ml_dtypes.bcomplex32, [18, 32]),
    ],
)
def test_dlpack_labels_the_type(dtype, label):
    capsule = Tensor.buffer([2], dtype).__dlpack__()
    read = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
    assert list(c.string_at(read(capsule, b"dltensor") + 20, 2)) == label


@pytest.mark.parametrize("name", ["complex32", "bcomplex32"])
def test_half_precision_complex_numbers(name, capsys):
    tensor = Tensor.buffer([2], name)
    tensor.copy_from(np.array([1.5 - 2j, 0.25j]).astype(name))
    assert (tensor.dtype.name, tensor.nbytes) == (name, 8)
    pickle.loads(pickle.dumps(tensor)).debug()
    assert capsys.readouterr().out.endswith("\n[1.5-2.j   0. +0.25j]\n")
    for other in {"complex32", "bcomplex32", "complex64"} - {name}:
        with pytest.raises(TypeError, match=f"cannot copy {other} into {name}"):
            tensor.copy_from(np.zeros(2, other))


def test_views_keep_their_storage_alive_and_no_longer():
    array = np.arange(6.0)
    alive = weakref.ref(array)
    view = np.from_dlpack(Tensor.from_numpy(array).slice(0, 2, 2))
    del array
    gc.collect()
    assert alive() is not None and view.tolist() == [2, 3]
    del view
    assert alive() is None


def test_describes_itself_and_can_be_copied(capsys):
    tensor = Tensor.buffer([2, 3], "i2").slice(1, 1, 2)
    assert (tensor.device, tensor.device_id, tensor.is_shared) == ("host", 0, False)
    tensor.debug()
    assert capsys.readouterr().out == (
        "Tensor(shape=(2, 2), strides=(3, 1), dtype=int16, data_offset=2, device='host')\n"
        "[[0 0]\n [0 0]]\n"
    )
    for twin in copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)):
        twin.slice(0, 0, 1).copy_from(np.int16([[1, 2]]))
        assert twin.numpy().tolist() == [[1, 2], [0, 0]] and not tensor.numpy().any()


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda t: t.slice(2, 0, 1), IndexError, "no dim 2"),
        (lambda t: t.slice(1, 2, 2), IndexError, "do not fit"),
        (lambda t: t.slice(1, -1, 1), IndexError, "do not fit"),
        (lambda t: t.slice(1, 1), TypeError, "a dim, a start and a length"),
        (lambda t: t.slice([0, 0, 1]), TypeError, "a dim, a start and a length"),
        (lambda t: t.dim_merge(1, 0), ValueError, "comes after"),
        (lambda t: t.dim_split(1, [2, 2]), ValueError, "cannot split"),
        (lambda t: t.dim_split(1, [-1, -3]), ValueError, "cannot split"),
        (lambda t: t.permute([0, 0]), ValueError, "each of 2 dims once"),
        (lambda t: t.copy_from(np.zeros(3, "f4")), ValueError, "shape"),
        (lambda t: t.copy_from(np.zeros((2, 3))), TypeError, "float64 into float32"),
        (lambda t: Tensor.from_numpy(np.broadcast_to(t, t.shape)).copy_from(t), ValueError, "read"),
        (lambda t: Tensor.buffer([-1], "f4"), ValueError, "negative"),
        (lambda t: Tensor.buffer([1], "U3"), TypeError, "cannot hold"),
        (lambda t: Tensor.buffer([1], "f4", "tpu"), ValueError, "no device 'tpu'"),
        (lambda t: Tensor.from_dlpack([1]), TypeError, "DLPack"),
    ],
)
@pytest.mark.quick
def test_mistakes(action, error, words):
    with pytest.raises(error, match=words):
        action(Tensor.buffer([2, 3], "f4"))


def cross_to_ggml():
    ggml, values = bindings(), np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = Tensor.weight(values)
    owning, bare = (ggml.ggml_init(ggml.ggml_init_params(1 << 18, None, no)) for no in (0, 1))

    shared, copied = tensor.permute([1, 0]).to_ggml(bare), tensor.permute([1, 0]).to_ggml(owning)
    total = ggml.ggml_add(owning, ggml.ggml_cont(owning, shared), copied)
    graph = ggml.ggml_new_graph(owning)
    ggml.ggml_build_forward_expand(graph, total)
    tensor.copy_from(10 * values)
    ggml.ggml_graph_compute_with_ctx(owning, graph, 1)
    assert_array_equal(Tensor.from_ggml(total), 11 * values.T)
    view = Tensor.from_ggml(ggml.ggml_transpose(owning, total))
    assert view.strides == (1, 2) and view.numpy().ctypes.data == total.contents.data

    for dtype in ("f2", ml_dtypes.bfloat16, "f8", "i1", "i2", "i4", "i8"):
        there = Tensor.weight(values.astype(dtype)).to_ggml(owning)
        assert ggml.ggml_type_size(there.contents.type) == np.dtype(dtype).itemsize
        assert_array_equal(Tensor.from_ggml(there).numpy(), values.astype(dtype), strict=True)
    with Graph(lambda g: g.add(g.array(values), g.array(values))) as on_qnn:
        on_qnn.run()
        assert_array_equal(Tensor.from_ggml(on_qnn.outputs[0]), 2 * values)

    with pytest.raises(TypeError, match="q4_0 is stored in blocks"):
        Tensor.from_ggml(ggml.ggml_new_tensor_1d(owning, 2, 32))
    with pytest.raises(ValueError, match="no memory yet"):
        Tensor.from_ggml(ggml.ggml_new_tensor_1d(bare, 0, 32))
    with pytest.raises(TypeError, match="ggml has no complex64"):
        Tensor.buffer([1], "c8").to_ggml(owning)
    with pytest.raises(MemoryError, match="ggml context has"):
        Tensor.buffer([1 << 18], "f4").to_ggml(owning)


def test_crosses_to_and_from_ggml(start):
    start()(cross_to_ggml)
