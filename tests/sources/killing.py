"""Runs a step in a child process that fails, or is killed, at its nth call to the file system."""

import errno
import io
import itertools
import os
import signal
import sys
import warnings

import pytest

from ampmigrate.sources import WriteError

_MODULES = {"posix", "io", "_io", "fcntl"}
_CHANGING = {"open", "write", "flush", "fsync", "replace", "unlink", "utime", "chmod", "chown"}
_OTHERS = {"stat", "read", "close", "__exit__", "flock"}
FINISHED, FAILED, NOT_REACHED, CRASHED = range(4)
KILLED = -signal.SIGKILL


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def _touches_files(function, names):
    is_method = isinstance(getattr(function, "__self__", None), io.IOBase)
    return function.__name__ in names and (is_method or function.__module__ in _MODULES)


def disturbed(step, index, disturb, expected):
    """How the child ended. `expected` is the exception by which `step` may report a failure."""
    calls = itertools.count()
    # A kill at a call that changes nothing leaves the same files as one at the next call.
    names = _CHANGING if disturb is kill else _CHANGING | _OTHERS

    def watch(frame, event, function):
        # A profiler sees every call into C, so the test needs no list of the places that make one.
        if event == "c_call" and _touches_files(function, names) and next(calls) == index:
            disturb()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Other tests leave idle threads.
        child = os.fork()
    if not child:
        status = CRASHED
        try:
            sys.setprofile(watch)
            step()
            sys.setprofile(None)
            status = FINISHED if next(calls) > index else NOT_REACHED
        except expected:
            status = FAILED
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == CRASHED:
        pytest.fail(f"an unexpected exception followed call {index}")
    return status


def kill_at_rename(step, count):
    """Run `step` in a child, which dies once it has renamed `count` files."""

    def doomed():
        rename, renames = os.replace, itertools.count()
        os.replace = lambda *paths: kill() if next(renames) == count else rename(*paths)
        step()

    assert disturbed(doomed, -1, kill, WriteError) == KILLED
