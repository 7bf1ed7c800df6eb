"""Apex's data-parallel wrappers, on torch's `DistributedDataParallel`."""

# No postponed annotations: torch compares those of a communication hook with its own types.
import warnings
import weakref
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
    # Whether the next backward pass is torch's to handle: it reduces one for each forward pass.
    left_to_torch: bool = False

    def prepare(self, grads: Tensor) -> Tensor:
        """This rank's share of the sum. Dividing first keeps half gradients from overflowing."""
        share = grads.float() if self.in_float32 else grads
        return share.div_(dist.get_world_size() if self.average else self.predivide_factor)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's DDP behind Apex's signature. Inputs are not moved and buffers are not broadcast.

    Unused parameters are allowed, as in Apex. The arguments that only tuned Apex's streams,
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
                find_unused_parameters=True,
                # message_size counts elements, here of four bytes.
                bucket_cap_mb=max(1, round(message_size * 4 / 2**20)),
            )
        self._reduction = _Reduction(
            gradient_average, gradient_predivide_factor, allreduce_always_fp32
        )
        self._attach_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # A copy has new parameters and a new reducer, with no hooks.
        self._attach_hooks()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._reduction.left_to_torch = True
        return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]

    def enable_allreduce(self) -> None:
        self._reduction.enabled = True

    def disable_allreduce(self) -> None:
        """Keep gradients local. Unlike `no_sync`, this may be switched after the forward pass."""
        self._reduction.enabled = False

    def _attach_hooks(self) -> None:
        self._reduction.left_to_torch = False
        self.register_comm_hook(self._reduction, _reduce_bucket)
        params = [param for param in self.module.parameters() if param.requires_grad]
        hook = _OtherBackwardPasses(self._reduction, params)
        for param in params:
            handle = param.register_post_accumulate_grad_hook(hook)
            weakref.finalize(self, handle.remove)


class _OtherBackwardPasses:
    """Reduces after a second backward pass, or one that bypassed the wrapper, as Apex did.

    Torch leaves such gradients local without a word, and the ranks drift apart.
    """

    def __init__(self, reduction: _Reduction, params: list[nn.Parameter]) -> None:
        self.reduction = reduction
        self.params = params
        self.queued_pass: int | None = None

    def __call__(self, param: Tensor) -> None:
        if self.reduction.left_to_torch or not self.reduction.enabled:
            return
        this_pass = torch._C._current_graph_task_id()
        if this_pass != self.queued_pass:
            self.queued_pass = this_pass
            torch.autograd.Variable._execution_engine.queue_callback(self._reduce_all)

    def _reduce_all(self) -> None:
        flat_dist_call([each.grad for each in self.params if each.grad is not None], self._reduce)

    def _reduce(self, grads: Tensor) -> None:
        total = self.reduction.prepare(grads)
        dist.all_reduce(total)
        grads.copy_(total)


def _reduce_bucket(reduction: _Reduction, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    grads = bucket.buffer()
    if bucket.is_last():
        reduction.left_to_torch = False
    if not reduction.enabled:
        devices = [] if grads.device.type == "cpu" else [grads.device]
        unchanged: torch.futures.Future[Tensor] = torch.futures.Future(devices=list(devices))
        unchanged.set_result(grads)
        return unchanged
    summed = dist.all_reduce(reduction.prepare(grads), async_op=True).get_future()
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
