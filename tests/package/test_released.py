"""What jaxact 0.1.0 offered, and what was stored with it, still works."""

import inspect
import json
import operator
import pickle
import pkgutil
from pathlib import Path

import jax
import numpy as np
import pytest
from harness import python
from jax.tree_util import Partial

import jaxact

RELEASED = Path(__file__).with_name("released")
# For each public name, its module and its parameters in that release.
INTERFACE = json.loads((RELEASED / "interface.json").read_text())


@pytest.mark.parametrize("name", INTERFACE)
def test_a_released_name_takes_the_same_arguments_and_loads_from_a_pickle(name):
    value, released = pkgutil.resolve_name(name), INTERFACE[name]
    assert pickle.loads(f"c{released['module']}\n{value.__name__}\n.".encode()) is value
    if released["parameters"]:
        parameters = inspect.signature(value).parameters.values()
        today = [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in parameters]
        assert [p for p in today if p in released["parameters"]] == released["parameters"]


LOADS = """
import pickle, sys

with open(sys.argv[1], "rb") as file:
    stats, records = pickle.load(file)  # Before jaxact is imported.
import jaxact

assert type(stats) is jaxact.BatchStats
running = jaxact.update_running_stats([0.0], [3.0], stats, momentum=0.5)
print(stats.mean, stats.var, stats.count, *running)
print(records[0].operator, records[0].implementation, len(str(records).splitlines()))
"""


def test_statistics_and_an_explanation_load_in_a_new_process():
    """The file holds `batch_norm([[1.0], [3.0]])[1]` and `explain(relu, ones(3))`."""
    output = python("-c", LOADS, RELEASED / "results.pickle").stdout
    assert output.splitlines() == ["[2.] [1.] [2.] [1.] [2.]", "jaxact_relu cpu 2"]


def test_a_new_pickle_names_no_internal_module():
    data = pickle.dumps(
        (jaxact.BatchStats(*np.ones((3, 1))), jaxact.gelu, jaxact.shapes.conv_shape)
    )
    assert b"jaxact._" not in data and b"primitives" not in data and b"shapes._" not in data


def test_a_wrapped_model_loads_with_its_choice():
    """The file holds `wrapped`, as below, and `relu`."""
    wrapped = jaxact.accelerate(Partial(operator.mul, np.float32([2, 3])), skip="norm")
    layer, activation = pickle.loads((RELEASED / "model.pickle").read_bytes())
    assert jax.tree.structure(layer) == jax.tree.structure(wrapped)
    assert activation(layer(np.float32([1, -1]))).tolist() == [2, 0]
