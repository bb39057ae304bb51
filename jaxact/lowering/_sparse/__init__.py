"""The lowerings of the products with a sparse matrix."""
