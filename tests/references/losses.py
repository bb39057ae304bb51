"""Logsumexp and cross-entropy in float64, with their gradients and the scales of their errors."""

import numpy as np
from scipy import special


def logsumexp(x, axis=None, keepdims=False, where=True):
    return np.logaddexp.reduce(np.where(where, x, -np.inf), axis, keepdims=keepdims)


def cross_entropy(
    logits, labels, axis=-1, where=True, label_smoothing=0.0, class_weights=1, ignore_index=None
):
    axes = np.atleast_1d(axis)

    def flat(x):
        x = np.moveaxis(np.broadcast_to(x, shape), axes, range(-len(axes), 0))
        return x.reshape(*x.shape[: -len(axes)], np.prod(x.shape[-len(axes) :]))

    shape, labels = logits.shape, np.asarray(labels)
    present, logits = flat(where), flat(logits)
    if labels.dtype.kind == "f":
        targets, ignored = flat(labels), False
    else:
        targets, ignored = np.arange(logits.shape[-1]) == labels[..., None], labels == ignore_index
    targets = (1 - label_smoothing) * targets + label_smoothing / present.sum(-1, keepdims=True)
    targets = targets * np.ravel(class_weights)
    log_p = special.log_softmax(np.where(present, logits, -np.inf), -1)
    return np.where(ignored, 0, -(targets * log_p).sum(-1, where=present))


class Truth:
    """For rows along the last axis. Each result is a pair of the true value and its scale."""

    def __init__(self, x):
        x = x.astype(np.float64)
        self._is_top = np.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)
        self._top = x.max(-1)
        shifted = x - self._top[:, None]
        self._rest = np.exp(shifted).sum(-1, where=~self._is_top, keepdims=True)
        self._p, self._surprise = np.exp(shifted) / (1 + self._rest), np.log1p(self._rest) - shifted
        self.spread = np.minimum(-shifted.min(-1), -np.log(np.finfo(np.float32).tiny))

    def logsumexp(self):
        log_total = np.log1p(self._rest[:, 0])
        return (self._top + log_total, abs(self._top) + log_total), (self._p, self._p)

    def cross_entropy(self, targets):
        loss = (targets * self._surprise).sum(-1)
        others = targets.sum(-1, where=~self._is_top, keepdims=True)
        gain = self._p * np.where(self._is_top, others, targets.sum(-1, keepdims=True))
        drop = targets * np.where(self._is_top, self._p * self._rest, 1)
        return (loss, loss), (gain - drop, gain + drop)
