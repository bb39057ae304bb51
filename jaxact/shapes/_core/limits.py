"""How much work a call's integer arguments may ask for, beyond what its arrays hold.

The limits lie far above real use. They turn a slip, such as a size given in the wrong argument,
into an error while tracing instead of gigabytes of padding.
"""

import math

from jaxact.shapes._core.arguments import checked_shape
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import Dim, is_static

_LARGEST_GROWTH = 2**14
# Any call may have this many, however small its arrays.
_FREE_PIXELS = 2**22
_FREE_READS = 2**28


class LimitError(ShapeError):
    """A call that is well defined, but asks for too much."""


def check_growth(name: str, geometry: Geometry, given: Dim, arguments: str) -> None:
    """Checks a call whose arrays have `given` pixels or taps. `arguments` are those to blame."""
    if not is_static(given, *geometry.padded, *geometry.covered):
        return
    sizes = checked_shape(name, map(max, geometry.padded, geometry.covered))
    most = max(_FREE_PIXELS, _LARGEST_GROWTH * given)
    if max(math.prod(sizes), *sizes) > most:
        raise LimitError(
            f"{name}: this call spreads {given} pixels over the spatial shape {sizes}, and at most "
            f"{most} are allowed for so few. Check {arguments}."
        )


def check_reads(name: str, geometry: Geometry) -> None:
    """Checks that a pool's windows do not read vastly more padding than any could read data."""
    reads, pixels = math.prod(geometry.outputs) * geometry.taps, math.prod(geometry.inputs)
    if is_static(reads, pixels) and reads > (most := max(_FREE_READS, _LARGEST_GROWTH * pixels**2)):
        raise LimitError(
            f"{name}: the windows over {pixels} pixels hold {reads} entries, nearly all of them "
            f"padding, and at most {most} are allowed. Check window and padding."
        )
