"""The lowerings of softmax and log-softmax."""
