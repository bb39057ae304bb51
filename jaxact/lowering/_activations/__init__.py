"""The lowerings of the activations, and the arithmetic that their formulas are built from."""
