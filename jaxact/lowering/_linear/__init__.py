"""The lowerings of dense and convolution."""
