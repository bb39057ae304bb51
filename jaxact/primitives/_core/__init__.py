"""The machinery that builds a primitive and registers its rules, for all operators."""
