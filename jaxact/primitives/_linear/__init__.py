"""Dense, convolution and transposed convolution."""
