"""What the shape rules of all families are written with."""
