"""The activations. `operators.py` gives each its primitives; the other files declare them."""
