"""Attention and its gradients in float64, and their error bounds."""

import jax
import ml_dtypes
import numpy as np

# A row's terms may be off by (constant + factor * size) * eps * scale; see docs/attention.md.
BOUND = (16, 2)


def allowed_pairs(
    shape,
    mask=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
):
    allowed = np.ones(shape, bool) & (True if mask is None else np.asarray(mask, bool))
    t, s = np.ogrid[: shape[-2], : shape[-1]]
    place = t + np.asarray(query_offset, np.int64)[..., None, None, None]
    if is_causal:
        allowed &= s <= place
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        allowed &= (place - left <= s) & (s <= place + right)
    for positions, lengths in ((t, query_seq_lengths), (s, key_value_seq_lengths)):
        if lengths is not None:
            allowed &= positions < np.asarray(lengths)[..., None, None, None]
    return allowed


def dropout_factors(shape, rate, key):
    """0 or `1 / (1 - rate)` for each weight: the draws that docs/attention.md specifies."""
    with jax.ensure_compile_time_eval():
        seeds = np.asarray(jax.random.bits(key, (*shape[:-1], 1), np.uint32))
    bits = seeds ^ np.arange(shape[-1], dtype=np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return (bits >> 8 >= round(rate * 2**24)) / (1 - rate or 1)


class Truth:
    """Inside, every array has its heads before its positions, and the key has the query's heads.

    The last column of the weights is the sink's.
    """

    def __init__(
        self,
        query,
        key,
        value,
        bias=None,
        sinks=None,
        *,
        scale=None,
        soft_cap=None,
        dropout_rate=0,
        dropout_key=None,
        precision=None,
        **rules,
    ):
        self._group, self._bias, self._sinks = query.shape[-2] // key.shape[-2], bias, sinks
        self._scale = query.shape[-1] ** -0.5 if scale is None else scale
        self._q = _heads_first(query)
        self._k, self._v = (_heads_first(np.repeat(x, self._group, -2)) for x in (key, value))
        scores = self._scale * self._q @ self._k.mT
        sizes = abs(self._scale) * abs(self._q) @ abs(self._k).mT
        self._cap_slopes, self._factors = 1, 1
        if soft_cap is not None:
            self._cap_slopes = np.cosh(np.clip(scores / soft_cap, -300, 300)) ** -2
            scores, sizes = soft_cap * np.tanh(scores / soft_cap), sizes * (2 + 1 / soft_cap)
        if dropout_rate:
            self._factors = dropout_factors(scores.shape, dropout_rate, dropout_key)
        added = 0 if bias is None else np.asarray(bias, np.float64)
        allowed = allowed_pairs(scores.shape, **rules) & (added != -np.inf)
        sink = np.asarray(-np.inf if sinks is None else sinks, np.float64)[..., None, None]
        sink = np.broadcast_to(sink, (*scores.shape[:-1], 1))
        scores, sizes, allowed = (
            np.concatenate(pair, -1)
            for pair in [
                (scores + added, sink),
                (sizes + abs(added), abs(sink)),
                (allowed, sink != -np.inf),
            ]
        )
        top = scores.max(-1, keepdims=True, where=allowed, initial=-np.inf)
        weights = np.exp(
            scores - np.where(allowed, top, 0), where=allowed, out=np.zeros(scores.shape)
        )
        total = np.maximum(weights.sum(-1, keepdims=True), 1)
        self._p, self._logsumexp = weights / total, top + np.log(total)
        self._kept = self._p[..., :-1] * self._factors
        self._units = BOUND[0] + BOUND[1] * sizes.max(-1, keepdims=True, where=allowed, initial=0)

    def value(self):
        return _heads_first(self._kept @ self._v)

    def value_bound(self):
        return _heads_first(self._units * self._kept @ abs(self._v))

    def residual(self):
        return _heads_first(self._logsumexp)[..., 0]

    def residual_bound(self):
        return _heads_first(self._units)[..., 0]

    def gradients(self, dy):
        dy = _heads_first(dy)
        return self._pull_back(self._slopes(dy, self._v, -1), self._kept, dy, lambda x: x)

    def gradient_bounds(self, dy):
        dy = abs(_heads_first(dy))
        slopes = self._slopes(dy, abs(self._v), 1)
        return self._pull_back(self._units * slopes, self._units * self._kept, dy, abs)

    def _slopes(self, dy, value, sign):
        slopes = np.insert(dy @ value.mT * self._factors, value.shape[-2], 0, -1)
        slopes = self._p * (slopes + sign * (self._p * slopes).sum(-1, keepdims=True))
        return self._top_from_others(slopes, sign)

    def _top_from_others(self, slopes, sign):
        """A row's slopes sum to 0, which gives the largest weight's without cancellation."""
        is_top = np.arange(slopes.shape[-1]) == self._p.argmax(-1, keepdims=True)
        return np.where(is_top, sign * slopes.sum(-1, keepdims=True, where=~is_top), slopes)

    def _pull_back(self, slopes, p, dy, measure):
        def over_groups(x):
            x = _heads_first(x)
            return x.reshape(*x.shape[:-2], -1, self._group, x.shape[-1]).sum(-2)

        slopes, sink_slopes = slopes[..., :-1], slopes[..., -1].sum(-1)
        of_products = slopes * self._cap_slopes
        results = [
            _heads_first(of_products @ measure(self._scale * self._k)),
            over_groups(of_products.mT @ measure(self._scale * self._q)),
            over_groups(p.mT @ dy),
        ]
        for terms, operand in (slopes, self._bias), (sink_slopes, self._sinks):
            if operand is not None:
                full = np.broadcast_shapes((1,) * terms.ndim, np.shape(operand))
                summed = tuple(axis for axis, size in enumerate(full) if size == 1)
                results.append(terms.sum(summed).reshape(np.shape(operand)))
        return results


def _heads_first(x):
    return np.swapaxes(np.asarray(x, np.float64), -2, -3)


def attention(query, key, value, bias=None, sinks=None, return_residual=False, **options):
    truth = Truth(query, key, value, bias, sinks, **options)
    return (truth.value(), truth.residual()) if return_residual else truth.value()


def share_of_bound(got, true, bound):
    """The worst error over `bound * eps`, beyond underflow and one rounding to half precision."""
    single, own = np.finfo(np.float32), ml_dtypes.finfo(got.dtype)
    allowed = 2.0**20 * float(single.tiny)
    if own.bits == 16:
        allowed += np.ldexp(float(own.eps) / 4, np.frexp(np.maximum(abs(true), float(own.tiny)))[1])
    assert got.shape == true.shape
    excess = np.maximum(abs(got.astype(np.float64) - true) - allowed, 0)
    return np.max(excess / np.maximum(bound * float(single.eps), 1e-300))
