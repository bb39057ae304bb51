"""The choice among candidates, and what the formulas of all families are written with."""
