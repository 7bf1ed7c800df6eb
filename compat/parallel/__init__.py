"""`apex.parallel`. As in Apex, `LARC` is a module here, which holds the class of that name."""

from torch.distributed import ReduceOp

from ..unsupported import missing_attribute
from . import LARC, optimized_sync_batchnorm
from .distributed import DistributedDataParallel, Reducer
from .sync_batchnorm import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "optimized_sync_batchnorm",
]


def __getattr__(name: str) -> object:
    raise missing_attribute(__name__, name)
