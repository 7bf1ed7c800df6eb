"""Apex's data-parallel wrappers, on torch's `DistributedDataParallel`."""

# No postponed annotations: torch compares those of a communication hook with its own types.
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch._C._distributed_c10d import GradBucket


@dataclass
class _Reduction:
    average: bool
    predivide_factor: float
    in_float32: bool
    enabled: bool = True


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's DDP behind Apex's signature. Inputs are not moved and buffers are not broadcast.

    `delay_allreduce=True` allows unused parameters. The arguments that only tuned Apex's streams,
    bucket order and profiling are accepted and ignored.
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
        with warnings.catch_warnings():
            # Its successor cannot yet leave buffers alone at the start, as Apex did.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            super().__init__(
                module,
                broadcast_buffers=False,
                find_unused_parameters=bool(delay_allreduce),
                # message_size counts elements, here of four bytes.
                bucket_cap_mb=max(1, round(message_size * 4 / 2**20)),
            )
        self._reduction = _Reduction(
            gradient_average, gradient_predivide_factor, allreduce_always_fp32
        )
        self.register_comm_hook(self._reduction, _reduce_bucket)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # A copy has a new reducer, which has no hook.
        self.register_comm_hook(self._reduction, _reduce_bucket)

    def enable_allreduce(self) -> None:
        self._reduction.enabled = True

    def disable_allreduce(self) -> None:
        """Keep gradients local. Unlike `no_sync`, this may be switched after the forward pass."""
        self._reduction.enabled = False


def _reduce_bucket(reduction: _Reduction, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    grads = bucket.buffer()
    if not reduction.enabled:
        devices = [] if grads.device.type == "cpu" else [grads.device]
        unchanged: torch.futures.Future[Tensor] = torch.futures.Future(devices=list(devices))
        unchanged.set_result(grads)
        return unchanged
    total = grads.float() if reduction.in_float32 else grads
    # Dividing before the sum keeps half gradients from overflowing in it.
    total.div_(dist.get_world_size() if reduction.average else reduction.predivide_factor)
    summed = dist.all_reduce(total, async_op=True).get_future()
    reduced: torch.futures.Future[Tensor] = summed.then(lambda done: grads.copy_(done.value()[0]))
    return reduced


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


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []
