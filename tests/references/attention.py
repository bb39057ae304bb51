"""Attention and its gradients in float64, and their error bounds."""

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
):
    allowed = np.ones(shape, bool) & (True if mask is None else np.asarray(mask, bool))
    t, s = np.ogrid[: shape[-2], : shape[-1]]
    if is_causal:
        allowed &= s <= t
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        allowed &= (t - left <= s) & (s <= t + right)
    for positions, lengths in ((t, query_seq_lengths), (s, key_value_seq_lengths)):
        if lengths is not None:
            allowed &= positions < np.asarray(lengths)[..., None, None, None]
    return allowed


class Truth:
    """Inside, every array has its heads before its positions, and the key has the query's heads."""

    def __init__(self, query, key, value, bias=None, *, scale=None, precision=None, **rules):
        self._group, self._bias = query.shape[-2] // key.shape[-2], bias
        self._scale = query.shape[-1] ** -0.5 if scale is None else scale
        self._q = _heads_first(query)
        self._k, self._v = (_heads_first(np.repeat(x, self._group, -2)) for x in (key, value))
        added = 0 if bias is None else np.asarray(bias, np.float64)
        scores = self._scale * self._q @ self._k.mT + added
        allowed = allowed_pairs(scores.shape, **rules) & (added != -np.inf)
        top = scores.max(-1, keepdims=True, where=allowed, initial=-np.inf)
        weights = np.exp(
            scores - np.where(allowed, top, 0), where=allowed, out=np.zeros(scores.shape)
        )
        self._p = weights / np.maximum(weights.sum(-1, keepdims=True), 1)
        sizes = abs(self._scale) * abs(self._q) @ abs(self._k).mT + abs(added)
        self._units = BOUND[0] + BOUND[1] * sizes.max(-1, keepdims=True, where=allowed, initial=0)

    def value(self):
        return _heads_first(self._p @ self._v)

    def value_bound(self):
        return _heads_first(self._units * self._p @ abs(self._v))

    def gradients(self, dy):
        dy = _heads_first(dy)
        slopes = dy @ self._v.mT
        slopes = self._p * (slopes - (self._p * slopes).sum(-1, keepdims=True))
        return self._pull_back(self._top_from_others(slopes, -1), self._p, dy, lambda x: x)

    def gradient_bounds(self, dy):
        dy = abs(_heads_first(dy))
        slopes = dy @ abs(self._v).mT
        slopes = self._p * (slopes + (self._p * slopes).sum(-1, keepdims=True))
        slopes = self._top_from_others(slopes, 1)
        return self._pull_back(self._units * slopes, self._units * self._p, dy, abs)

    def _top_from_others(self, slopes, sign):
        """A row's slopes sum to 0, which gives the largest weight's without cancellation."""
        is_top = np.arange(slopes.shape[-1]) == self._p.argmax(-1, keepdims=True)
        return np.where(is_top, sign * slopes.sum(-1, keepdims=True, where=~is_top), slopes)

    def _pull_back(self, slopes, p, dy, measure):
        def over_groups(x):
            x = _heads_first(x)
            return x.reshape(*x.shape[:-2], -1, self._group, x.shape[-1]).sum(-2)

        results = [
            _heads_first(slopes @ measure(self._scale * self._k)),
            over_groups(slopes.mT @ measure(self._scale * self._q)),
            over_groups(p.mT @ dy),
        ]
        if self._bias is not None:
            full = np.broadcast_shapes((1,) * slopes.ndim, self._bias.shape)
            summed = tuple(axis for axis, size in enumerate(full) if size == 1)
            results.append(slopes.sum(summed).reshape(self._bias.shape))
        return results


def _heads_first(x):
    return np.swapaxes(np.asarray(x, np.float64), -2, -3)


def attention(query, key, value, bias=None, **options):
    return Truth(query, key, value, bias, **options).value()


def share_of_bound(got, true, bound):
    """The worst error over `bound * eps`, beyond underflow and one rounding to half precision."""
    single, own = np.finfo(np.float32), ml_dtypes.finfo(got.dtype)
    allowed = 2.0**20 * float(single.tiny)
    if own.bits == 16:
        allowed += np.ldexp(float(own.eps) / 4, np.frexp(np.maximum(abs(true), float(own.tiny)))[1])
    assert got.shape == true.shape
    excess = np.maximum(abs(got.astype(np.float64) - true) - allowed, 0)
    return np.max(excess / np.maximum(bound * float(single.eps), 1e-300))
