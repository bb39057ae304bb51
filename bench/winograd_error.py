"""Prints the float32 error of a 3×3 convolution in Winograd's form and in the direct form."""

from typing import Any

import jax
import numpy as np

import jaxact

CHANNELS = (64, 256, 512)


def results(x: Any, kernel: Any, dy: Any, *, precision: str | None = None) -> list[np.ndarray]:
    """The value and both gradients."""
    y, pullback = jax.vjp(lambda *a: jaxact.conv(*a, padding=1, precision=precision), x, kernel)
    return [np.asarray(result, np.float64) for result in (y, *pullback(dy))]


def main() -> None:
    rng = np.random.default_rng(0)
    print("| channels | form | value | data gradient | kernel gradient |\n|---|---|---|---|---|")
    for channels in CHANNELS:
        image, kernel = (8, 28, 28, channels), (3, 3, channels, channels)
        arrays = [rng.standard_normal(shape, np.float32) for shape in (image, kernel, image)]
        assert {use.form for use in jaxact.explain(jaxact.conv, *arrays[:2])} == {"winograd_kernel"}
        with jax.enable_x64(True):
            exact = results(*(array.astype(np.float64) for array in arrays))
        for form, precision in ("Winograd's", None), ("direct", "highest"):
            pairs = zip(results(*arrays, precision=precision), exact, strict=True)
            cells = [f"{np.linalg.norm(y - true) / np.linalg.norm(true):.1e}" for y, true in pairs]
            print(f"| {channels} | {form} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
