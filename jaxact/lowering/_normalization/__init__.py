"""The lowerings of batch, group, layer and RMS normalisation."""
