"""Ops that compute in fp32 under any autocast or input dtype, and differentiate twice."""

from ._backends import backend
from ._batch_norm import batch_norm
from ._batch_norm_modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    SyncBatchNorm,
    convert_batchnorm,
)
from ._deform_conv import deform_conv2d
from ._deform_modules import DCN, DCNv2
from ._focal_loss import SigmoidFocalLoss, sigmoid_focal_loss

__all__ = [
    "DCN",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DCNv2",
    "SigmoidFocalLoss",
    "SyncBatchNorm",
    "backend",
    "batch_norm",
    "convert_batchnorm",
    "deform_conv2d",
    "sigmoid_focal_loss",
]
