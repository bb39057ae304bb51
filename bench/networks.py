"""Three convolutional networks, written once for Flax, PyTorch and onnxruntime."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from flax import linen as nn
from libraries import StockJax
from workloads import first_order

from jaxact.lowering._native.machine import cores

Array = Any
CLASSES = 1000


class Layers:
    """Applies a library's layers, taking parameters from `take(kind, shape)` in order."""

    def __init__(self, library: Any, take: Callable[..., Array], training: bool) -> None:
        self.lib, self.take, self.training = library, take, training

    def conv_norm(
        self, x: Array, size: int, inputs: int, outputs: int, stride: int = 1, groups: int = 1
    ) -> Array:
        x = self.lib.conv(
            x, self.take("kernel", (size, size, inputs // groups, outputs)), stride, groups
        )
        mean, var, scale, bias = (
            self.take(kind, (outputs,)) for kind in ("mean", "var", "scale", "bias")
        )
        if self.training:
            return self.lib.batch_norm(x, scale, bias)
        return self.lib.batch_norm_inference(x, mean, var, scale, bias)

    def dense(self, x: Array, inputs: int, outputs: int) -> Array:
        kernel, bias = self.take("kernel", (inputs, outputs)), self.take("bias", (outputs,))
        return self.lib.dense(x, kernel, bias)


def resnet18(net: Layers, x: Array) -> Array:
    relu, inputs = net.lib.relu, 64
    x = net.lib.max_pool(relu(net.conv_norm(x, 7, 3, 64, 2)), 3, 2)
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        y = net.conv_norm(relu(net.conv_norm(x, 3, inputs, outputs, stride)), 3, outputs, outputs)
        x = relu(y + (x if stride == 1 else net.conv_norm(x, 1, inputs, outputs, stride)))
        inputs = outputs
    return net.dense(net.lib.spatial_mean(x), inputs, CLASSES)


def mobilenet_v2(net: Layers, x: Array) -> Array:
    relu6, inputs = net.lib.relu6, 32
    x = relu6(net.conv_norm(x, 3, 3, 32, 2))
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    for expansion, outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs * expansion
            y = x if expansion == 1 else relu6(net.conv_norm(x, 1, inputs, wide))
            y = net.conv_norm(
                relu6(net.conv_norm(y, 3, wide, wide, stride, wide)), 1, wide, outputs
            )
            x, inputs = x + y if inputs == outputs else y, outputs
    x = relu6(net.conv_norm(x, 1, inputs, 1280))
    return net.dense(net.lib.spatial_mean(x), 1280, CLASSES)


def efficientnet_b0(net: Layers, x: Array) -> Array:
    silu, inputs = net.lib.silu, 32
    x = silu(net.conv_norm(x, 3, 3, 32, 2))
    stages = [
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 40, 2, 2, 5),
        (6, 80, 3, 2, 3),
        (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5),
        (6, 320, 1, 1, 3),
    ]
    for expansion, outputs, blocks, first_stride, size in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide, narrow = inputs * expansion, inputs // 4
            y = x if expansion == 1 else silu(net.conv_norm(x, 1, inputs, wide))
            y = silu(net.conv_norm(y, size, wide, wide, stride, wide))
            squeezed = silu(net.dense(net.lib.spatial_mean(y), wide, narrow))
            y = net.lib.scale_channels(y, net.lib.sigmoid(net.dense(squeezed, narrow, wide)))
            y = net.conv_norm(y, 1, wide, outputs)
            x, inputs = x + y if inputs == outputs else y, outputs
    x = silu(net.conv_norm(x, 1, inputs, 1280))
    return net.dense(net.lib.spatial_mean(x), 1280, CLASSES)


MODELS = {"resnet18": resnet18, "mobilenet_v2": mobilenet_v2, "efficientnet_b0": efficientnet_b0}


class FlaxLayers:
    """The same layers as Flax's modules, numbered in order."""

    relu, relu6, silu, sigmoid = map(staticmethod, (nn.relu, nn.relu6, nn.silu, nn.sigmoid))
    spatial_mean, scale_channels = StockJax.spatial_mean, StockJax.scale_channels

    def __init__(self, training: bool) -> None:
        self.lib, self.training, self.numbers = self, training, itertools.count()

    def conv_norm(
        self, x: Array, size: int, inputs: int, outputs: int, stride: int = 1, groups: int = 1
    ) -> Array:
        number = next(self.numbers)
        options = {"feature_group_count": groups, "use_bias": False, "name": f"conv{number}"}
        x = nn.Conv(outputs, (size, size), stride, size // 2, **options)(x)
        return nn.BatchNorm(use_running_average=not self.training, name=f"norm{number}")(x)

    def max_pool(self, x: Array, size: int, stride: int) -> Array:
        return nn.max_pool(x, (size, size), (stride, stride), [((size - 1) // 2,) * 2] * 2)

    def dense(self, x: Array, inputs: int, outputs: int) -> Array:
        return nn.Dense(outputs, name=f"dense{next(self.numbers)}")(x)


class FlaxModel(nn.Module):
    model: Callable[..., Array]
    training: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.model(FlaxLayers(self.training), x)


def flax_variables(parameters: list[Array]) -> dict[str, Any]:
    """From those that `Layers` takes."""
    weights, statistics, remaining = {}, {}, iter(parameters)
    for number, kernel in enumerate(remaining):
        if kernel.ndim == 2:
            weights[f"dense{number}"] = {"kernel": kernel, "bias": next(remaining)}
            continue
        mean, var, scale, bias = itertools.islice(remaining, 4)
        weights[f"conv{number}"] = {"kernel": kernel}
        weights[f"norm{number}"] = {"scale": scale, "bias": bias}
        statistics[f"norm{number}"] = {"mean": mean, "var": var}
    return {"params": weights, "batch_stats": statistics}


class _OnnxValue:
    def __init__(self, graph: "_OnnxGraph", name: str) -> None:
        self.graph, self.name = graph, name

    def __add__(self, other: "_OnnxValue") -> "_OnnxValue":
        return self.graph.node("Add", self, other)


class _OnnxGraph:
    """A library for `Layers` that records an ONNX graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> _OnnxValue:
        names = [x.name if isinstance(x, _OnnxValue) else self._constant(x) for x in inputs]
        self.nodes.append(onnx.helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return _OnnxValue(self, self.nodes[-1].output[0])

    def _constant(self, x: Array) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(x), name))
        return name

    def conv(self, x: Array, w: Array, stride: int, groups: int) -> Array:
        pads, w = [len(w) // 2] * 4, w.transpose(first_order("kernel", 4))
        return self.node("Conv", x, w, strides=[stride] * 2, pads=pads, group=groups)

    def batch_norm_inference(self, x: Array, mean: Array, var: Array, *affine: Array) -> Array:
        return self.node("BatchNormalization", x, *affine, mean, var)

    def relu(self, x: Array) -> Array:
        return self.node("Relu", x)

    def relu6(self, x: Array) -> Array:
        return self.node("Clip", x, np.float32(0), np.float32(6))

    def sigmoid(self, x: Array) -> Array:
        return self.node("Sigmoid", x)

    def silu(self, x: Array) -> Array:
        return self.node("Mul", x, self.sigmoid(x))

    def scale_channels(self, x: Array, scale: Array) -> Array:
        return self.node("Mul", x, self.node("Unsqueeze", scale, np.array([2, 3])))

    def max_pool(self, x: Array, size: int, stride: int) -> Array:
        pads = [(size - 1) // 2] * 4
        return self.node("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)

    def spatial_mean(self, x: Array) -> Array:
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def dense(self, x: Array, w: Array, b: Array) -> Array:
        return self.node("Gemm", x, w, b)


def in_onnxruntime(model: Any, parameters: list[Array], x: Array) -> Callable[[], Array]:
    """Inference, with the weights as constants and all of its optimisations."""
    graph, remaining = _OnnxGraph(), list(parameters)
    x = np.ascontiguousarray(x.transpose(first_order("image", 4)))
    y = model(Layers(graph, lambda *_: remaining.pop(0), False), _OnnxValue(graph, "x"))
    inputs = [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)]
    outputs = [onnx.helper.make_tensor_value_info(y.name, onnx.TensorProto.FLOAT, None)]
    program = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(graph.nodes, "model", inputs, outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", 17)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    # Its threads would otherwise go on spinning through the next library's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[0]
