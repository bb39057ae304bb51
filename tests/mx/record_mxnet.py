"""Record outputs and gradients of MXNet 1.9.1 operators on small random cases.

    python record_mxnet.py SEED OUT.npz [--wide]

Each case runs on the native and the MKLDNN path. The native result is stored if
both agree, or if MKLDNN rejects the case. --wide draws more cases from wider
ranges. It needs MXNet 1.9.1, and neither JAX nor jaxact.

mxnet_cases.npz was recorded with seed 1. Its entry "cases" is a JSON list of:

    id         number-op[-tag][-stype]
    op, kwargs MXNet's names; a missing keyword has MXNet's default
    inputs     keys of the arrays before the call, in positional order
    outputs    keys of the results
    cotangent  key of the first result's cotangent
    grads      a key per input, or null where none was recorded
    train      the mode of both passes
    aux_after  keys of BatchNorm's moving mean and variance after both passes
    stype      if present, the storage of the first input: row_sparse or csr
    paths      "both", or "native" if MKLDNN rejected the case
"""

import argparse
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

TOL = 1e-4
ACTIVATIONS = ["relu", "sigmoid", "tanh", "softrelu", "softsign"]


def case(op, inputs, kwargs, tag="", stype=None, train=True, backward=True, coarse=False):
    """Describe one call. Keywords set to None are left to MXNet's defaults."""
    inputs = [x if x.dtype == np.int32 else x.astype(np.float32) for x in inputs]
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    return {
        "op": op,
        "inputs": inputs,
        "kwargs": kwargs,
        "tag": tag,
        "stype": stype,
        "train": train,
        "backward": backward,
        "coarse": coarse,
    }


def span(kwargs):
    """Size of the dilated kernel."""
    return (np.array(kwargs["kernel"]) - 1) * (kwargs["dilate"] or 1) + 1


class Draw:
    """Seeded source of cases: one method per operator, plus the fixed cases."""

    def __init__(self, seed, wide):
        self.rng, self.wide = np.random.RandomState(seed), wide
        self.channels = [1, 2, 3, 5, 8, 17, 33] if wide else [1, 2, 3, 4, 6]

    def pick(self, *options):
        return options[self.rng.randint(len(options))]

    def ints(self, low, high, n):
        """n integers in [low, high]; wide mode raises the upper bound by one."""
        return self.rng.randint(low, high + 1 + self.wide, n).tolist()

    def real(self, narrow, wide):
        return round(self.rng.uniform(*(wide if self.wide else narrow)), 3)

    def maybe(self, value):
        return self.pick(None, value, value)

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def data(self, rank):
        shape = self.ints(1, 3, 1) + [self.pick(*self.channels)] + self.ints(1, 5, 3)
        return self.normal(*shape[:rank] if rank > 1 else shape[1:2]) * self.real((1, 2), (0.1, 8))

    def activation(self):
        return case(
            "Activation",
            [self.data(self.pick(1, 2, 3, 4, 5))],
            {"act_type": self.pick(*ACTIVATIONS)},
        )

    def leaky_relu(self):
        kind = self.pick(None, "leaky", "prelu", "prelu", "elu", "selu", "gelu")
        x = self.data(self.pick(1, 2, 2, 3, 4, 5))
        gamma = (
            [self.normal(self.pick(1, *2 * [x.shape[min(1, x.ndim - 1)]]))]
            if kind == "prelu"
            else []
        )
        slope = self.maybe(self.real((0, 1), (-0.5, 3))) if kind in ("leaky", "elu") else None
        # MXNet's SELU gradient is wrong below zero, so only its output is recorded.
        return case(
            "LeakyReLU", [x] + gamma, {"act_type": kind, "slope": slope}, backward=kind != "selu"
        )

    def softmax(self):
        op, masked = self.pick(
            ("softmax", False), ("softmax", True), ("log_softmax", False), ("softmin", False)
        )
        x = self.data(self.pick(2, 2, 3, 4) if masked else self.pick(1, 2, 2, 3, 4))
        axes = [a for a in range(-x.ndim, x.ndim) if x.shape[a] > 1] or [-1]
        axis = self.maybe(self.pick(*axes))
        kwargs = {"axis": axis, "temperature": self.pick(None, self.real((0.5, 3), (0.1, 10)))}
        if not masked:
            return case(op, [x], kwargs)
        axis = -1 if axis in (None, -1) else axis % x.ndim
        if axis >= 0:  # with a length, -1 is the only negative axis MXNet handles
            kwargs["axis"] = axis
        length = self.rng.randint(0, x.shape[axis] + 1, np.delete(x.shape, axis), np.int32)
        return case(op, [x, length], dict(kwargs, use_length=True))

    def fully_connected(self):
        x, hidden = self.data(self.pick(2, 2, 3, 4)), self.pick(*self.channels)
        flatten, no_bias = self.pick(None, True, False, False), self.pick(None, False, True)
        width = x.shape[-1] if flatten is False else x[0].size
        params = [self.normal(hidden, width) / width**0.5] + (
            [] if no_bias else [self.normal(hidden)]
        )
        return case(
            "FullyConnected",
            [x] + params,
            {"num_hidden": hidden, "flatten": flatten, "no_bias": no_bias},
        )

    def conv_settings(self, n):
        """Input channel count and keywords for either kind of convolution."""
        groups, per_in, per_out = self.pick(
            (1, self.pick(*self.channels), self.pick(*self.channels)),
            (1, self.pick(*self.channels), self.pick(1, 2, 3)),
            (self.pick(2, 3), self.pick(2, 3), self.pick(1, 2, 3)),
            (self.pick(*self.channels[1:]), 1, self.pick(1, 2, 3)),
        )
        kwargs = {
            "kernel": self.ints(1, 4 if n == 1 else 3, n),
            "stride": self.maybe(self.ints(1, 3, n)),
            "dilate": self.maybe(self.ints(1, 2, n)),
            "pad": self.maybe(self.ints(0, 2, n)),
            "num_filter": groups * per_out,
            "num_group": groups if groups > 1 else None,
            "no_bias": self.pick(None, False, True),
        }
        return groups * per_in, kwargs

    def convolution(self, n):
        channels, kw = self.conv_settings(n)
        size = np.maximum(span(kw) - 2 * np.array(kw["pad"] or 0), 1) + self.ints(0, 9 // n, n)
        w = self.normal(kw["num_filter"], channels // (kw["num_group"] or 1), *kw["kernel"])
        bias = [] if kw["no_bias"] else [self.normal(kw["num_filter"])]
        return case(
            "Convolution",
            [self.normal(self.pick(1, 2, 3), channels, *size), w / w[0].size ** 0.5] + bias,
            kw,
        )

    def deconvolution(self, n):
        channels, kw = self.conv_settings(n)
        size, stride = np.array(self.ints(1, 7 // n + 1, n)), np.array(kw["stride"] or [1] * n)
        if kw["dilate"]:  # the native path is wrong on axes that are both strided and dilated
            kw["dilate"] = np.where(stride > 1, 1, kw["dilate"]).tolist()
        full = (size - 1) * stride + span(kw)
        if kw["pad"]:
            kw["pad"] = np.minimum(kw["pad"], (full - 1) // 2).tolist()
        if self.rng.rand() < 0.3:  # an odd crop needs stride > 1
            crop = np.minimum(self.ints(0, 3, n), full - 1)
            kw["target_shape"] = (full - crop + (stride == 1) * (crop % 2)).tolist()
        kw["adj"] = self.maybe(self.rng.randint(stride // 2, stride).tolist())
        w = self.normal(channels, kw["num_filter"] // (kw["num_group"] or 1), *kw["kernel"])
        bias = [self.normal(kw["num_filter"])] if kw["no_bias"] is False else []
        return case(
            "Deconvolution", [self.normal(self.pick(1, 2, 3), channels, *size), w / 2] + bias, kw
        )

    def pooling(self, n):
        kind = self.pick(None, "max", "avg", "avg", "avg", "sum", "lp", "lp")
        kernel = np.array(self.ints(1 if self.wide else 2, 3, n))
        size = kernel + self.ints(0, 9 // n, n)
        x = self.normal(self.pick(1, 2), self.pick(*self.channels), *size)
        convention = self.pick(None, "valid", "full", "full", *["same", "same"] * (n == 1))
        kw = {
            "kernel": kernel.tolist(),
            "pool_type": kind,
            "pooling_convention": convention,
            "stride": self.maybe(self.ints(1, 3, n)),
            "pad": self.maybe(self.rng.randint(kernel).tolist()),
            "p_value": self.pick(1, 2, 3) if kind == "lp" else None,
            "count_include_pad": self.pick(None, True, False) if kind == "avg" else None,
        }
        tag, stride, pad = "", np.array(kw["stride"] or 1), np.array(kw["pad"] or 0)
        if convention == "same":
            kw["pad"] = [0, 0, 0]  # the only spelling MXNet accepts
        elif self.rng.rand() < 0.15:
            kw.update(
                global_pool=True, **self.pick({}, {"kernel": None, "stride": None, "pad": None})
            )
        elif convention == "full" and any(
            np.ceil((size + 2 * pad - kernel) / stride) * stride >= size + pad
        ):
            tag = "empty_window"
        if kind in (None, "max") and not tag and self.pick(False, True):
            x, tag = np.round(x), "ties"
        return case("Pooling", [x], kw, tag)

    def batch_norm(self):
        x = self.data(self.pick(2, 2, 3, 4, 4, 5))
        x = np.concatenate([x, self.normal(2, *x.shape[1:])]) + self.real((-1, 1), (-5, 5))
        axis = self.pick(None, self.pick(*range(-x.ndim, x.ndim)))
        c = x.shape[1 if axis is None else axis]
        params = [self.normal(c), self.normal(c), self.normal(c), self.rng.uniform(0.2, 3, c)]
        kw = {
            "axis": axis,
            "eps": self.pick(None, 1e-5, 1e-2, 0.5),
            "momentum": self.maybe(self.real((0.5, 1), (0, 1))),
            "fix_gamma": self.pick(None, True, False, False),
            "use_global_stats": self.pick(None, None, False, True),
            "output_mean_var": self.pick(None, True),
        }
        return case("BatchNorm", [x] + params, kw, train=self.pick(True, True, True, False))

    def lrn(self):
        nsize = self.pick(1, 3, 3, 5, 5, 7)
        x = 2 * self.normal(
            self.pick(1, 2),
            max(nsize + self.pick(0, 1, 2), self.pick(*self.channels)),
            *self.ints(1, 4, 2),
        )
        return case(
            "LRN",
            [x],
            {
                "nsize": nsize,
                "alpha": self.maybe(self.real((0.1, 1), (0.01, 5))),
                "beta": self.maybe(self.real((0.4, 1), (0.1, 2))),
                "knorm": self.maybe(self.real((1, 3), (0.2, 5))),
            },
        )

    def sparse(self, c, stype):
        """Zero some rows (row_sparse) or entries (csr) of the data and mark it sparse."""
        x = c["inputs"][0]
        x[self.rng.rand(*(x.shape if stype == "csr" else x.shape[:1])) < 0.4] = 0
        if c["op"] == "BatchNorm":
            c["kwargs"]["fix_gamma"] = False  # sparse data is rejected otherwise
        return dict(c, stype=stype)

    def random_cases(self):
        # (method, arguments, how many, how many more with sparse data)
        plan = [
            (self.activation, (), 8, 2),
            (self.leaky_relu, (), 17, 4),
            (self.softmax, (), 19, 4),
            (self.fully_connected, (), 9, 2),
            (self.batch_norm, (), 19, 2),
            (self.lrn, (), 7, 1),
        ]
        plan += [(self.convolution, (n,), k, 1) for n, k in [(1, 6), (2, 12), (3, 5)]]
        plan += [(self.deconvolution, (n,), k, 1) for n, k in [(1, 8), (2, 14)]]
        plan += [(self.pooling, (n,), k, 1) for n, k in [(1, 15), (2, 18), (3, 7)]]
        scale, limit = (2.05, 6000) if self.wide else (1, 1500)
        for method, args, dense, sparse in plan:
            stypes = [None] * round(dense * scale)
            stypes += (["row_sparse", "row_sparse" if args or method == self.lrn else "csr"] * 9)[
                : round(sparse * scale)
            ]
            for stype in stypes:
                while True:
                    c = method(*args)
                    x = c["inputs"][0]
                    fits = (
                        3
                        < sum(a.size for a in c["inputs"])
                        <= limit / (1 + (method == self.deconvolution))
                    )
                    if fits and (stype is None or len(x) > 1) and (stype != "csr" or x.ndim == 2):
                        break
                yield self.sparse(c, stype) if stype else c

    def regression_cases(self):
        """Shapes and settings of the upstream bug reports and their regression tests."""
        normal, rng = self.rng.normal, self.rng
        yield case("Activation", [np.array([100.0])], {"act_type": "softrelu"}, "overflow")
        for kind in ACTIVATIONS:
            edge = np.array([-1000, -100, -20, -1, 0, 1, 20, 88, 89, 100, 1000.0])
            yield case("Activation", [edge], {"act_type": kind}, "overflow")
            yield case("Activation", [rng.uniform(-1, 1, (5, 5))], {"act_type": kind}, "arity")
        for kind, shape in [("softsign", (4, 16, 32, 32)), ("relu", (4, 32, 32, 16))]:
            yield case(
                "Activation",
                [rng.randint(-2, 3, shape) / 2],
                {"act_type": kind},
                "arity",
                coarse=True,
            )
        # (spatial rank, channels, kernel, stride, pad, size)
        depthwise = [(2, 4, 3, stride, pad, 7) for stride in (1, 2) for pad in (0, 1)]
        depthwise += [
            (2, 1, 5, 2, 1, 32),
            (2, 4, 3, 1, 1, 32),
            (2, 16, 5, 1, 1, 7),
            (2, 32, 3, 2, 1, 7),
            (2, 64, 3, 2, 0, 7),
            (1, 4, 5, 1, 0, 32),
            (1, 16, 3, 2, 1, 32),
            (1, 64, 5, 2, 1, 7),
        ]
        for n, c, k, stride, pad, size in depthwise:
            inputs = [
                np.round(8 * self.normal(*s)) / 8
                for s in [[2, c] + [size] * n, [c, 1] + [k] * n, [c]]
            ]
            kw = {
                "kernel": [k] * n,
                "stride": [stride] * n,
                "pad": [pad] * n,
                "num_filter": c,
                "num_group": c,
            }
            yield case("Convolution", inputs, kw, "depthwise", coarse=True)
        yield case(
            "FullyConnected",
            [self.normal(257, 1), self.normal(1, 1), self.normal(1)],
            {"num_hidden": 1, "flatten": False},
            "tall",
        )
        for stype in (None, "row_sparse"):
            common = {"tag": "fallback", "stype": stype}
            for shape in [(2, 3), (2, 3, 2, 2)]:
                yield case("softmax", [normal(-0.1, 0.1, shape)], {"axis": -1}, **common)
                stats = [np.array([1.0, 3, 1]), np.array([3.0, 1, 1]), rng.rand(3), rng.rand(3)]
                yield case(
                    "BatchNorm", [normal(-0.1, 0.1, shape)] + stats, {"fix_gamma": False}, **common
                )
            for shape in [(2, 3, 3), (2, 3, 2, 2)]:
                yield case("Activation", [normal(-0.1, 1, shape)], {"act_type": "relu"}, **common)
            for n in (1, 2):
                window, shape = {"kernel": [3] * n, "stride": [2] * n}, [3, 3] + [10] * n
                yield case(
                    "Pooling",
                    [normal(-0.1, 0.1, [3, 3] + [10 * n] * n)],
                    dict(window, pool_type="avg"),
                    **common,
                )
                inputs = [
                    normal(-0.1, 1, shape),
                    normal(-0.1, 0.1, [4, 3] + [3] * n),
                    normal(0.1, 0.1, 4),
                ]
                yield case("Convolution", inputs, dict(window, num_filter=4), **common)
                inputs = [rng.randint(256, size=shape) * 1.0, normal(-0.1, 0.1, [3, 4] + [3] * n)]
                yield case(
                    "Deconvolution", inputs, dict(window, num_filter=4), coarse=True, **common
                )
            yield case("LRN", [normal(-0.1, 0.1, (3, 4, 5, 5))], {"nsize": 3}, **common)
        for density in (1.0, 0.5, 0.0):
            x = self.normal(6, 7) * (rng.permutation(6)[:, None] < 6 * density)
            yield case(
                "FullyConnected",
                [x, self.normal(5, 7)],
                {"num_hidden": 5, "no_bias": True},
                "fallback",
                "row_sparse",
            )

    def edge_cases(self):
        """Corners that random draws would seldom reach."""
        yield case("LeakyReLU", [np.abs(self.data(2)) + 0.01], {"act_type": "selu"}, "positive")
        for kind in ("leaky", "elu", "gelu"):
            yield case("LeakyReLU", [np.array([-100, -1, 0, 1, 100.0])], {"act_type": kind}, "edge")
        for kind in ("leaky", "elu"):
            yield case(
                "LeakyReLU", [self.data(3)], {"act_type": kind, "slope": self.real((1, 2), (0, 3))}
            )
        for op in ("softmax", "log_softmax", "softmin"):
            yield case(op, [np.array([[1000, 999, -1000.0], [0, 0, 0]])], {}, "edge", "csr")
        for c, times in zip(self.channels[-2:], (3, 2), strict=True):
            inputs = [
                self.normal(2, c, 5, 4),
                self.normal(c * times, 1, 3, 2),
                self.normal(c * times),
            ]
            yield case(
                "Convolution",
                inputs,
                {"kernel": [3, 2], "num_filter": c * times, "num_group": c},
                "multiplier",
            )
        for groups in (1, 2):
            kw = {
                "kernel": [3, 2],
                "stride": [3, 1],
                "dilate": [1, 3],
                "pad": [1, 2],
                "adj": [groups, 0],
                "num_filter": 6,
                "num_group": groups,
            }
            yield case(
                "Deconvolution",
                [self.normal(2, 4, 3, 4), self.normal(4, 6 // groups, 3, 2)],
                kw,
                "adj",
            )
        for kind, stride in [("max", 1), ("max", 2), ("avg", 2)]:
            kw = {
                "kernel": [3],
                "stride": [stride],
                "pad": [0, 0, 0],
                "pool_type": kind,
                "pooling_convention": "same",
            }
            yield case("Pooling", [self.normal(2, 3, 7)], kw, "same")
        for p in (1, 2, 3):
            yield case(
                "Pooling",
                [-np.abs(self.normal(1, 2, 6))],
                {"kernel": [2], "pool_type": "lp", "p_value": p},
                "negative",
            )
        for kind, layout in [("max", "NWC"), ("avg", "NHWC"), ("sum", "NDHWC")]:
            n = len(layout) - 2
            kw = {
                "kernel": [3] * n,
                "stride": [2] * n,
                "pad": [1] * n,
                "pool_type": kind,
                "layout": layout,
            }
            yield case("Pooling", [self.normal(1, *self.ints(3, 5, n), 2)], kw, "channels_last")


def run(mx, c, seed):
    """Forward and backward pass of one case, as a dict of lists of arrays."""
    xs = [mx.nd.array(x, dtype=x.dtype) for x in c["inputs"]]
    xs[0] = xs[0].tostype(c["stype"] or "default")
    wanted = [c["backward"] and i < 3 and x.dtype == np.float32 for i, x in enumerate(xs)]
    for x in itertools.compress(xs, wanted):
        x.attach_grad(stype="default")
    with mx.autograd.record(train_mode=c["train"]):
        ys = getattr(mx.nd, c["op"])(*xs, **c["kwargs"])
    ys = ys if isinstance(ys, list) else [ys]
    outputs = [y.asnumpy() for y in ys]
    cotangent = np.random.RandomState(seed).standard_normal(ys[0].shape).astype(np.float32)
    if c["coarse"]:  # few distinct values keep the large cases small on disk
        cotangent = np.round(2 * cotangent) / 2
    if c["backward"]:
        ys[0].backward(mx.nd.array(cotangent), train_mode=c["train"])
    return {
        "outputs": outputs,
        "cotangent": [cotangent],
        "aux_after": [x.asnumpy() for x in xs[3:]],
        "grads": [x.grad.asnumpy() if w else None for x, w in zip(xs, wanted, strict=True)],
    }


def run_all(cases, seed, mkldnn):
    """Needs a fresh process: MXNet reads its MKLDNN switch only once."""
    os.environ.update(
        MXNET_MKLDNN_ENABLED=str(mkldnn),
        MXNET_ENGINE_TYPE="NaiveEngine",
        MXNET_STORAGE_FALLBACK_LOG_VERBOSE="0",
        OMP_NUM_THREADS="1",
    )
    import mxnet as mx

    results = []
    for i, c in enumerate(cases):
        try:
            results.append(run(mx, c, [seed, i]))
        except (mx.MXNetError, ValueError):
            results.append(None)
    return results


def reason_to_drop(native, mkldnn):
    if native is None:
        return "native path rejects it"
    for field, arrays in native.items():
        for i, a in enumerate(arrays):
            if a is not None and not np.isfinite(a).all():
                return f"non-finite {field}[{i}]"
            if a is not None and mkldnn and not np.allclose(mkldnn[field][i], a, TOL, TOL):
                return f"paths disagree on {field}[{i}]"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("out")
    parser.add_argument("--wide", action="store_true")
    args = parser.parse_args()
    draw = Draw(args.seed, args.wide)
    cases = [
        *draw.random_cases(),
        *draw.edge_cases(),
        *([] if args.wide else draw.regression_cases()),
    ]
    results = []
    for mkldnn in (0, 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(run_all, cases, args.seed, mkldnn).result())

    index, arrays = [], {}
    for i, (c, native, mkldnn) in enumerate(zip(cases, *results, strict=True)):
        name = "-".join(filter(None, [f"{i:03d}", c["op"], c["tag"], c["stype"]]))
        reason = reason_to_drop(native, mkldnn)
        if reason:
            print("dropped", name, c["inputs"][0].shape, c["kwargs"], "-", reason)
            continue
        entry = {
            "id": name,
            "op": c["op"],
            "kwargs": c["kwargs"],
            "train": c["train"],
            "paths": "both" if mkldnn else "native",
        }
        for field, values in dict(inputs=c["inputs"], **native).items():
            entry[field] = [
                None if a is None else f"{i:03d}_{field}{j}" for j, a in enumerate(values)
            ]
            arrays.update((key, a) for key, a in zip(entry[field], values, strict=True) if key)
        (entry["cotangent"],) = entry["cotangent"]
        if c["stype"]:
            entry["stype"] = c["stype"]
        index.append(entry)
    np.savez_compressed(args.out, cases=json.dumps(index), **arrays)
    print(f"kept {len(index)} of {len(cases)}")


if __name__ == "__main__":
    main()
