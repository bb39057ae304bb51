"""Windowed primitives take channels-last data. These move other data there and back."""
