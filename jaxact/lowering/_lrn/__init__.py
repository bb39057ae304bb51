"""The lowerings of local response normalisation."""
