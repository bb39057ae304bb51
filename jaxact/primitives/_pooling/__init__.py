"""Max, average, sum, Lp and adaptive pooling, and unpooling."""
