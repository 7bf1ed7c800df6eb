"""Apex had a compiled `SyncBatchNorm` here beside its Python one. One class serves as both."""

from .sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
