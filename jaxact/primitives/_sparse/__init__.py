"""Products with a sparse matrix. `dense` and `accelerate` are the ways to them."""
