"""Small networks, compiled by ONNX Runtime's QNN provider and run on its CPU. Use in a host."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

SHAPE = (1, 3, 8, 8)


def image(seed):
    return np.random.default_rng(seed).uniform(-1, 1, SHAPE).astype(np.float32)


def write_float(path):
    random = np.random.default_rng(0)
    shapes = {"kernel": (8, 3, 3, 3), "bias": (8,), "dense": (128, 10)}
    weights = [
        numpy_helper.from_array(0.2 * random.standard_normal(shape, np.float32), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["image", "kernel", "bias"], ["conv"], pads=[1] * 4),
        helper.make_node("Relu", ["conv"], ["relu"]),
        helper.make_node("MaxPool", ["relu"], ["features"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["features"], ["flat"]),
        helper.make_node("MatMul", ["flat", "dense"], ["logits"]),
    ]
    ports = {"image": SHAPE, "features": (1, 8, 4, 4), "logits": (1, 10)}
    source, *results = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in ports.items()
    )
    graph = helper.make_graph(nodes, "small", [source], results, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9), path
    )


def write_quantized(path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter({"image": image(seed)} for seed in range(16))

        def get_next(self):
            return next(self.feeds, None)

    write_float(path)
    uint8 = quantization.QuantType.QUInt8
    quantization.quantize_static(path, path, Samples(), activation_type=uint8, weight_type=uint8)


def run_on_cpu(path, seeds):
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, {"image": image(s)}), strict=True)) for s in seeds]


def compile_for_htp(path, qnn_folder):
    """Returns the context binary's path."""
    name = "QNNExecutionProvider"
    ort.register_execution_provider_library(
        name, str(qnn_folder / "libonnxruntime_providers_qnn.so")
    )
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_embed_mode", "0")
    options.add_provider_for_devices(
        [device for device in ort.get_ep_devices() if device.ep_name == name],
        {"backend_path": str(qnn_folder / "libQnnHtp.so"), "soc_model": "69"},
    )
    ort.InferenceSession(path, options)
    (binary,) = path.parent.glob("*.bin")
    return binary
