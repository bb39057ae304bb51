"""Windowed primitives take channels-last data. This family moves other data there and back."""
