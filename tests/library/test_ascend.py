"""The Ascend driver against a stand-in for libascendcl.so. None of this has run on CANN."""

import ctypes as c
import functools
import gc
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_equal
from support import ascend
from support.ascend import case, om

from ggml_npu import Model, NpuError, Tensor, Unsupported

pytestmark = pytest.mark.xdist_group("ascend")


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.quick
def test_describes_and_runs(clean, layout, on_device):
    @clean
    def _():
        ascend.variable("on_device").value = on_device
        with Model.load(om(layout=layout, needs_work=on_device), device_id=1) as model:
            image, shift = model.inputs
            assert (model.device, model.batch_sizes) == ("Ascend:1", ())
            assert (image.name, image.dtype, image.layout) == ("image", np.float32, layout)
            assert (image.batch, image.channel, image.height, image.width) == (1, 2, 3, 4)
            assert (shift.shape, shift.dtype, shift.layout, shift.batch) == ((2,), "i4", "ND", None)
            allocations = ascend.variable("allocations").value
            cases = [case(layout=layout, seed=seed) for seed in range(3)]
            results = [model.infer(inputs) for inputs, _ in cases]
            assert_equal(results, [outputs for _, outputs in cases])
            assert ascend.variable("allocations").value == allocations
        ascend.variable("on_device").value = False


def test_dynamic_batches_and_out(clean):
    @clean
    def _():
        with Model.load(om(gears=(1, 2, 4))) as model:
            assert [spec.shape for spec in model.inputs] == [(-1, 2, 3, 4), (2,)]
            assert model.batch_sizes == (1, 2, 4)
            with pytest.raises(ValueError, match=r"out of \(1, 2, 4\), not \[3\]"):
                model.infer(case(3)[0])
            with pytest.raises(ValueError, match=r"\(2, 2, 3, 4\), not \(4, 2, 3, 4\)"):
                model.infer(case(2)[0], out=np.empty((4, 2, 3, 4), np.float32))
            for batch in (4, 1, 2):
                inputs, outputs = case(batch)
                out = [np.empty((4, 3, 2, batch), np.float32).T, Tensor.buffer([batch], "f8")]
                assert_equal(model.infer(inputs), outputs)
                model.infer(inputs, out=out)
                assert_equal([out[0], out[1].numpy()], list(outputs.values()))


def test_closing_one_model_never_breaks_another(clean):
    @clean
    def _():
        inputs, outputs = case()
        first, second, third = (Model.load(om(), device_id=i % 2) for i in range(3))
        first.close()
        first.close()
        with pytest.raises(NpuError, match="closed"):
            first.infer(inputs)
        del third
        gc.collect()
        assert_equal(second.infer(inputs), outputs)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(second.close).result()
        with Model.load(om()) as again:
            assert_equal(again.infer(inputs), outputs)
        assert ascend.variable("inits").value == 1


def test_threads_share_models(clean):
    @clean
    def _():
        with Model.load(om((1, 2))) as a, Model.load(om((1, 2))) as b:

            def run(seed):
                inputs, outputs = case(1 + seed % 2, seed=seed)
                assert_equal((a if seed % 3 else b).infer(inputs), outputs)

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(run, range(300)))


def test_a_failure_at_any_step_leaks_nothing_and_the_model_stays_usable(clean):
    @clean
    def _():
        countdown, (inputs, outputs) = ascend.variable("countdown"), case(2)

        def fail_each_step(action):
            for step in itertools.count(1):
                countdown.value = step
                try:
                    result = action()
                except NpuError as error:
                    assert "injected" in str(error)
                else:
                    assert countdown.value, "a failure went unreported"
                    countdown.value = 0
                    return step, result

        steps, model = fail_each_step(lambda: Model.load(om((1, 2))))
        with model:
            run_steps, result = fail_each_step(lambda: model.infer(inputs))
        assert steps > 35 and run_steps == 8  # two uploads, three calls to run, two downloads
        assert_equal(result, outputs)


def test_bad_models(clean):
    @clean
    def _():
        for length in (4, 100, len(om()) - 1):
            with pytest.raises(NpuError, match="cut short"):
                Model.load(om()[:length])
        with pytest.raises(NpuError, match="not a model that this CANN can read"):
            Model.load(b"some text")
        with pytest.raises(NpuError, match="no Ascend device 2"):
            Model.load(om(), device_id=2)
        with pytest.raises(Unsupported, match=r"not written: .* more than the batch size"):
            Model.load(om(varies_in_height=True))
        Model.load(b"OM2!" + om()[4:]).close()  # a container that only ACL knows


def test_a_machine_whose_soc_cannot_be_read_is_not_blamed_on_the_model(start, acl_settings):
    with pytest.raises(NpuError, match=r"aclInit failed with error 507008 .*check the driver"):
        start(**acl_settings, STANDIN_NO_DRIVER=1)(lambda: Model.load(om()))


def test_another_user_of_acl_keeps_its_context(start, acl_settings):
    def run():
        acl, theirs, current = ascend.library(), c.c_void_p(), c.c_void_p()
        assert not (acl.aclInit(None) or acl.aclrtSetDevice(0))
        assert not acl.aclrtCreateContext(c.byref(theirs), 0)
        model = Model.load(om())
        for step in (lambda: None, functools.partial(model.infer, case()[0]), model.close):
            step()
            assert not acl.aclrtGetCurrentContext(c.byref(current))
            assert current.value == theirs.value
        assert ascend.faults() == {"violations": 0, "leaks": 2}

        # The stand-in does notice mistakes.
        memory, data = c.c_void_p(), c.create_string_buffer(16)
        eight, nine = c.c_size_t(8), c.c_size_t(9)
        assert not acl.aclrtMalloc(c.byref(memory), eight, 0)
        assert not acl.aclrtMemcpy(memory, eight, data, eight, 1)
        assert acl.aclrtMemcpy(memory, eight, data, eight, 2)
        assert acl.aclrtMemcpy(memory, nine, data, nine, 1)
        assert acl.aclrtDestroyContext(theirs) and acl.aclrtResetDevice(0)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(acl.aclrtFree, memory).result()
        assert ascend.faults() == {"violations": 5, "leaks": 3}

    start(**acl_settings)(run)


def test_the_stand_in_defers_queued_work_and_rejects_use_before_it_is_synchronised(clean):
    @clean
    def _():
        acl, size, seen = ascend.library(), c.c_size_t(8), c.create_string_buffer(8)
        context, stream, other, a, b = (c.c_void_p() for _ in range(5))
        Tensor.buffer([1], "u1", "ascend")  # starts ACL
        assert not (acl.aclrtSetDevice(0) or acl.aclrtCreateContext(c.byref(context), 0))
        assert not any(acl.aclrtCreateStream(c.byref(each)) for each in (stream, other))
        assert not any(acl.aclrtMalloc(c.byref(each), size, 0) for each in (a, b))
        assert not acl.aclrtMemsetAsync(a, size, 7, size, stream)
        assert not acl.aclrtMemcpyAsync(b, size, a, size, 3, stream)
        four, odd = c.c_size_t(4), c.c_void_p(a.value + 4)
        refusals = [
            acl.aclrtMemcpy(seen, size, b, size, 2),
            acl.aclrtMemcpy(a, size, seen, size, 1),
            acl.aclrtMemset(a, size, 0, size),
            acl.aclrtMemsetAsync(b, size, 0, size, other),
            acl.aclrtFree(a),
            acl.aclrtDestroyStream(stream),
            acl.aclrtMemcpyAsync(seen, size, b, size, 2, stream),
            acl.aclrtMemcpyAsync(b, four, odd, four, 3, stream),
        ]
        assert all(refusals) and ascend.variable("violations").value == len(refusals)
        ascend.variable("violations").value = 0

        ascend.variable("countdown").value = 1  # the fill fails only now, and the copy goes on
        assert acl.aclrtSynchronizeStream(stream)
        assert not acl.aclrtMemcpy(seen, size, b, size, 2) and seen.raw == b"\xa5" * 8
        assert not any([*map(acl.aclrtFree, (a, b)), *map(acl.aclrtDestroyStream, (stream, other))])
        assert not (acl.aclrtDestroyContext(context) or acl.aclrtResetDevice(0))


def test_the_commands(cli, acl_settings, tmp_path):
    model, (inputs, outputs) = tmp_path / "model.bin", case(2)
    model.write_bytes(om((1, 2)))
    listed = cli("inspect", model, **acl_settings).stdout
    assert "batch sizes 1, 2" in listed and "float32[-1, 2, 3, 4]  NCHW" in listed
    for name, array in inputs.items():
        np.save(tmp_path / name, array)
    flags = [f"--input={name}={tmp_path / name}.npy" for name in inputs]
    done = cli("infer", model, *flags, "-o", tmp_path / "out", "--json", **acl_settings)
    assert (done.returncode, done.stderr) == (0, "")
    rows = json.loads(done.stdout)["outputs"]
    assert_equal({row["name"]: np.load(row["file"]) for row in rows}, outputs)
    assert rows[1]["file"] == str(tmp_path / "out" / "sum_total_0.npy")

    without = cli("inspect", model)
    assert without.returncode == 1 and "Install CANN" in without.stderr
