"""Streams, on QNN's CPU backend and the stand-in for Ascend. Gates, not clocks, set the order."""

import contextlib
import copy
import ctypes as c
import gc
import itertools
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from support import ascend
from support.ascend import WEIGHTS, Gate, case, counting, during_runs, fetched, om
from support.places import environment, qnn_folder
from support.views import random_view

import ggml_npu
from ggml_npu import Builder, Model, NpuError, Stream, Tensor
from ggml_npu.library import pending

pytestmark = pytest.mark.xdist_group("ascend")
IMAGE = (1, 2, 3, 4)
INPUTS, OUTPUTS = case()


@pytest.fixture(scope="module")
def binary(acl_host):
    """For QNN: `stream` less `other`."""

    def build():
        g = Builder()
        return g.compile(g.sub(g.input(IMAGE, "f4", "stream"), g.input(IMAGE, "f4", "other")))

    return acl_host(build)


@contextlib.contextmanager
def held(fails=False):
    """A stream whose first job, a run, stays in progress until the gate is opened."""
    gate = Gate()
    hook = during_runs(lambda: not gate.is_open() and (gate() or fails))
    with hook, Model.load(om()) as model, Stream() as stream:
        try:
            first = model.infer(INPUTS, stream=stream)["scaled"]
            gate.wait_until_reached()
            yield stream, model, first, gate
        finally:
            gate.open()


@contextlib.contextmanager
def opened_by_waiting(gate):
    """Opens the gate when this thread first waits for an event. If it never does, this fails."""
    wait, thread = threading.Event.wait, threading.current_thread()

    def open_and_wait(*arguments):
        if threading.current_thread() is thread:
            gate.open()
        return wait(*arguments)

    threading.Event.wait = open_and_wait
    try:
        yield
    finally:
        threading.Event.wait = wait
    assert gate.is_open()


def play(seed, qnn, scaler, streams):
    """Makes random calls, each on one of `streams`. Gives their results, and NumPy's."""
    random, choices = np.random.default_rng(seed), np.random.default_rng(seed)
    arrays = random.integers(-9, 9, (5, 200)).astype(np.float32)
    devices = "host", "cpu", "ascend", "ascend", "ascend:1"
    pairs = [(Tensor.weight(array, on), array) for array, on in zip(arrays, devices, strict=True)]
    results, shift = [], np.zeros(2, np.int32)

    def view(shape, *places):
        return random_view(random, shape, *pairs[random.choice(places)])

    for _ in range(30):
        stream, anywhere = streams[choices.integers(len(streams))], range(len(pairs))
        shape = random.integers(1, 6, random.integers(1, 3)).tolist()
        match random.choice(["copy", "copy", "copy", "array", "buffer", "qnn", "ascend", "ascend"]):
            case "copy":
                (out, place), (source, values) = view(shape, *anywhere), view(shape, *anywhere)
                out.copy_from(source, stream=stream)
                place[...] = values.copy()
            case "array":
                out, place = view(shape, *anywhere)
                place[...] = values = random.integers(-9, 9, shape).astype(np.float32)
                out.copy_from(values, stream=stream)
                values[...] = np.nan
            case "buffer":
                index = random.integers(len(pairs))
                results.append(pairs[index])
                zeros = Tensor.buffer([200], "f4", devices[index], stream=stream)
                pairs[index] = zeros, np.zeros(200, np.float32)
            case "qnn":
                (out, place), (x, a), (y, b) = (view(IMAGE, 0, 1) for _ in range(3))
                qnn.infer(x, y, out=out, stream=stream)
                place[...] = a - b
            case "ascend":
                shape = (int(random.integers(1, 3)), *IMAGE[1:])
                (out, place), (x, image) = (view(shape, 0, 1, 2, 2, 3, 3) for _ in range(2))
                shift[:] = random.integers(-9, 9, 2)
                total = scaler.infer(x, shift, out=out, stream=stream)["sum/total:0"]
                place[...] = image * WEIGHTS[:, None, None] + shift.astype("f4")[:, None, None]
                results.append((total, place.sum((1, 2, 3), np.float64)))
    return results + pairs


def test_random_calls_on_streams_equal_the_same_calls_one_by_one(clean, binary):
    @clean
    def _():
        with Model.load(binary) as qnn, Model.load(om((1, 2))) as scaler:
            for seed in range(12):
                plays = [play(seed, qnn, scaler, [None])]
                with held() as (stream, *_), counting("runs", "queued") as before_the_gate:
                    plays.append(play(seed, qnn, scaler, [stream]))
                assert before_the_gate == {"runs": 0, "queued": 0}
                with held() as (stream, *_, gate), Stream() as other, opened_by_waiting(gate):
                    plays.append(play(seed, qnn, scaler, [stream, other] * 4 + [None]))
                    stream.synchronize()
                for calls in zip(*plays, strict=True):
                    for result, _ in calls:
                        assert fetched(result).tobytes() == calls[0][1].tobytes(), seed


@pytest.mark.parametrize("device", ["qnn", "ascend"])
def test_the_host_prepares_the_next_input_while_a_run_is_in_progress(clean, binary, device):
    @clean
    def _():
        events, gates = [], [Gate() for _ in range(3)]
        waiting = iter(enumerate(gates))

        def hold():
            number, gate = next(waiting)
            events.append(f"run {number} starts")
            assert not gate()
            events.append(f"run {number} ends")

        with Model.load(binary if device == "qnn" else om()) as model, during_runs(hold):
            if device == "qnn":  # the gate stands just before the call into C
                run = model._driver._run
                model._driver._run = lambda *arguments: hold() or run(*arguments)
            before, results = ggml_npu.stats()["dispatches"], []
            x, other = (np.zeros(spec.shape, spec.dtype) for spec in model.inputs)
            with Stream() as stream:
                for number, gate in enumerate(gates):
                    results += [*model.infer(x, other, stream=stream).values()][:1]
                    gate.wait_until_reached()
                    x += 1
                    events.append(f"input {number + 1} is ready")
                    gate.open()
        steps = [(f"run {n} starts", f"input {n + 1} is ready", f"run {n} ends") for n in range(3)]
        assert events == [*itertools.chain(*steps)]
        factor = 1 if device == "qnn" else WEIGHTS[0]
        assert [result.numpy().flat[0] for result in results] == [0, factor, 2 * factor]
        assert ggml_npu.stats()["dispatches"] - before == (3 if device == "qnn" else 0)


def test_a_device_tensor_is_made_and_freed_while_qnn_runs(start):
    """The gate stands in QNN's own table of functions, so the run holds the plugin's lock."""

    def play(library):
        g, gate, providers = ggml_npu.Builder("cpu"), Gate(), c.POINTER(c.c_void_p)()
        c.CDLL(library).QnnInterface_getProviders(c.byref(providers), c.byref(c.c_uint32()))
        slot = c.c_void_p.from_address(providers[0] + 40 + 21 * 8)
        signature = c.CFUNCTYPE(c.c_uint64, *[c.c_void_p] * 7)
        execute = signature(slot.value)
        held = signature(lambda *arguments: gate() or execute(*arguments))
        slot.value = c.cast(held, c.c_void_p).value
        with g.build(g.mul(g.input([4], "f4"), 2)) as model, Stream() as stream:
            result = model.infer(np.ones(4, "f4"), stream=stream)["output"]
            gate.wait_until_reached()
            for _ in range(2):  # the second frees the first
                made = Tensor.buffer((4,), "f4", device="cpu", stream=stream)
            gate.open()
        return result.numpy().tolist(), made.device

    assert start()(play, str(qnn_folder() / "libQnnCpu.so")) == ([2, 2, 2, 2], "QNN-CPU")


@pytest.mark.quick
def test_every_way_of_reading_waits(clean, binary, tmp_path):
    @clean
    def _():
        def copied(tensor):
            (target := Tensor.buffer(IMAGE, "f4")).copy_from(tensor)
            return target

        def saved(tensor):
            tensor.debug(tmp_path / "t.npy")
            return np.load(tmp_path / "t.npy")

        def subtracted(tensor):
            return qnn.infer(tensor, np.zeros(IMAGE, "f4"))["output"]

        def pickled(tensor):
            return pickle.loads(pickle.dumps(tensor))

        on_host = Tensor.numpy, np.asarray, np.from_dlpack, Tensor.from_dlpack, subtracted
        anywhere = np.array, Tensor.weight, copy.deepcopy, pickled, copied, saved
        ways = [("host", read) for read in on_host + anywhere]
        with Model.load(binary) as qnn:
            for device, read in ways + [("ascend", read) for read in anywhere]:
                with held() as (stream, _, first, gate):
                    tensor = Tensor.buffer(IMAGE, "f4", device, stream=stream)
                    tensor.copy_from(first, stream=stream)
                    with opened_by_waiting(gate):
                        assert_array_equal(
                            fetched(read(tensor.permute(range(4)))), OUTPUTS["scaled"]
                        )


def test_memory_is_known_by_its_address_and_only_conflicts_wait(clean):
    @clean
    def _():
        array = np.ones((3, *IMAGE), np.float32)
        with held() as (stream, model, _, gate):
            model.infer(INPUTS, out=array[0], stream=stream)
            again = model.infer(array[0], INPUTS["shift"], stream=stream)["scaled"]
            source, target = Tensor.from_numpy(array[1]), Tensor.buffer(IMAGE, "f4")
            target.copy_from(source, stream=stream)
            Tensor.from_numpy(array[2]).copy_from(source)  # two may read, and neighbours are free
            with opened_by_waiting(gate):
                Tensor.from_numpy(array[1]).copy_from(0 * array[2])
            assert (target.numpy() == 1).all()
            assert_array_equal(again, model.infer(OUTPUTS["scaled"], INPUTS["shift"])["scaled"])


def test_a_search_for_pending_work_finds_just_the_spans_that_overlap():
    random, claims, live = np.random.default_rng(0), pending._Claims(), {}
    for job in range(1000):
        start, length = int(random.integers(300)), int(2 ** random.uniform(-1, 7))
        span = pending.Span("ab"[job % 2], start, start + length)
        if length:
            overlapping = [
                live[other]
                for other in live
                if other.space == span.space and other.start < span.stop and start < other.stop
            ]
            assert sorted(claims.over(span)) == sorted(overlapping)
            live[span] = job
        claims.add(span, job)
        if len(live) > 40:
            claims.remove(oldest := next(iter(live)), live.pop(oldest))
    assert claims
    for span, job in live.items():
        claims.remove(span, job)
    assert not claims


def test_storage_models_and_streams_live_until_their_work_is_done(clean):
    @clean
    def _():
        array = INPUTS["image"].copy()
        alive, threads = weakref.ref(array), set(threading.enumerate())
        with held() as (stream, _, first, gate):
            there = Tensor.buffer(IMAGE, "f4", "ascend", stream=stream)
            there.copy_from(Tensor.from_numpy(array), stream=stream)
            result = Model.load(om()).infer(there, INPUTS["shift"], stream=Stream())["scaled"]
            del array, there, first
            gc.collect()
            assert alive() is not None
            gate.open()
            assert_array_equal(fetched(result), OUTPUTS["scaled"])
            assert alive() is None
        for thread in set(threading.enumerate()) - threads:
            thread.join(60)
            assert not thread.is_alive()


def test_closing_a_model_waits_for_its_queued_runs(clean):
    @clean
    def _():
        with held() as (stream, *_, gate):
            with opened_by_waiting(gate), Model.load(om()) as model:
                results = model.infer(INPUTS, stream=stream)
            assert_equal({name: result.numpy() for name, result in results.items()}, OUTPUTS)
            with pytest.raises(NpuError, match="model is closed"):
                model.infer(INPUTS, stream=stream)


def test_a_failure_is_raised_once_at_the_next_wait_and_later_work_is_dropped(clean):
    @clean
    def _():
        for way in "synchronize", "close", "view", "copy", "infer":
            with held(fails=True) as (stream, model, failed, gate), counting("runs") as counts:
                dropped, free = Tensor.weight([1], "ascend"), Tensor.weight([1])
                dropped.copy_from([2], stream=stream)
                gate.open()
                with Model.load(om()) as other:  # closing it waits, and leaves the failure alone
                    other.infer(INPUTS, stream=stream)
                dropped.copy_from([3], stream=stream)
                assert free.numpy() == 1
                with pytest.raises(NpuError, match="injected"):
                    {
                        "synchronize": stream.synchronize,
                        "close": stream.close,
                        "view": partial(np.asarray, failed),
                        "copy": partial(Tensor.weight, dropped),
                        "infer": partial(model.infer, failed, INPUTS["shift"]),
                    }[way]()
                assert fetched(dropped) == 1 and not failed.numpy().any()
                if way != "close":  # the stream works again
                    free.copy_from([0], stream=stream)
                    assert free.numpy() == 0
            assert counts == {"runs": 0}


def test_a_failure_stops_another_stream_only_if_that_needs_the_work(clean):
    @clean
    def _():
        with held(fails=True) as (stream, _, failed, gate), Stream() as needs, Stream() as apart:
            a, b = (Tensor.weight(INPUTS["image"]) for _ in range(2))
            a.copy_from(failed, stream=needs)
            b.copy_from(OUTPUTS["scaled"], stream=apart)
            gate.open()
            with pytest.raises(NpuError, match="on another stream, has failed"):
                needs.synchronize()
            with pytest.raises(NpuError, match="injected"):
                stream.synchronize()
        assert_equal([a.numpy(), b.numpy()], [INPUTS["image"], OUTPUTS["scaled"]])


def test_a_failure_at_any_step_is_raised_and_leaks_nothing(clean):
    @clean
    def _():
        countdown, (inputs, outputs) = ascend.variable("countdown"), case(2)
        with Model.load(om((1, 2))) as model:
            for step in itertools.count(1):
                countdown.value = step
                try:
                    with Stream() as stream:
                        x, y = (
                            Tensor.buffer((2, 2, 3, 4), "f4", "ascend", stream=stream) for _ in "xy"
                        )
                        x.copy_from(inputs["image"], stream=stream)
                        y.copy_from(x, stream=stream)
                        result = model.infer(y, inputs["shift"], stream=stream)["scaled"]
                except NpuError as error:
                    assert "injected" in str(error)
                else:
                    break
        assert countdown.value and step > 25, "a failure went unreported"
        countdown.value = 0
        assert_array_equal(fetched(result), outputs["scaled"])


def test_an_interrupt_drops_what_has_not_started(clean):
    @clean
    def _():
        with held() as (stream, model, first, gate):
            second = model.infer(INPUTS, stream=stream)["scaled"]
            with pytest.raises(KeyboardInterrupt), opened_by_waiting(gate), stream:
                raise KeyboardInterrupt
            assert_array_equal(first, OUTPUTS["scaled"])
            with pytest.raises(NpuError, match="interrupted"):
                second.numpy()


def test_threads_share_streams_and_models(clean):
    @clean
    def _():
        with Model.load(om((1, 2))) as model, Stream() as a, Stream() as b:

            def run(seed):
                inputs, outputs = case(1 + seed % 2, seed=seed)
                one, two = [(a, b), (b, a), (a, None), (b, b), (None, a)][seed % 5]
                x = Tensor.buffer(inputs["image"].shape, "f4", "ascend", stream=one)
                x.copy_from(inputs["image"], stream=two)
                results = model.infer(x, inputs["shift"], stream=one)
                assert_equal({name: fetched(result) for name, result in results.items()}, outputs)

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(run, range(100)))


def test_mistakes_are_raised_by_the_call_and_leave_the_stream_usable(clean, binary):
    @clean
    def _():
        x, shift = INPUTS.values()
        here, there = Tensor.weight(x), Tensor.weight(x, "ascend")
        fixed = Tensor.from_numpy(np.broadcast_to(x, IMAGE))
        with Stream() as closed:
            pass
        with Model.load(binary) as qnn, Model.load(om((2, 4))) as model, Stream() as s:
            for action, error, words in [
                (closed.synchronize, NpuError, "the stream is closed"),
                (lambda: copy.copy(s), TypeError, "cannot be copied"),
                (closed.__enter__, NpuError, "the stream is closed"),
                (lambda: Tensor.buffer([1], "f4", stream=closed), NpuError, "is closed"),
                (lambda: there.copy_from(x, stream=closed), NpuError, "is closed"),
                (lambda: qnn.infer(x, x, stream=closed), NpuError, "is closed"),
                (lambda: here.copy_from(x, stream=0), TypeError, "Stream, not a int"),
                (lambda: model.infer(*case(2)[0].values(), stream=x), TypeError, "not a ndarray"),
                (lambda: here.copy_from(shift, stream=s), ValueError, "shape"),
                (lambda: fixed.copy_from(x, stream=s), ValueError, "read-only"),
                (lambda: qnn.infer(x, there, stream=s), ValueError, "the model is on QNN-CPU"),
                (lambda: qnn.infer(x, x, out=there), ValueError, "is on Ascend:0"),
                (lambda: model.infer(x, shift, stream=s), ValueError, "one batch size"),
                (lambda: model.infer(case(2)[0], out=there, stream=s), ValueError, "has the shape"),
            ]:
                with pytest.raises(error, match=words):
                    action()
            closed.close()
            assert qnn.infer({"stream": x, "other": -x}, out=here, stream=s)["output"] is here
            assert_array_equal(qnn.infer(stream=here, other=x)["output"], x)  # an input's name


ENDING = """
import ctypes, os, sys, threading, warnings
import numpy as np
from ggml_npu import Model, NpuError, Stream, Tensor

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
model, stream = Model.load(sys.argv[1]), Stream()
x, shift = Tensor.weight(np.ones((1, 2, 3, 4), "f4"), "ascend"), np.zeros(2, "i4")
total = Tensor.buffer([1], "f8")

def queue():
    for _ in range(50):
        model.infer(x, shift, out={"sum/total:0": total}, stream=stream)

queue()
if not (child := os.fork()):
    del os.environ["STANDIN_REPORT"]
    print(total.numpy())
    for action in stream.synchronize, x.debug:
        try:
            action()
        except NpuError as error:
            print(error)
    with Stream() as own:
        total.copy_from([1.0], stream=own)
    sys.exit(int(total.numpy()[0]) - 1)
print(os.waitpid(child, 0)[1])

def feed():
    try:
        while True:
            total.copy_from([0.0], stream=stream)
    except NpuError:
        pass

with Model.load(sys.argv[1]) as failing:
    ctypes.c_long.in_dll(ctypes.CDLL("libascendcl.so"), "standin_countdown").value = 1
    failing.infer(np.ones(x.shape, "f4"), shift, stream=Stream())
queue()
threading.Thread(target=feed, daemon=True).start()
"""


def test_nothing_leaks_or_hangs_at_a_fork_or_at_exit(acl_settings, tmp_path):
    (model := tmp_path / "model.om").write_bytes(om())
    done = subprocess.run(
        [sys.executable, "-c", ENDING, model],
        env=environment(**acl_settings, STANDIN_REPORT=1),
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    total, stream, acl, status = done.stdout.splitlines()
    assert (total, status) == ("[-12.]", "0")
    assert "the process that forked" in stream and "cannot be used in a fork" in acl
    failure, report = done.stderr.splitlines()
    assert failure.startswith("ggml-npu: queued work failed, and nothing waited for it: ACL's")
    assert report == "ACL stand-in: 100 runs, 0 violations, 0 leaks"
