"""The long runs: `python -m tests.fuzz {readers,restyling} --seconds 600`."""

import argparse
import itertools
import signal
import sys
import time
import traceback
from pathlib import Path

from tests.fuzz import readers, restyling
from tests.support.projects import write_files

_CPU_SECONDS_PER_INPUT = 10


class Hang(BaseException):
    """Not an `Exception`, which the command would catch."""


def _hang(*_):
    raise Hang


def _trial(kind, seed):
    """The files of the input, and the function that checks it."""
    if kind == "readers":
        files, flags = readers.make_input(seed)
        return files, lambda: readers.check(files, flags).output
    trial = restyling.make_trial(seed)
    return trial.restyled, lambda: restyling.check(trial)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("kind", choices=["readers", "restyling"])
    parser.add_argument("--seconds", type=float, default=0, help="default: one input")
    parser.add_argument("--seed", type=int, default=0, help="that of the first input")
    parser.add_argument("--keep", type=Path, help="a folder for the inputs that fail")
    args = parser.parse_args()
    signal.signal(signal.SIGPROF, _hang)
    deadline, failures = time.monotonic() + args.seconds, 0
    for seed in itertools.count(args.seed):
        files, check = _trial(args.kind, seed)
        try:
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_INPUT)
            if "this is a bug in ampmigrate" in str(check()):
                print(f"Seed {seed} gave a rewrite that the check of the result rejected.")
        except (Exception, Hang):
            failures += 1
            print(f"Seed {seed} failed.\n{traceback.format_exc()}", flush=True)
            if args.keep:
                write_files(args.keep / str(seed), files)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if time.monotonic() >= deadline:
            break
    print(f"{seed - args.seed + 1} inputs, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
