"""Recognises the gradients that JAX has taken inside the wrapped function."""
