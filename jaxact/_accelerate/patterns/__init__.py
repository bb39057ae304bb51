"""Recognises the operators that trace to loose arithmetic, such as a softmax or a layer norm.

A pattern is a plain function that spells the operator out. Its jaxpr is compared with the program's
in two respects: the arithmetic must be the same, and so must the axes along which it runs. Anything
that only moves data is left out of the first comparison, and enters the second.
"""
