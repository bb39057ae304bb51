"""Runs the examples that need no network."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT

EXAMPLES = ROOT / "examples"


def data_parallel(processes):
    """The loss and the running variance at each report."""
    command = [sys.executable, EXAMPLES / "data_parallel.py", f"--processes={processes}"]
    environment = {**os.environ, "PYTHONWARNINGS": "error", "JAX_NUM_CPU_DEVICES": "1"}
    output = subprocess.check_output(command, env=environment, text=True, timeout=600)
    assert f"devices: {processes}, processes: {processes}" in output
    return np.array(re.findall(r"loss (\S+), running variance (\S+)", output), float)


@pytest.mark.thorough
def test_two_processes_train_as_one_does():
    two, one = data_parallel(2), data_parallel(1)
    assert two.shape == (4, 2) and two[-1, 0] < 0.5 * np.log(2)
    np.testing.assert_allclose(two, one, rtol=1e-3)
