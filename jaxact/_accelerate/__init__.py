"""Runs existing JAX programs on jaxact's operators."""
