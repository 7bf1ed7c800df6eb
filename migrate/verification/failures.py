"""Words for a run that failed: what happened, and what to do about it."""

import re

from ..report.display import count
from .records import Run

_LAST_SIGNAL = 31
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*|.*: error: .*)", re.M)
_FILES = re.compile(r'File "(.*)", line')
_REFUSED_WRITE = re.compile(r"(?i)permission denied|read-only file system")
_LIMIT_OF_LAYERS = re.compile(r"Invalid cross-device link|Value too large for defined data type")
_ARRAY_AS_NUMBER = "only 0-dimensional arrays can be converted"
_REMOVED = re.compile(
    r"module '(numpy|torch|collections|PIL)[\w.]*' has no attribute|unrecognized .*--local-rank"
    r"|(No module named|cannot import name .* from) '(imp'|collections'|torch\.|torchvision\.)"
    r"|required: --local_rank|Weights only load failed|view size is not compatible|is now removed"
    r"|argument: 'Loader'|argument 'verbose'|has no attribute 'next'|Legacy autograd function"
    r"|return_complex|only supports boolean masks"
)
_ADVICE = {
    r": error: |Missing (option|argument)": "Put the arguments that it needs after the script.",
    r"\b(RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR)\b": (
        "It needs a launcher: put `torchrun --standalone --nproc-per-node 1` before the script."
    ),
    r"attempted relative import": "Run it as a module, with -m.",
    r"(Import|ModuleNotFound)Error.*\b(_C|_ext|dcn_v2)\b": (
        "Build its extension, or add --extensions, which has stand-ins for the common ones."
    ),
    r"ModuleNotFoundError: No module named '(?!torch\b|apex\b)": (
        "Install that module in this environment, or put its folder on PYTHONPATH."
    ),
    r"FileNotFoundError": "Give it data that exists here; a few synthetic samples are enough.",
}


def crash(run: Run) -> str:
    status = run.status or 0
    how = f"failed with exit status {status}"
    if 0 < status - 128 <= _LAST_SIGNAL:
        how = f"was killed by signal {status - 128}"
    return f"{how} after {count(run.progress, 'step')}"


def last_error(run: Run) -> str:
    errors = _ERROR.findall(run.output)
    # A launcher's own error follows that of its worker.
    own = ("torch.distributed.elastic", "torch.multiprocessing")
    return next((each for each in reversed(errors) if not each.startswith(own)), "")


def cause_of_crash(run: Run) -> str:
    if "since the last update()" in run.output or "is being called after step()" in run.output:
        return "`scaler.update()` is missing, or `unscale_` runs twice before it."
    return last_error(run) or "See the script's output."


def advice_for_original(run: Run, protection: str, has_base: bool, upgrades: bool) -> str:
    error = last_error(run)
    if (files := _FILES.findall(run.output)) and "/apex/amp/" in files[-1]:
        return (
            "The error is inside Apex, parts of which fail on recent torch. Run this where Apex is"
            " not installed, and the original runs on ampmigrate.compat."
        )
    if not upgrades and _REMOVED.search(error):
        return "It was written for older libraries: add --upgrade."
    if protection == "overlay" and _LIMIT_OF_LAYERS.search(error):
        return "The layer that takes its writes cannot do that. Try --no-overlay."
    if protection != "copy" and _REFUSED_WRITE.search(error):
        return (
            "It was kept from changing your files. Give it an output folder inside the project, or"
            " let it write with --allow-writes."
        )
    fix = "Fix that in your files, which both versions come from, and run this again."
    if has_base:
        fix = (
            "Fix that in your files as they are now, and run this again: the original gets such"
            " fixes too. Only a fix to a line that the migration changed needs a commit of its own"
            " on the Apex version, for --base."
        )
    return usual_advice(run) or fix


def usual_advice(run: Run) -> str | None:
    """For failures that come from the arguments or the environment rather than from the code."""
    if _ARRAY_AS_NUMBER in run.output and last_error(run).startswith(("TypeError", "ValueError")):
        return (
            "NumPy 2.4 no longer takes an array of one element for a number. Add `.item()` there,"
            " or install `numpy<2.4`."
        )
    return next((text for sign, text in _ADVICE.items() if re.search(sign, last_error(run))), None)
