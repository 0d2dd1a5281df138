"""`Model` on QNN context binaries, and the commands `inspect` and `infer`."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from support import standin
from support.graphs import counted
from support.numbers import nmse
from support.places import qnn_folder, target_settings
from support.process import Host

from ggml_npu import Builder, Model, NpuError, Quantization, Tensor

pytestmark = pytest.mark.xdist_group("compiled models")
SHAPE = (2, 2, 4, 8)
A, B = np.arange(256, dtype=np.int32).reshape(2, *SHAPE) ** 2


def arithmetic(shape=SHAPE):
    """Integers, which every device computes exactly."""
    g = Builder()
    a, b = g.input(shape, "i4", "a"), g.input(shape, "i4", "b")
    return g.compile({"sum": g.add(a, b), "difference": g.sub(a, b)})


def expected(a=A, b=B):
    return {"sum": a + b, "difference": a - b}


def two_graphs():
    from ggml_npu.ir.graph import Value
    from ggml_npu.library import native
    from ggml_npu.qnn import builder

    device, graphs = native.start(None), {}
    for name, number in ("one", 1), ("ten", 10):
        g = builder.Builder(device.target)
        x = Value(SHAPE, np.dtype("i4"), name=f"x_{name}")
        graphs[name] = g.finish([g.add(x, number)])
    return device.compile(graphs)


@pytest.fixture(scope="module", params=["cpu", "htp"])
def loaded(request):
    """Calls `function(model, binary)` in a host, then checks that the model still works."""
    host = Host(**target_settings(request.param))
    binary = host(arithmetic)

    def run(function):
        with Model.load(binary) as model:
            function(model, binary)
            results, counts = counted(lambda: model.infer(A, B))
            assert_equal(results, expected())
            assert counts["dispatches"] == 1

    yield lambda function: host(run, function)
    assert (host.close(), host.stdout) == (0, "")


@pytest.mark.quick
def test_takes_arrays_and_tensors_in_any_layout_by_name_or_position(loaded):
    @loaded
    def _(model, binary):
        odd = np.frombuffer(b"\0" + A.tobytes(), np.int32, offset=1).reshape(SHAPE)
        first = model.infer(b=B, a=A)
        for a in (np.asfortranarray(A), np.flip(A), np.broadcast_to(A[0, 0], SHAPE), odd):
            assert_equal(model.infer(a, b=B), expected(a))
        turned = Tensor.weight(B, model.device).permute([1, 0, 2, 3])
        assert_equal(model.infer({"b": turned, "a": B}), expected(B, B.swapaxes(0, 1)))
        assert_equal(first, expected())  # later runs left it alone


def test_out_avoids_the_copy_and_may_overlap_an_input(loaded):
    @loaded
    def _(model, binary):
        out = [np.empty_like(A), np.empty_like(A)]
        assert counted(lambda: model.infer(A, B))[1]["bytes_copied"] == 2 * A.nbytes
        results, counts = counted(lambda: model.infer(A, B, out=out))
        assert counts["bytes_copied"] == 0 and results["sum"] is out[0]
        assert_equal(results, expected())

        a, strided = A.copy(), np.zeros((*SHAPE, 2), np.int32)
        model.infer(a, B, out={"sum": a, "difference": strided[..., 1]})
        assert_equal([a, strided[..., 1], strided[..., 0]], [A + B, A - B, 0 * A])
        pair = np.concatenate([A, A])
        model.infer(pair[:2], B, out={"difference": pair[1:3]})
        assert_array_equal(pair[1:3], A - B)


def test_mistakes_are_named_and_leave_the_model_usable(loaded):
    @loaded
    def _(model, binary):
        free = np.empty_like(A)
        for action, error, words in [
            (lambda: model.infer(A), ValueError, "missing 'b'"),
            (lambda: model.infer(A, B, A), ValueError, "got 3 inputs"),
            (lambda: model.infer(A, c=B), ValueError, "no input 'c'. It has 'a', 'b'"),
            (lambda: model.infer(A, B, a=A), ValueError, "'a' is given twice"),
            (lambda: model.infer(A, B[0]), ValueError, r"\(2, 2, 4, 8\), not \(2, 4, 8\)"),
            (lambda: model.infer(A, B.astype("f4")), TypeError, "'b' is int32, not float32"),
            (lambda: model.infer(A, B.astype(">i4")), TypeError, "'b' is int32, not >i4"),
            (lambda: model.infer(A, B.tolist()), TypeError, "not a list"),
            (lambda: model.infer(A, B, out={"z": free}), ValueError, "no output 'z'"),
            (lambda: model.infer(A, B, out=free[:1]), ValueError, "'sum' has the shape"),
            (lambda: model.infer(A, B, out=[free, free]), ValueError, "same memory"),
            (lambda: model.infer(A, B, out=np.broadcast_to(free, SHAPE)), ValueError, "read-only"),
            (lambda: Model.load(binary, graph="z"), ValueError, "no graph 'z'"),
            (lambda: Model.load(binary, layout="CHW"), ValueError, "NCHW or NHWC"),
            (lambda: Model.load(binary, device_id=1), ValueError, "only device 0"),
            (lambda: Model.load("/no/such"), NpuError, "cannot load /no/such: No such file"),
            (lambda: Model.load(b""), NpuError, "empty"),
            (lambda: Model.load(b"text" * 999), NpuError, "not a whole QNN context binary"),
            (lambda: Model.load(3), TypeError, "path or from bytes"),
        ]:
            with pytest.raises(error, match=words):
                action()
        for length in [*range(1, len(binary), 97), len(binary) - 1]:
            with pytest.raises(NpuError, match="cut short"):
                Model.load(binary[:length])
        with Model.load(memoryview(binary)) as other:
            pass
        for action in (lambda: other.infer(A, B), other.__enter__, lambda: other.select("graph")):
            with pytest.raises(NpuError, match="closed"):
                action()
        other.close()


def test_layouts_name_the_axes(loaded):
    @loaded
    def _(model, binary):
        assert (model.inputs[0].layout, model.inputs[0].height) == ("ND", None)
        with Model.load(binary, layout={"a": "NCHW", "sum": "NHWC"}) as told:
            specs = told.inputs[0], told.outputs[0]
        assert [(s.batch, s.channel, s.height, s.width) for s in specs] == [SHAPE, (2, 8, 2, 4)]


def test_threads_share_a_model_and_one_may_close_it(loaded):
    @loaded
    def _(model, binary):
        shared = Model.load(binary)

        def run(number):
            if number == 150:
                shared.close()
            try:
                assert_equal(shared.infer(A + number, B), expected(A + number))
            except NpuError as error:
                return str(error)

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(run, range(100))) == {None}
            outcomes = set(pool.map(run, range(100, 200)))
        assert outcomes - {None} == {"the model is closed. Load it again."}


def test_five_axes(loaded):
    @loaded
    def _(*_):
        a, b = (x.reshape(2, 2, 2, 2, 8) for x in (A, B))
        out = np.empty(a.shape, np.int32, order="F")
        with Model.load(arithmetic(a.shape)) as model:
            assert_equal(model.infer(np.flip(a), b, out=out), expected(np.flip(a), b))
        assert_array_equal(out, np.flip(a) + b)


def test_several_graphs(start, target, cli, tmp_path):
    def run():
        (tmp_path / "two.bin").write_bytes(two_graphs())
        with Model.load(tmp_path / "two.bin", graph="ten") as ten:
            assert sorted(ten.graphs) == ["one", "ten"]
            one = ten.select("one")
            assert_equal(list(ten.infer(x_ten=A).values()), [A + 10])
        with one:
            assert_equal(list(one.infer(x_one=A).values()), [A + 1])

    start(target)(run)
    if target == "cpu":
        done = cli("infer", tmp_path / "two.bin", "-o", tmp_path)
        assert done.returncode == 2 and "--graph" in done.stderr


def test_shared_tensors_bind_by_mem_handle_with_no_copy(start, shared_memory):
    def run(binary):
        with Model.load(arithmetic()) as model:
            pair = Tensor.weight(np.concatenate([A, B]), "htp")
            a, b = pair.slice(0, 0, 2), pair.slice(0, 2, 2)
            out = [Tensor.buffer(SHAPE, "i4", "htp") for _ in range(2)]
            assert (a.is_shared, a.device) == (True, "QNN-HTP")
            for registrations in (4, 0):
                results, counts = counted(lambda: model.infer(a, b, out=out))
                assert (counts["bytes_copied"], counts["registrations"]) == (0, registrations)
                assert_equal(results, expected())
            assert standin.counts()["bytes by handle"] == 8 * A.nbytes
            assert standin.counts()["bytes by client buffer"] == 0

            a = b = pair = None  # freed while the model has handles into it
            gc.collect()
            assert standin.counts()["deregistrations"] == 2

            standin.fail_once("graphExecute", 6000)
            with pytest.raises(NpuError, match="could not run the model"):
                model.infer(A, B)
            assert_equal(model.infer(out[0], B), expected(A + B))

        with Model.load(binary, graph="one") as one, one.select("ten") as ten:
            for model, number in (one, 1), (ten, 10):
                assert_equal(list(model.infer(out[1]).values()), [A - B + number])
        out = results = None
        gc.collect()
        return standin.counts()

    counts = start(**shared_memory)(run, start("htp")(two_graphs))
    assert counts["violations"] == 0
    assert (
        counts["allocations"] == counts["frees"] and counts["contexts"] == counts["contexts freed"]
    )
    assert counts["registrations"] == counts["deregistrations"]


@pytest.mark.parametrize("kind", ["float", "quantized"])
def test_a_binary_from_onnx_runtime_matches_its_cpu(start, tmp_path, kind):
    folder, seeds = qnn_folder("htp-newest"), range(4)

    def compile_and_run():
        from support import onnx_models

        getattr(onnx_models, f"write_{kind}")(path := tmp_path / "net.onnx")
        images, references = map(onnx_models.image, seeds), onnx_models.run_on_cpu(path, seeds)
        return onnx_models.compile_for_htp(path, folder), list(images), references

    def run(binary, images, references):
        worst = 0
        with Model.load(binary) as model:
            (source,) = model.inputs
            assert (model.device, len(model.outputs)) == ("QNN-HTP", 2)
            assert source.dtype == (np.uint8 if kind == "quantized" else np.float32)
            for image, reference in zip(images, references, strict=True):
                linear = source.quantization
                results = model.infer(linear.quantize(image, source.dtype) if linear else image)
                for spec in model.outputs:  # the provider renames some outputs
                    (exact,) = (x for x in reference.values() if x.shape == spec.shape)
                    if linear := spec.quantization:
                        steps = (linear.dequantize(results[spec.name]) - exact) / linear.scale
                        worst = max(worst, np.abs(steps).max().round())
                    else:
                        worst = max(worst, nmse(results[spec.name], exact))
        return worst

    compiled = start()(compile_and_run)
    host = start("htp-newest")
    worst = host(run, *compiled)
    assert worst <= (2 if kind == "quantized" else 1e-6)  # steps of the codes, or NMSE
    assert (host.close(), host.stdout) == (0, "")


def test_the_commands(start, cli, tmp_path):
    binary, folder = tmp_path / "my modèle", tmp_path / "new" / "out"

    def save():
        g = Builder()
        x = g.input([1, 4], "u1", "x", Quantization(0.5, -128))
        y = g.op("Relu", [x])
        g.save(binary, {"../y": y, ".._y": y})

    start("htp")(save)
    listed = cli("inspect", binary)
    assert "  input   x     uint8[1, 4]  scale 0.5, offset -128\n" in listed.stdout
    (graph,) = json.loads(cli("inspect", binary, "--json").stdout)["graphs"]
    assert graph["outputs"][0]["quantization"] == {"scale": 0.5, "offset": -128, "axis": None}

    np.save(tmp_path / "x.npy", np.float32([[-2, -1, 1, 2.5]]))
    given = ("--input", f"x={tmp_path / 'x.npy'}", "-o", folder)
    done = cli("infer", binary, *given, "--float")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [str(folder / "_._y.npy"), str(folder / "_._y-2.npy")]
    assert np.load(folder / "_._y.npy").tolist() == [[0, 0, 1, 2.5]]

    for arguments, status, words in [
        (("infer", binary, *given), 1, "Add --float"),
        (("infer", binary, "-o", folder), 1, "missing 'x'"),
        (("infer", binary, "-i", f"x={binary}", "-o", folder), 1, "not a whole .npy"),
        (("infer", binary, "-i", "x", "-o", folder), 2, "NAME=FILE.npy"),
        (("inspect", tmp_path / "x.npy"), 1, "not a whole QNN context binary"),
    ]:
        done = cli(*arguments)
        assert (done.returncode, done.stdout) == (status, "")
        assert words in done.stderr and "Traceback" not in done.stderr
