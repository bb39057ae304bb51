"""The choice among candidates, and what the formulas of all operators are written with."""
