"""The CUDA back end: Triton kernels, and cuBLAS for the matrix products.

The kernels use only what Triton 3.0 (torch 2.4) and Triton's interpreter both have.
"""

from .deform import deform_backward, deform_forward
from .focal import focal_backward, focal_forward

__all__ = ["deform_backward", "deform_forward", "focal_backward", "focal_forward"]
