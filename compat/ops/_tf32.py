"""Keeps cuBLAS in fp32 where the user allows TF32, which has no more digits than fp16."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# torch has one switch for the whole process, and DataParallel runs a thread for each device.
_lock = threading.RLock()


@contextmanager
def tf32_off() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    with _lock:
        # From torch 2.9 on, the older switch raises once a user has set the newer one.
        newer = hasattr(matmul, "fp32_precision")
        if newer and matmul.fp32_precision == "tf32":
            matmul.fp32_precision = "ieee"
            try:
                yield
            finally:
                # "none" inherits: do not pin a setting that came from torch.backends.
                matmul.fp32_precision = "none"
                if matmul.fp32_precision != "tf32":
                    matmul.fp32_precision = "tf32"
        elif not newer and matmul.allow_tf32:
            before = torch.get_float32_matmul_precision()
            torch.set_float32_matmul_precision("highest")
            try:
                yield
            finally:
                torch.set_float32_matmul_precision(before)
        else:
            yield
