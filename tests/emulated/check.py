"""Runs native_cases.py with each kernel's call sent to another program, such as an emulator.

JAX itself stays on this machine, since emulating its compiler would take hours.
Usage: check.py SEED ROUNDS COMMAND..., where the command starts a build of run_kernel.cc.
"""

import sys

import native_cases
from elsewhere import send_calls_to

from jaxact.lowering._native import machine


def main(seed, rounds, command):
    ran = set()
    send_calls_to(command, lambda kernel, _: ran.add(kernel))
    arm = machine.Machine(lanes=4, cores=2, fuses_multiply_add=True, multiplies_bfloat16=False)
    machine.current = lambda: arm
    assert not native_cases.check_rounds(seed, rounds), "A kernel ran on this machine."
    native_cases.assert_all_ran(ran)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
