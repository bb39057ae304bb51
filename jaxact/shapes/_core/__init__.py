"""What the shape rules of all operators are written with."""
