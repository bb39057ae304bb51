"""Takes attributes as MXNet's symbol files spell them: every one is a string there."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxact.primitives._core.arguments import Operand
from jaxact.shapes._core.arguments import flag

_P = ParamSpec("_P")
_T = TypeVar("_T")


def takes_symbol_attributes(operator: Callable[_P, _T]) -> Callable[_P, _T]:
    """Lets each argument but the arrays be a string such as "False", "64" or "(3, 3)"."""
    signature = inspect.signature(operator)

    @functools.wraps(operator)
    def parsing(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not any(isinstance(value, str) for value in (*args, *kwargs.values())):
            return operator(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        for argument, value in call.arguments.items():
            kind = signature.parameters[argument].annotation
            if isinstance(value, str) and kind not in (str, Operand, Operand | None):
                call.arguments[argument] = parsed = _parse(value)
                if kind in (bool, bool | None):
                    flag(operator.__name__, argument, parsed)
        return operator(*call.args, **call.kwargs)

    return parsing


def _parse(text: str) -> object:
    """The value that `text` spells. Anything else, such as a layout, is left for its reader."""
    # Python 2 wrote long integers as "3L", and C++ writes "true".
    literal = re.sub(r"(?<=\d)L\b", "", text.strip()).capitalize()
    try:
        return ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return text
