"""The long run: `python -m tests.property 0 2000 --save failures`."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from multiprocessing import forkserver
from pathlib import Path

from tests.property.cases import draw
from tests.property.trial import NATIVE_FLOOR, try_case


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.property")
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--save", type=Path, help="keep failures and fallbacks in this folder")
    args = parser.parse_args()
    seeds = range(args.start, args.stop)
    if not seeds:
        parser.error("stop must be greater than start")

    forkserver.set_forkserver_preload(["tests.property.preload"])
    forkserver.ensure_running()
    totals = Counter()
    for seed in seeds:
        case = draw(seed)
        with tempfile.TemporaryDirectory() as folder:
            verdict = try_case(case, Path(folder))
            totals.update(failed=int(bool(verdict.problems)), native=int(verdict.native))
            if verdict.native and not verdict.problems:
                continue
            lines = verdict.problems + verdict.obstacles
            kind = "failed" if verdict.problems else "fallback"
            summary = lines[0].splitlines()[-1] if lines else "no reason given"
            print(f"{kind} {seed}: {summary}", flush=True)
            if args.save:
                Path(folder, "case.txt").write_text("\n".join([repr(case), *lines, ""]))
                shutil.copytree(folder, args.save / f"{kind}-{seed}", dirs_exist_ok=True)

    share = totals["native"] / len(seeds)
    print(f"{len(seeds) - totals['failed']} passed, {totals['failed']} failed, {share:.1%} native")
    return 1 if totals["failed"] or share < NATIVE_FLOOR else 0


if __name__ == "__main__":
    sys.exit(main())
