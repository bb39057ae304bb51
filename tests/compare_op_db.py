"""Runs PyTorch's own samples and error inputs, from its `op_db`, through jaxact.

    python tests/compare_op_db.py [--all] [--every-lowering] [--only conv2d ...] [--verbose]

A sample's values and gradients must be PyTorch's in float64, to the bounds of compare_torch.py and
with the lowerings taking turns. The samples are an entry's `reference_inputs`, which add kinks,
infinities and NaNs to its `sample_inputs`. An error input must make jaxact raise, while tracing, an
error that names the operator. op_db_calls.py translates the calls, and op_db_differences.py lists
where jaxact differs on purpose; a listed difference that no longer occurs is a failure too.
"""

import argparse
import collections
import functools
import inspect
import re
import sys
import typing
import warnings
import zlib

import jax
import numpy as np
import torch
from compare_torch import PER_PROGRAM, TOLERANCES, dtype_of, processes
from harness import LOWERINGS, assert_close, run, with_gradients
from op_db_calls import CALLS, NoCounterpart
from op_db_differences import DIFFERENCES, Accepted, Amended, Refused
from torch.testing._internal.common_methods_invocations import op_db

import jaxact
from jaxact.lowering._native.machine import cores

# Without --all, this many different samples of an entry are run at most.
PER_ENTRY = 60
# PyTorch updates these in place, and has no gradients by them.
STATISTICS = ("running_mean", "running_var")
NAMES_AN_OPERATOR = re.compile(rf"({'|'.join([*jaxact.__all__, *jaxact.mx.__all__])}): ")


def short(name):
    return name.removeprefix("nn.functional.")


# Variants for complex numbers or for CUDA alone have no samples in float64 on a CPU.
ENTRIES = {
    short(entry.full_name): entry
    for entry in op_db
    if {short(entry.name), short(entry.full_name)} & CALLS.keys()
    and torch.float64 in entry.supported_dtypes("cpu")
}


def call_of(name):
    return CALLS.get(name) or CALLS[short(ENTRIES[name].name)]


class Case:
    """One of PyTorch's calls, with its arguments by name and its tensors as NumPy arrays."""

    def __init__(self, name, sample):
        self.name, self.sample = name, sample
        self.given = self.bind(sample.input, *sample.args, **sample.kwargs).arguments
        arrays = {k: v.detach().numpy() for k, v in self.given.items() if torch.is_tensor(v)}
        self.operands = {
            k: x for k, x in arrays.items() if x.dtype.kind == "f" and k not in STATISTICS
        }
        self.constants = {k: x for k, x in arrays.items() if k not in self.operands}
        self.options = {k: v for k, v in self.given.items() if k not in arrays}

    def bind(self, *args, **kwargs):
        return inspect.signature(call_of(self.name)).bind(*args, **kwargs)

    def __str__(self):
        shapes = {k: f"{x.dtype}{list(x.shape)}" for k, x in self.arrays.items()}
        return f"{self.name}({', '.join(f'{k}={v}' for k, v in (shapes | self.options).items())})"

    @property
    def arrays(self):
        return self.operands | self.constants

    def __call__(self, constants, *operands):
        """jaxact's results, as a list."""
        arrays = constants | dict(zip(self.operands, operands, strict=True))
        return jax.tree.leaves(call_of(self.name)(**arrays, **self.options))

    def trace(self):
        with jax.enable_x64(True):
            return jax.make_jaxpr(self)(self.constants, *self.operands.values())

    def reference(self, dtype):
        """The arguments of `with_gradients`, and what PyTorch gives for them in float64."""
        arrays = {k: dtype(x) if x.dtype.kind == "f" else x for k, x in self.arrays.items()}
        tensors = {
            k: torch.tensor(x, dtype=self.given[k].dtype, requires_grad=k in self.operands)
            for k, x in arrays.items()
        }
        swapped = {id(self.given[k]): tensor for k, tensor in tensors.items()}
        args = [swapped.get(id(v), v) for v in (self.sample.input, *self.sample.args)]
        kwargs = {k: swapped.get(id(v), v) for k, v in self.sample.kwargs.items()}
        results = ENTRIES[self.name](*args, **kwargs)
        results = list(results) if isinstance(results, tuple) else [results]
        if "norm" in self.name:  # The further results are what the backward pass keeps.
            results = [results[0], *(tensors[k] for k in STATISTICS if k in tensors)]
        values = [y.detach().numpy() for y in results]

        # A result of -inf, such as a masked log-probability, has no derivative to weigh.
        rng = np.random.default_rng(0)
        cotangents = [
            dtype(np.where(y == -np.inf, 0, rng.standard_normal(y.shape)))
            for y in values
            if y.dtype.kind == "f"
        ]
        gradients = torch.autograd.grad(
            results[0],
            [tensors[k] for k in self.operands],
            torch.tensor(np.float64(cotangents[0])),
            materialize_grads=True,
        )
        constants = {k: arrays[k] for k in self.constants}
        args = constants, [arrays[k] for k in self.operands], cotangents
        return args, (values, [g.numpy() for g in gradients])

    def differences(self, kind):
        return [d for d in DIFFERENCES if type(d) is kind and re.fullmatch(d.entries, self.name)]

    def arguments(self, **arrays):
        """All arguments by name, with the defaults and with `arrays` for those of its own."""
        bound = self.bind(**self.arrays | arrays, **self.options)
        bound.apply_defaults()
        return bound.arguments


class Outcome(typing.NamedTuple):
    verdict: str
    # The differences that it took, the option without a counterpart, or a message.
    details: tuple = ()


def is_clear(error):
    return isinstance(error, ValueError | TypeError) and NAMES_AN_OPERATOR.match(str(error))


def check_error_input(case):
    try:
        case.trace()
    except NoCounterpart as option:
        return Outcome("no counterpart", option.args)
    except Exception as error:
        return Outcome("agree" if is_clear(error) else "fail", (repr(error),))
    for difference in case.differences(Accepted):
        if difference.when(**case.arguments()):
            return Outcome("differ", (difference.name,))
    return Outcome("fail", ("PyTorch raises an error and jaxact none.",))


def judge_refusal(case, error):
    for difference in case.differences(Refused) if is_clear(error) else ():
        if difference.when(**case.arguments()) and re.search(difference.message, str(error)):
            return Outcome("differ", (difference.name,))
    return Outcome("fail", (repr(error),))


def judge(case, lowering, args, got, want):
    """Compares with PyTorch's numbers as the listed differences amend them."""
    _, (x, *_), (dy, *_) = args
    (y, *results), (dx, *gradients) = want

    def complaints(differences):
        pair = y, dx
        for difference in differences:
            arguments = case.arguments(x=x) | {"entry": case.name, "dy": dy}
            pair = difference.amend(y=pair[0], dx=pair[1], **arguments)
        amended = [pair[0], *results], [pair[1], *gradients]
        try:
            assert_close(got, amended, TOLERANCES[dtype_of(lowering)], f"on {lowering}")
        except AssertionError as complaint:
            return (str(complaint),)
        return ()

    listed = case.differences(Amended)
    if found := complaints(listed):
        return Outcome("fail", found)
    needed = tuple(d.name for d in listed if complaints([e for e in listed if e is not d]))
    return Outcome("differ" if needed else "agree", needed)


def compare(lowering, cases):
    """Runs the cases as one program, and judges each."""
    dtype = dtype_of(lowering)
    args, wants = zip(*(case.reference(dtype) for case in cases), strict=True)

    def program(*args):
        return [
            with_gradients(functools.partial(case, constants))(operands, cotangents)
            for case, (constants, operands, cotangents) in zip(cases, args, strict=True)
        ]

    with jax.enable_x64(dtype is np.float64):
        results = run(lowering, program, *args)
    rows = zip(cases, args, results, wants, strict=True)
    return [judge(case, lowering, *row) for case, *row in rows]


def sift(cases, limit):
    """The cases to run, in a seeded order, and the outcome of each other one."""
    chosen, outcomes = {}, {}
    for case in (cases[i] for i in np.random.default_rng(0).permutation(len(cases))):
        if len(chosen) == limit:
            outcomes[case] = Outcome("left for --all")
            continue
        try:
            program = str(case.trace())
        except NoCounterpart as option:
            outcomes[case] = Outcome("no counterpart", option.args)
        except Exception as error:
            outcomes[case] = judge_refusal(case, error)
        else:
            key = program, *(zlib.crc32(x.tobytes()) for x in case.arrays.values())
            if chosen.setdefault(key, case) is not case:
                outcomes[case] = Outcome("repeated")
    return list(chosen.values()), outcomes


def check_samples(cases, limit, every_lowering):
    """Each case's outcome: its worst, if it runs on several lowerings."""
    cases, outcomes = sift(cases, limit)
    every_lowering |= len(cases) < len(LOWERINGS)
    runs = collections.defaultdict(list)
    for turn, lowering in enumerate(LOWERINGS):
        share = cases if every_lowering else cases[turn :: len(LOWERINGS)]
        for i in range(0, len(share), PER_PROGRAM):
            batch = share[i : i + PER_PROGRAM]
            for case, outcome in zip(batch, compare(lowering, batch), strict=True):
                runs[case].append(outcome)
        jax.clear_caches()
    for case, each in runs.items():
        outcomes[case] = max(each, key=lambda one: ["agree", "differ", "fail"].index(one.verdict))
    return outcomes


def check_entry(name, limit, every_lowering):
    """Lists the kind of input, the call and the outcome for everything that an entry has."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using padding='same'")
    entry = ENTRIES[name]
    cases = [Case(name, sample) for sample in entry.reference_inputs("cpu", torch.float64)]
    outcomes = check_samples(cases, limit, every_lowering)
    rows = [("samples", str(case), outcomes[case]) for case in cases]
    for error_input in entry.error_inputs("cpu") if entry.error_inputs_func else ():
        case = Case(name, error_input.sample_input)
        rows.append(("error inputs", str(case), check_error_input(case)))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help=f"not only {PER_ENTRY} samples an entry")
    parser.add_argument("--every-lowering", action="store_true", help="run each on all of them")
    parser.add_argument("--only", nargs="+", choices=ENTRIES, metavar="ENTRY", help="entries")
    parser.add_argument("--verbose", action="store_true", help="print every call's outcome")
    parser.add_argument("--jobs", type=int, default=min(cores(), 8), help="processes")
    arguments = parser.parse_args()

    names = arguments.only or list(ENTRIES)
    limit = None if arguments.all else PER_ENTRY
    check = functools.partial(check_entry, limit=limit, every_lowering=arguments.every_lowering)
    totals = collections.defaultdict(collections.Counter)
    taken, lacking, failures = collections.Counter(), collections.Counter(), []
    with processes(arguments.jobs) as pool:
        for name, rows in zip(names, pool.map(check, names), strict=True):
            for inputs, call, (verdict, details) in rows:
                totals[inputs][verdict] += 1
                if verdict == "fail":
                    failures.append(f"{call}: {details[0]}")
                elif verdict == "differ":
                    taken.update(details)
                elif verdict == "no counterpart":
                    lacking[f"{name}, {details[0]}"] += 1
                if arguments.verbose:
                    print(f"{call}: {verdict}", *details, sep="; ", flush=True)

    for difference in DIFFERENCES:
        if taken[difference.name]:
            print(f"differs: {difference.name} ({taken[difference.name]}). {difference.reason}")
        elif not arguments.only:
            failures.append(f"The listed difference '{difference.name}' no longer occurs.")
    for what, count in sorted(lacking.items()):
        print(f"no counterpart: {what} ({count})")
    found = {*ENTRIES, *(short(entry.name) for entry in ENTRIES.values())}
    failures += [f"op_db has no entry {name}." for name in CALLS if name not in found]
    for inputs, counts in totals.items():
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
        print(f"{counts.total()} {inputs}: {verdicts}")
    for failure in failures:
        print(failure)
    print(f"{len(names)} entries of op_db, {len(failures)} failures.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
