"""Runs the tests and benchmarks that need a GPU, and prints tables for docs/benchmarks.md.

Start it with scripts/test-gpu. Exit status: 0 if all passed, 1 if not, 2 if there is no GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from tests.gpu.device import EMULATION_VARIABLE

KERNEL_TESTS = ("triton", "triton_gpu", "selfcheck", "tf32", "registration")
SECONDS_TO_REPORT = 10


class Stage(NamedTuple):
    name: str
    args: list[str]  # Python's
    share: int  # of the time. What a stage leaves goes to the later ones.
    is_benchmark: bool = False


class Result(NamedTuple):
    stage: Stage
    outcome: str
    seconds: float
    output: str


def stages(emulated):
    workers = max(1, min(12, len(os.sched_getaffinity(0)) * 3 // 4))
    pytest = ["-m", "pytest", "-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider"]
    # Emulation computes as a CPU does, so its benchmarks are only tried, and briefly.
    module = ["-m", "ampmigrate", "run", "--emulate-cuda", "-m"] if emulated else ["-m"]
    cases, rounds = (["--runs=1", "--only=56x56"], "2") if emulated else ([], "40")

    def tests(*paths):
        return [*pytest, f"--numprocesses={workers if workers > 1 else 0}", *paths]

    ops = [*module, "benchmarks.ops", "--device=cuda", *cases]
    shim = [*module, "benchmarks.shim_step", "--device=cuda", "--rounds", rounds]
    return [
        Stage("oracle", tests("tests/gpu/test_oracle_programs.py"), 5),
        Stage("emulation", tests("tests/gpu/test_emulation_is_true.py"), 3),
        Stage("commands", tests("tests/gpu/test_doctor_and_verify.py"), 3),
        Stage("kernels", tests(*(f"tests/compat/ops/test_{name}.py" for name in KERNEL_TESTS)), 5),
        Stage("apex", tests("tests/gpu/real_apex"), 6),
        Stage("shim-speed", shim, 1, is_benchmark=True),
        Stage("ops-speed", ops, 3, is_benchmark=True),
    ]


def run(stage, limit, logs, variables):
    output, errors = logs / f"{stage.name}.out", logs / f"{stage.name}.err"
    started = time.time()
    with output.open("wb") as stdout, errors.open("wb") as stderr:
        process = subprocess.Popen(
            [sys.executable, "-u", *stage.args],
            env={**os.environ, **variables},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        outcome = "passed" if process.wait(max(limit, 0)) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
    finally:
        stop(process)
    text = output.read_text(errors="replace")
    if outcome != "passed":
        print(*(text + errors.read_text(errors="replace")).splitlines()[-60:], sep="\n")
    return Result(stage, outcome, time.time() - started, text)


def stop(process):
    """Interrupt it first, so that pytest reports the failures that it has seen."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                continue


def report(results, emulated):
    device = "No GPU: CUDA was emulated" if emulated else torch.cuda.get_device_name()
    print(f"\n{device}. torch {torch.__version__}, CUDA {torch.version.cuda}.\n")
    print("| Stage | Outcome | Seconds | Tests |\n|---|---|---|---|")
    for stage, outcome, seconds, output in results:
        counts = "" if stage.is_benchmark else output.strip().rpartition("\n")[2].split(" in ")[0]
        print(f"| {stage.name} | {outcome} | {seconds:.0f} | {counts} |")
    for stage, _, _, output in results:
        if stage.is_benchmark and not emulated:
            body = output if "|---" in output else f"```\n{output}```"
            print(f"\n### {stage.name}\n\n{body}")


def main():
    parser = argparse.ArgumentParser("scripts/test-gpu", description=__doc__.splitlines()[0])
    names = [stage.name for stage in stages(emulated=False)]
    parser.add_argument("--only", choices=names, action="append", help="default: every stage")
    parser.add_argument("--emulate-cuda", action="store_true", help="try the plumbing on the CPU")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    parser.add_argument("--logs", type=Path, default="build/test-gpu", help="each stage's output")
    parser.add_argument("--started", type=float, default=time.time(), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.emulate_cuda and not torch.cuda.is_available():
        parser.exit(2, "test-gpu: torch sees no GPU, so nothing was tested.\n")

    # Asking NVML rather than CUDA leaves a process free to fork.
    variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}
    if args.emulate_cuda:
        variables |= {EMULATION_VARIABLE: "1", "TRITON_INTERPRET": "1"}
    args.logs.mkdir(parents=True, exist_ok=True)
    deadline = args.started + 60 * args.minutes - SECONDS_TO_REPORT
    chosen = [stage for stage in stages(args.emulate_cuda) if stage.name in (args.only or names)]
    results = []
    for index, stage in enumerate(chosen):
        print(f"{stage.name}...", flush=True)
        # It may run over, until the later stages have only half of their shares left.
        later = sum(each.share for each in chosen[index + 1 :])
        limit = (deadline - time.time()) * (1 - later / (later + stage.share) / 2)
        results.append(run(stage, limit, args.logs, variables))
    report(results, args.emulate_cuda)
    sys.exit(any(result.outcome != "passed" for result in results))


if __name__ == "__main__":
    main()
