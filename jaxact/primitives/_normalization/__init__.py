"""Batch, group, layer and RMS normalisation."""
