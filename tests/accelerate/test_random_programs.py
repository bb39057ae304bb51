"""One of the random programs for each kind of layer."""

import pytest
import random_programs


@pytest.mark.parametrize("seed", range(len(random_programs.LAYERS)))
@pytest.mark.many_cases
def test_a_random_program_computes_the_same(seed):
    random_programs.check(seed)
