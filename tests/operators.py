"""The table of operators, from which the generic tests are driven.

A new operator needs one row: a reference, samples and bad calls. An activation's row is made from
its record in references/activations.py.

The typical samples also go through the transformations, so their first operand has a leading batch
axis of 4, which can be sharded. Together they must reach every candidate of every primitive.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCSR
from references import activations, attention, losses, normalization, windows

import jaxact
from jaxact import ShapeError

FIRST = {"layout": "channels_first"}

# Exact in every float type, and clear of the activations' kinks.
_MAGNITUDES = np.setdiff1d(np.outer(2.0 ** np.arange(-10, -5), np.arange(128, 256)), [1, 3])


def values(shape, seed=0):
    """Numbers between 1/8 and 4 in size. Up to 638 of them differ in size, so no maximum ties."""
    rng = np.random.default_rng(seed)
    return np.resize(rng.permutation(_MAGNITUDES), shape) * rng.choice([-1, 1], shape)


def call(*shapes, **options):
    """A call, by the shapes of its float operands and its other arguments."""
    return shapes, options


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    name: str
    reference: Callable
    calls: list
    # Each is (error, a pattern of the message, call).
    bad_calls: list = ()
    # Typical besides the first of `calls`.
    typical_calls: list = ()
    operands: tuple = ("x",)
    positive: tuple = ()
    # How many leading operands have the batch axis.
    batched: int = 1
    # Takes keywords, where the public function's own are not all plain arrays.
    adapter: Callable | None = None
    linear: bool = False
    keeps_integers: bool = False
    keeps_type_of_x: bool = False
    elementwise: bool = False

    @property
    def function(self):
        return self.adapter or getattr(jaxact, self.name)

    @functools.cached_property
    def samples(self):
        calls = enumerate([*self.calls, *self.typical_calls])
        return [Sample(self, f"{self.name}-{i}", *call) for i, call in calls]

    @property
    def typical(self):
        return [self.samples[0], *self.samples[len(self.calls) :]]


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """One call. Calling it applies the operator to float operands, and lists the results."""

    operator: Operator
    name: str
    shapes: tuple
    options: dict

    def __repr__(self):
        return self.name

    def _keywords(self, arrays):
        return {**dict(zip(self.operator.operands, arrays, strict=False)), **self.options}

    def result(self, *arrays):
        """What the operator returns, in its own containers."""
        return self.operator.function(**self._keywords(arrays))

    def __call__(self, *arrays):
        return jax.tree.leaves(self.result(*arrays))

    def reference(self, *arrays):
        with np.errstate(all="ignore"):
            result = self.operator.reference(**self._keywords(arrays))
        return list(result) if isinstance(result, tuple) else [result]

    def arrays(self, dtype=np.float64, seed=0):
        arrays = []
        for name, shape in zip(self.operator.operands, self.shapes, strict=False):
            x = values(shape, [zlib.crc32(name.encode()), seed])
            arrays.append(np.asarray(abs(x) if name in self.operator.positive else x, dtype))
        return arrays


def _formula(name):
    return lambda x: activations.in_float64(name, x)[0]


def _activation(name, record):
    calls, operands, bad_calls, typical_calls = [call((4, 5))], (record.argument,), [], []
    positive = operands if record.limits.left_value is None else ()
    if record.parameter:
        # Only the parameter's default value has a kernel.
        calls, typical_calls = [call((4, 3), (3,)), call((2, 3, 2), (3, 1)), call((3,), ())], calls
        operands, positive = (*operands, record.parameter.name), (record.parameter.name,)
        message = rf"{record.parameter.name} has shape \(4,\).*\(4, 3\)"
        bad_calls = [(ShapeError, message, call((4, 3), (4,)))]

    def reference(**arguments):
        formula = record.parameter.formula if len(arguments) > 1 else _formula(name)
        return formula(*arguments.values())

    return Operator(
        name,
        reference,
        calls,
        bad_calls,
        typical_calls,
        operands=operands,
        positive=positive,
        keeps_integers=record.keeps_integers,
        elementwise=True,
    )


def _glu(x, axis=-1):
    a, b = np.split(x, 2, axis)
    return a * _formula("sigmoid")(b)


_ACTIVATIONS = [
    *(_activation(*item) for item in activations.REFERENCES.items() if "gelu" not in item[0]),
    Operator(
        "gelu",
        lambda x, approximate=True: _formula("gelu_tanh" if approximate else "gelu_erf")(x),
        [call((4, 5), approximate=False)],
        [(TypeError, "approximate must be True", call((3,), approximate="none"))],
        typical_calls=[call((4, 5))],
        elementwise=True,
    ),
    Operator(
        "glu",
        _glu,
        [call((4, 8)), call((2, 6, 3), axis=1)],
        [(ShapeError, "even size, got 3", call((4, 3)))],
    ),
]

_BAD_AXES = [
    (ShapeError, r"axis 2 is out of range.*\(4, 3\)", call((4, 3), axis=2)),
    (ShapeError, "axis -3 is out of range", call((4, 3), axis=-3)),
    (TypeError, "axis must be an int", call((4, 3), axis=1.0)),
]
_REPEATED_AXIS = (ShapeError, "repeats an axis", call((4, 3), axis=(1, -1)))
_BAD_EPS = [
    (ValueError, "eps must not be negative", call((4, 3), eps=-1e-5)),
    (ValueError, "eps must be a number", call((4, 3), eps=np.nan)),
]
_BAD_SCALE = (ShapeError, r"scale must have shape \(3,\).*got \(4,\)", call((4, 3), (4,)))
_BAD_MASKS = [
    (ShapeError, r"where has shape \(4,\).*\(4, 3\)", call((4, 3), where=np.ones(4, bool))),
    (TypeError, "where must be boolean", call((4, 3), where=np.ones(3))),
]


def _with(bad_calls, *shapes, **options):
    """The bad calls, for an operator that needs further arguments."""
    return [
        (error, pattern, ((*own_shapes[:1], *shapes, *own_shapes[1:]), {**options, **own}))
        for error, pattern, (own_shapes, own) in bad_calls
    ]


_SOFTMAXES = [
    Operator(
        name,
        getattr(normalization, name),
        [
            call((4, 5)),
            call((2, 3, 4), axis=(0, 2), temperature=0.5),
            call((3, 5), axis=None, where=np.array([True, False, True, True, False])),
            call((2, 17), (2, 1)),
        ],
        [
            *_BAD_AXES,
            *_BAD_MASKS,
            _REPEATED_AXIS,
            (ValueError, "temperature must be finite and not", call((4, 3), temperature=-1)),
            (ShapeError, r"temperature must be constant along.*\(3,\)", call((4, 3), (3,))),
        ],
        typical_calls=[call((4, 3, 2), axis=1)],
        operands=("x", "temperature"),
        positive=("temperature",),
        keeps_type_of_x=True,
    )
    for name in ("softmax", "log_softmax")
]


def _is_nested(x):
    return isinstance(x, list) and len({np.shape(row) for row in x}) == 1


def _with_labels(fn, xp):
    """Labels default to class 1, and those of the logits' shape are floats, whatever their type."""

    def loss(logits, labels=None, axis=-1, **options):
        logits, labels = (np.array(x, np.float32) if _is_nested(x) else x for x in (logits, labels))
        shape = getattr(logits, "shape", ())
        if labels is None:
            rows = [n for i, n in enumerate(shape) if not {i, i - len(shape)} & {*np.ravel(axis)}]
            labels = xp.ones(rows, np.int32)
        elif labels.shape == shape and not jnp.issubdtype(labels.dtype, jnp.inexact):
            labels = labels * 1.0
        return fn(logits, labels, axis=axis, **options)

    return loss


_LOSSES = [
    Operator(
        "logsumexp",
        losses.logsumexp,
        [
            call((4, 17), axis=1),
            call((2, 3, 4), axis=(0, 2), keepdims=True),
            call((3, 5), where=np.array([True, False, True, True, False])),
            call((3,), axis=()),
        ],
        [*_BAD_AXES, *_BAD_MASKS, _REPEATED_AXIS],
        typical_calls=[call((4, 2, 9), axis=(1, 2)), call((4, 3, 19), axis=1)],
        keeps_type_of_x=True,
    ),
    Operator(
        "cross_entropy",
        _with_labels(losses.cross_entropy, np),
        [
            call((4, 17)),
            call((2, 3, 4), axis=1, label_smoothing=0.25),
            call((3, 4), labels=np.array([2, -100, 0]), ignore_index=-100),
            call((3, 18), (3, 18), label_smoothing=0.125),
            call((3, 4), where=np.array([True, True, False, True]), label_smoothing=0.5),
            call((3, 16), (3, 16), where=np.arange(16) % 3 > 0),
            call((3, 17), class_weights=np.arange(17) / 4),
            call((3, 17), class_weights=np.arange(17) / 4, label_smoothing=0.25),
            call((3, 17), (3, 17), class_weights=np.arange(17) / 4, label_smoothing=0.25),
            call((2, 3, 4), axis=(2, 0), where=np.arange(4) != 2, class_weights=np.eye(4, 2) + 1),
        ],
        [
            *_BAD_AXES,
            *_BAD_MASKS,
            _REPEATED_AXIS,
            (ShapeError, r"class_weights must have shape \(3,\)", call((4, 3), class_weights=[1])),
            (ShapeError, r"integers of shape \(4,\)", call((4, 3), labels=np.zeros((4, 1), int))),
            (ShapeError, r"probabilities of shape \(4, 3\)", call((4, 3), (4,))),
            (ValueError, "label_smoothing must be from 0 to 1", call((4, 3), label_smoothing=2)),
            (ValueError, "ignore_index needs integer labels", call((4, 3), (4, 3), ignore_index=0)),
        ],
        typical_calls=[call((4, 3, 2), (4, 3, 2), axis=1)],
        operands=("logits", "labels"),
        positive=("labels",),
        batched=2,
        adapter=_with_labels(jaxact.cross_entropy, jnp),
    ),
]

_HEADS = (2, 3, 2, 4), (2, 5, 1, 4), (2, 5, 1, 4)
_ATTENTION = Operator(
    "dot_product_attention",
    attention.attention,
    [
        call((4, 3, 2, 2), (4, 5, 1, 2), (4, 5, 1, 3), (2, 1, 5), is_causal=True, scale=0.25),
        call((3, 2, 4), (5, 2, 4), (5, 2, 4), mask=np.arange(5) != 2, local_window_size=1),
        call(*_HEADS, query_seq_lengths=[3, 1], key_value_seq_lengths=[0, 4]),
        call(*_HEADS, (3, 1), scale=0.125),
        call(*_HEADS, (3, 1), (2,), scale=0.125, is_causal=True, query_offset=2),
    ],
    [
        (TypeError, "query_offset must be integers", call(*_HEADS, query_offset=1.0)),
        (ShapeError, r"query_offset has shape \(3,\)", call(*_HEADS, query_offset=[1, 2, 3])),
        (ValueError, "soft_cap must be None or positive", call(*_HEADS, soft_cap=0)),
        (ValueError, "soft_cap must be None or positive", call(*_HEADS, soft_cap=np.inf)),
        (ShapeError, r"sinks has shape \(3,\)", call(*_HEADS, (5,), (3,))),
        (ValueError, "dropout_rate must be from 0 to 1", call(*_HEADS, dropout_rate=1.5)),
        (ValueError, "needs a dropout_key", call(*_HEADS, dropout_rate=0.5)),
        (TypeError, "must be one key", call(*_HEADS, dropout_rate=0.5, dropout_key=0)),
        (ShapeError, r"needs the axes \(\*batch, length", call((3, 4), (5, 4), (5, 4))),
        (ShapeError, "differ only in their widths", call(*_HEADS[:2], (2, 4, 1, 4))),
        (ShapeError, "same batch axes", call((1, 3, 2, 4), *_HEADS[1:])),
        (ShapeError, "same width", call((2, 3, 2, 5), *_HEADS[1:])),
        (ShapeError, "heads must divide", call((3, 3, 4), (5, 2, 4), (5, 2, 4))),
        (ShapeError, r"bias has shape \(5, 3\).*\(2, 2, 3, 5\)", call(*_HEADS, (5, 3))),
        (ShapeError, r"mask has shape \(2, 5\)", call(*_HEADS, mask=np.ones((2, 5), bool))),
        (TypeError, "mask must be boolean.*as bias", call(*_HEADS, mask=np.ones(5))),
        (TypeError, "Pass booleans as `mask=`", call(*_HEADS, bias=np.ones(5, bool))),
        (
            TypeError,
            "query_seq_lengths must be integers",
            call(*_HEADS, query_seq_lengths=[1.0, 2]),
        ),
        (ShapeError, r"lengths has shape \(3,\)", call(*_HEADS, key_value_seq_lengths=[1, 2, 3])),
        (ValueError, r"a number or \(left, right\)", call(*_HEADS, local_window_size=(1, 2, 3))),
        (ShapeError, "local_window_size must be at least 0", call(*_HEADS, local_window_size=-1)),
        (ValueError, "scale must be finite", call(*_HEADS, scale=np.inf)),
        (ValueError, "unknown precision", call(*_HEADS, precision="best")),
    ],
    typical_calls=[call((4, 1, 2, 2), (4, 3, 2, 2), (4, 3, 2, 2), scale=0.25)],
    operands=("query", "key", "value", "bias", "sinks"),
    batched=3,
)

# For x of shape (2, 6, 6, 4) and a 3×3 window.
_BAD_PLACEMENTS = [
    (error, pattern, call((2, 6, 6, 4), **options))
    for error, pattern, options in [
        (ShapeError, "stride must be at least 1, got 0", {"stride": 0}),
        (ShapeError, "stride must be at least 1, got -2", {"stride": (1, -2)}),
        (ShapeError, "stride must be an int or have 2 entries", {"stride": (1, 1, 1)}),
        (TypeError, "stride must be an int", {"stride": 1.5}),
        (ShapeError, "dilation must be at least 1", {"dilation": 0}),
        (ShapeError, "padding must not be negative", {"padding": [(0, -1), 0]}),
        (ShapeError, "padding must have an int or a .* each of 2", {"padding": (1, 1, 1, 1)}),
        (ValueError, "unknown padding 'FULL'.*'SAME'", {"padding": "FULL"}),
        (ValueError, "unknown layout 'NCHW'.*'channels_first'", {"layout": "NCHW"}),
    ]
]
_OVERSIZED = (ShapeError, r"spans \(7, 7\).*larger than.*\(6, 6\)", call((2, 6, 6, 4), dilation=3))
_CAUSAL = (ValueError, "unknown padding 'CAUSAL'", call((2, 6, 6, 4), padding="CAUSAL"))
_BAD_KERNELS = [
    (ShapeError, "kernel must have rank 3, 4 or 5", call((2, 6, 4), (4, 4))),
    (ShapeError, "x must have rank 3 or more.*channel axis", call((6, 6), (3, 3, 1, 1))),
    (ShapeError, "empty window", call((2, 6, 4), (0, 4, 4))),
    (ShapeError, "groups=3 does not divide the 4", call((2, 6, 4), (3, 2, 4), groups=3)),
    (ShapeError, "groups must be at least 1", call((2, 6, 4), (3, 4, 4), groups=0)),
    (ShapeError, r"bias must have shape \(4,\).*\(3,\)", call((2, 6, 4), (3, 4, 4), (3,))),
    (ValueError, "unknown precision 'best'", call((2, 6, 4), (3, 4, 4), precision="best")),
]
_LAYER = {"operands": ("x", "kernel", "bias"), "linear": True}


def _dense(*operands, stored=None, **options):
    """With `stored`, the kernel is a BCSR of the entries where that is true."""
    if stored is not None:
        rows, columns = np.int32(np.nonzero(stored))
        starts = jnp.cumsum(np.int32([0, *stored.sum(1)]), dtype=np.int32)
        data = jnp.asarray(options["kernel"])[rows, columns]
        options["kernel"] = BCSR((data, columns, starts), shape=stored.shape)
    return jaxact.dense(*operands, **options)


_LINEAR = [
    Operator(
        "dense",
        lambda kernel, stored=1, **others: windows.dense(kernel=kernel * stored, **others),
        [call((4, 5), (5, 3), (3,)), call((17,), (17, 2)), call((2, 3, 1), (1, 33), (33,))],
        [
            (ShapeError, r"x has 5 features.*takes 3.*kernel\.T", call((4, 5), (3, 5))),
            (ShapeError, "kernel must have rank 2", call((4, 5), (5,))),
            (ShapeError, "x must have rank 1 or more", call((), (1, 1))),
            (ShapeError, r"bias must have shape \(3,\)", call((4, 5), (5, 3), (1, 3))),
            (TypeError, "int32 cannot hold", call((5,), (5, 3), preferred_element_type=np.int32)),
            (TypeError, "preferred_element_type", call((5,), (5, 3), preferred_element_type="x")),
        ],
        # With rows enough for the kernels, on each of four devices too.
        typical_calls=[
            call((4, 24, 2), (2, 3), (3,)),
            call((4, 24, 1), (1, 1), (1,)),
            call((4, 2, 6), (6, 3), (3,), kernel_scale=np.float32([[0.5, 1, 2], [1, -1, 0.25]])),
            call((4, 2, 3), (3, 2), (2,), stored=np.array([[1, 1], [0, 0], [0, 1]], bool)),
        ],
        adapter=_dense,
        **_LAYER,
    ),
    Operator(
        "conv",
        windows.conv,
        [
            call((4, 5, 4, 2), (3, 2, 2, 3), (3,), stride=(2, 1), padding="SAME"),
            call((2, 5, 5, 3), (3, 3, 1, 3), (3,), stride=2, padding=1, groups=3),
            call((2, 3, 7), (6, 1, 3), dilation=2, padding="CAUSAL", groups=3, **FIRST),
            call((6, 4), (2, 2, 6), (6,), stride=3, padding=[(3, 4)], groups=2),
            call((2, 1, 3, 2, 5), (1, 1, 5, 3)),
            call((1, 2, 3, 4, 3), (2, 2, 2, 2, 2), stride=(1, 2, 1), padding="SAME_LOWER", **FIRST),
            call((1, 3, 4, 2), (2, 3, 2, 2), padding=(1, (2, 1)), padding_mode="reflect"),
            call((2, 3, 2), (3, 1, 2), (2,), padding=4, groups=2, padding_mode="circular"),
            call((2, 4), (1, 2, 3), padding="SAME", padding_mode="replicate", **FIRST),
        ],
        [
            *_with([*_BAD_PLACEMENTS, _OVERSIZED], (3, 3, 4, 4)),
            *_BAD_KERNELS,
            (
                ShapeError,
                r"x has 32 channels \(last axis of \(8, 3, 32, 32\)\) but kernel \(3, 3, 3, 16\) "
                r"takes 3\. Is x channels-first\? Pass layout='channels_first'\.",
                call((8, 3, 32, 32), (3, 3, 3, 16)),
            ),
            (ShapeError, "pass groups=4", call((2, 6, 4), (3, 1, 4))),
            (ValueError, "unknown padding_mode", call((6, 4), (3, 4, 4), padding_mode="wrap")),
        ],
        typical_calls=[
            call((4, 6, 2), (3, 1, 2), (2,), stride=2, padding=1, groups=2),
            call((4, 1, 65), (253, 1, 1), (253,), **FIRST),
            call((4, 2, 5), (2, 1, 2), (2,), groups=2, **FIRST),
            call((4, 3, 2, 2), (3, 3, 2, 2), (2,), padding=1),
        ],
        **_LAYER,
    ),
    Operator(
        "conv_transpose",
        windows.conv_transpose,
        [
            call((4, 3, 2, 2), (3, 2, 3, 2), (3,), stride=2, padding=(1, 0), output_padding=(1, 0)),
            call((2, 3, 4), (3, 1, 4), (4,), stride=2, padding="SAME", groups=4),
            call((2, 4, 3), (4, 3, 2), stride=3, dilation=2, groups=2, output_size=(11,), **FIRST),
            call((2, 2, 2, 2), (2, 1, 3, 2, 2), stride=(1, 2, 2), padding="SAME_LOWER"),
            call((1, 4, 6), (2, 1, 6), (3,), dilation=3, output_padding=2, groups=3),
            call((1, 2, 2, 1), (2, 3, 2, 1), stride=(5, 4)),
        ],
        [
            *_with([*_BAD_PLACEMENTS, _CAUSAL], (3, 3, 4, 4)),
            *_BAD_KERNELS,
            (ShapeError, "x has 4 channels.*takes 5.*Swap", call((2, 6, 4), (3, 4, 5))),
            (ShapeError, "smaller than the stride", call((6, 4), (3, 4, 4), output_padding=1)),
            (ShapeError, r"between \(8,\) and \(8,\)", call((6, 4), (3, 4, 4), output_size=9)),
            (ShapeError, "use less", call((2, 4), (3, 4, 4), padding=2)),
            (
                ShapeError,
                "cannot be combined with SAME",
                call((6, 4), (3, 4, 4), stride=2, padding="SAME", output_padding=1),
            ),
        ],
        **_LAYER,
    ),
]

_POOL = call((4, 5, 4, 2), window=(3, 2), stride=(2, 1), padding=(1, 0))
_TILED = call((2, 4, 6), window=(2, 3), **FIRST)
_CEIL = call((2, 10, 3), window=(3,), stride=3, dilation=2, padding=1, ceil_mode=True)
_OVER = call((2, 3, 5, 2), window=(4, 2), stride=(4, 2), dilation=(2, 1), padding=1, ceil_mode=True)
_GLOBAL = call((2, 3, 2, 5), window=(3, 2))
_VOLUME = call((1, 3, 4, 3, 2), window=(2, 2, 2), stride=(1, 3, 1), padding="SAME")
_BAD_POOLS = [
    *_with([*_BAD_PLACEMENTS, _OVERSIZED, _CAUSAL], window=(3, 3)),
    (TypeError, r"window must have one entry per spatial axis.*\(2, 2\)", call((6, 4), window=2)),
    (ShapeError, "window must have 1, 2 or 3 entries", call((2, 6, 6, 4), window=(1, 2, 2, 1))),
    (TypeError, "ceil_mode must be True or False", call((6, 4), window=(2,), ceil_mode="False")),
    (ShapeError, "larger than", call((6, 4), window=(8,), stride=2, ceil_mode=True)),
    (ShapeError, "window must be at least 1", call((6, 4), window=(0,))),
    (ShapeError, "x must have rank 3 or more", call((6, 6), window=(2, 2))),
]
_BAD_SIZES = [
    (TypeError, r"output_size must have one entry.*\(2, 2\)", call((6, 4), output_size=2)),
    (ShapeError, "output_size must be at least 0", call((6, 4), output_size=(-1,))),
    (ShapeError, "must have rank 3 or more", call((6, 6), output_size=(2, 2))),
    (ValueError, "unknown layout", call((6, 4), output_size=(2,), layout="NWC")),
]
_ADAPTIVE = [
    call((4, 5, 4, 2), output_size=(3, 2)),
    call((2, 3, 4, 3), output_size=(1, 1)),
    call((2, 3, 2, 4), output_size=(5, None, 3), **FIRST),
]


def _exclusive(call):
    return call[0], {**call[1], "count_include_pad": False}


def _unpool(y, indices, **options):
    """Gives every example the same indices, so that the batch may have any size."""
    if np.shape(indices) == np.shape(y)[1:]:
        indices = jnp.broadcast_to(indices, np.shape(y))
    return jaxact.max_unpool(y, indices, **options)


_POOLS = [
    Operator(
        "max_pool",
        windows.max_pool,
        [_POOL, _TILED, _CEIL, _GLOBAL, _VOLUME, _OVER],
        _BAD_POOLS,
        keeps_integers=True,
    ),
    Operator(
        "max_pool_with_indices",
        windows.max_pool_with_indices,
        [_POOL, _TILED, _CEIL, _OVER],
        _BAD_POOLS,
        keeps_integers=True,
    ),
    Operator(
        "avg_pool",
        windows.avg_pool,
        [_exclusive(_POOL), _TILED, _CEIL, _exclusive(_CEIL), _exclusive(_VOLUME), _OVER],
        _BAD_POOLS,
        linear=True,
    ),
    Operator(
        "sum_pool",
        windows.sum_pool,
        [_POOL, _GLOBAL, _OVER],
        _BAD_POOLS,
        typical_calls=[
            call((4, 5, 4, 2), window=(2, 3), stride=1, dilation=(2, 1), padding=1),
            # Each example of the result is large enough for a change of layout to be a primitive.
            call((4, 8, 2), window=(2,), stride=1, padding=1030, **FIRST),
        ],
        linear=True,
    ),
    Operator(
        "lp_pool",
        windows.lp_pool,
        [
            _POOL,
            *((s, {**o, "p": p}) for (s, o), p in [(_CEIL, 1), (_TILED, 2.5), (_POOL, np.inf)]),
        ],
        [*_BAD_POOLS, (ValueError, "p must be positive", call((6, 4), window=(2,), p=0))],
    ),
    Operator("adaptive_avg_pool", windows.adaptive_avg_pool, _ADAPTIVE, _BAD_SIZES, linear=True),
    Operator("adaptive_max_pool", windows.adaptive_max_pool, _ADAPTIVE, _BAD_SIZES),
    Operator(
        "max_unpool",
        windows.max_unpool,
        [
            call((4, 3, 2), indices=np.array([[1, 0], [2, 3], [5, 4]]), output_size=(6,)),
            # Repeated, negative and too large indices.
            call(
                (1, 2, 3), indices=np.array([[[4, 4, -1], [9, 0, 4]]]), output_size=(3, 3), **FIRST
            ),
        ],
        [
            *_with(_BAD_SIZES[:2], indices=np.zeros((6, 4), int)),
            (ShapeError, "indices must have shape", call((3, 2), indices=[0], output_size=(6,))),
            (TypeError, "must be integers", call((1, 1), indices=[[0.0]], output_size=(6,))),
        ],
        operands=("y",),
        adapter=_unpool,
    ),
]


def _update(mean, var, batch_mean, batch_var, count, **options):
    stats = jaxact.BatchStats(batch_mean, batch_var, count)
    return jaxact.update_running_stats(mean, var, stats, **options)


_NORM = {"operands": ("x", "scale", "bias"), "keeps_type_of_x": True}
_MASK = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0]], bool)

_NORMALIZATIONS = [
    Operator(
        "batch_norm",
        normalization.batch_norm,
        [
            call((4, 2, 3), (3,), (3,)),
            call((3, 2, 2, 3), axis=1, eps=0.5),
            call((5, 3), (3,), (3,), where=_MASK, eps=0.25),
        ],
        [*_BAD_AXES, *_BAD_EPS, *_BAD_MASKS, _BAD_SCALE],
        **_NORM,
    ),
    Operator(
        "batch_norm_inference",
        normalization.batch_norm_inference,
        [call((4, 2, 3), (3,), (3,), (3,), (3,)), call((2, 3), (2,), (2,), axis=0)],
        [
            *_with([*_BAD_AXES, *_BAD_EPS, _BAD_SCALE], (3,), (3,)),
            (ShapeError, r"var must have shape \(3,\)", call((4, 3), (3,), (4,))),
        ],
        operands=("x", "mean", "var", "scale", "bias"),
        positive=("var",),
        keeps_type_of_x=True,
    ),
    Operator(
        "update_running_stats",
        normalization.update_running_stats,
        [
            call(*[(4,)] * 4, count=8.0),
            call(*[(4,)] * 4, count=np.float32([0, 1, 2, 9]), momentum=0.25, unbiased=True),
        ],
        [
            (ValueError, "momentum must lie between", call(*[(4,)] * 4, count=1.0, momentum=90)),
            (ShapeError, r"mean must have shape \(4,\)", call((3,), *[(4,)] * 3, count=1.0)),
            (ShapeError, r"count has shape \(3,\)", call(*[(4,)] * 4, count=np.ones(3))),
        ],
        operands=("mean", "var", "batch_mean", "batch_var"),
        positive=("var", "batch_var"),
        batched=4,
        adapter=_update,
    ),
    Operator(
        "layer_norm",
        normalization.layer_norm,
        [
            call((4, 5), (5,), (5,)),
            call((3, 2, 4), (3, 4), axis=(0, 2)),
            call((2, 3, 7), (), (3, 7), axis=(1, 2), eps=0.5),
            call((3, 37)),
            call((2, 3, 4), (3, 4), (2, 1, 4)),
        ],
        [*_BAD_AXES, *_BAD_EPS, _BAD_SCALE, _REPEATED_AXIS],
        # More rows than one burst of the parameters' sums.
        typical_calls=[call((4, 18, 3), (3,), (3,))],
        **_NORM,
    ),
    Operator(
        "rms_norm",
        normalization.rms_norm,
        [
            call((4, 5), (5,)),
            call((17, 2), axis=0, eps=0.5),
            call((2, 3, 4), (3, 4)),
            call((2, 3, 4), (1, 1, 4)),
        ],
        [*_BAD_AXES, *_BAD_EPS, _BAD_SCALE, _REPEATED_AXIS],
        **_NORM,
    ),
    Operator(
        "group_norm",
        normalization.group_norm,
        [call((4, 3, 4), (4,), (4,), groups=2), call((2, 6, 2, 2), (6,), groups=3, **FIRST)],
        [
            *_with([*_BAD_EPS, _BAD_SCALE], groups=1),
            (ShapeError, "groups=2 does not divide the 3 channels", call((4, 3), groups=2)),
            (ShapeError, "groups must be at least 1", call((4, 3), groups=0)),
            (ShapeError, "x must have rank 2 or more", call((4,), groups=2)),
            (ValueError, "unknown layout", call((4, 3), groups=1, layout="NC")),
        ],
        **_NORM,
    ),
    Operator(
        "lrn",
        normalization.lrn,
        [
            call((4, 6), size=3, alpha=0.5),
            call((5, 2), size=4, alpha=2.0, beta=0.6, k=0.5, axis=0),
            call((2, 3), size=9, alpha=1.0, beta=0.5),
        ],
        [
            *_with(_BAD_AXES, size=3),
            (ShapeError, "size must be at least 1", call((4, 3), size=0)),
            (ValueError, "beta must be a number", call((4, 3), size=3, beta="0.75")),
        ],
        keeps_type_of_x=True,
    ),
]

OPERATORS = {
    operator.name: operator
    for operator in (
        *_ACTIVATIONS,
        *_SOFTMAXES,
        *_LOSSES,
        _ATTENTION,
        *_LINEAR,
        *_POOLS,
        *_NORMALIZATIONS,
    )
}
SAMPLES = [sample for operator in OPERATORS.values() for sample in operator.samples]
TYPICAL = [sample for operator in OPERATORS.values() for sample in operator.typical]

# All activations share one mechanism. Between them these have a slope that comes from the output, a
# parameter, an option, and formulas for a GPU.
FEW_ACTIVATIONS = ("relu", "elu", "gelu", "sigmoid")


def few_activations(samples):
    """The samples, less those of the activations that the few stand for."""
    return [s for s in samples if not s.operator.elementwise or s.operator.name in FEW_ACTIVATIONS]


REPRESENTATIVE = few_activations(TYPICAL)
ONE_EACH = few_activations(operator.samples[0] for operator in OPERATORS.values())
