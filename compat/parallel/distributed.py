"""Apex's data-parallel wrappers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..apex_C import flatten as flatten
from ..apex_C import unflatten as unflatten
from ._reducing import GradientReducer, Reduction

# Wrappers that release 049987a pickled name these two. Only the first is read.
_Reduction = _reduce_bucket = Reduction


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages whichever gradients a backward pass makes. Inputs and buffers are left alone.

    It is torch's class for `isinstance` and `no_sync` only. torch's reducer must know, after the
    forward pass, which parameters will get a gradient, and Apex's never had to. The arguments that
    only tuned Apex's streams, bucket order and profiling are accepted and ignored.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: bool | None = None,
        allreduce_trigger_params: object = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: object = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: object = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is not supported. Use delay_allreduce=True instead.")
        if retain_allreduce_buffers or allreduce_communicators is not None:
            raise NotImplementedError(
                "ampmigrate.compat does not provide retain_allreduce_buffers and "
                "allreduce_communicators. Use gradient_as_bucket_view and process_group of "
                "torch.nn.parallel.DistributedDataParallel instead."
            )
        nn.Module.__init__(self)
        self.module = module
        self.device_ids = self.output_device = None
        self.require_backward_grad_sync = True
        self._reduction = Reduction(
            gradient_average,
            gradient_predivide_factor,
            allreduce_always_fp32,
            bucket_size=message_size,
            overlaps=not delay_allreduce,
        )
        flat_dist_call(module.parameters(), dist.broadcast, (0,))
        self._attach()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("process_group", "_reducer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        self._attach()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.module(*inputs, **kwargs)
        self._reducer.before_forward(synchronizes=self.require_backward_grad_sync)
        outputs = self.module(*inputs, **kwargs)
        self._reducer.after_forward(outputs)
        return outputs

    def enable_allreduce(self) -> None:
        self._reduction.enabled = True

    def disable_allreduce(self) -> None:
        """Keep gradients local. Unlike `no_sync`, this may be switched after the forward pass."""
        self._reduction.enabled = False

    @property
    def _disable_allreduce(self) -> bool:
        """Scripts also set Apex's flag directly."""
        return not self._reduction.enabled

    @_disable_allreduce.setter
    def _disable_allreduce(self, is_disabled: bool) -> None:
        self._reduction.enabled = not is_disabled

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "Apex's DistributedDataParallel has neither join nor communication hooks. "
            "Use torch.nn.parallel.DistributedDataParallel for them."
        )

    join = join_hook = register_comm_hook = _refuse

    def _attach(self) -> None:
        self.process_group = dist.distributed_c10d._get_default_group()
        self._reducer = GradientReducer(self.module, self._reduction)


class Reducer:
    """Averages a module's gradients, or a list of tensors, across ranks when `reduce` is called."""

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Any]) -> None:
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            flat_dist_call(list(self.module.parameters()), dist.broadcast, (0,))
        else:
            self.grads = _tensors_in(module_or_grads_list)

    def reduce(self) -> None:
        grads = self.grads
        if self.module is not None:
            grads = [param.grad for param in self.module.parameters() if param.grad is not None]
        flat_dist_call(grads, dist.all_reduce)


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor],
    call: Callable[..., object],
    extra_args: Iterable[object] | None = None,
) -> None:
    """Apply a collective to `tensors` in place, once per dtype. `all_reduce` gives the mean."""
    buckets: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        buckets[tensor.device, tensor.dtype].append(tensor)
    for bucket in buckets.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat /= dist.get_world_size()
        pieces = flat.split([tensor.numel() for tensor in bucket])  # type: ignore[no-untyped-call]
        shaped = [piece.view_as(tensor) for piece, tensor in zip(pieces, bucket, strict=True)]
        torch._foreach_copy_(bucket, shaped)


def split_half_float_double(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    dtypes = (torch.float16, torch.float32, torch.float64)
    buckets = ([tensor for tensor in tensors if tensor.dtype == dtype] for dtype in dtypes)
    return list(filter(None, buckets))


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []
