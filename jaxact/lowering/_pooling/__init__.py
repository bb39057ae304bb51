"""The lowerings of pooling."""
