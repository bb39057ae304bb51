"""The lowerings of softmax, log-softmax, logsumexp and cross-entropy."""
