"""Softmax, log-softmax, logsumexp and cross-entropy."""
