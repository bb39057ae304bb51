"""The lowerings of attention."""
