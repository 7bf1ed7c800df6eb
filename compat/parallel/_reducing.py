"""Sums gradients across ranks in buckets, while the backward pass that makes them goes on."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils._pytree import tree_leaves


@dataclass
class Reduction:
    average: bool
    predivide_factor: float
    in_float32: bool
    enabled: bool = True
    bucket_size: int = 10_000_000  # in elements
    overlaps: bool = True


class GradientReducer:
    """Reduces after every backward pass that reaches a parameter, for as long as it is alive."""

    def __init__(self, module: nn.Module, reduction: Reduction) -> None:
        self._module = module
        self._reduction = reduction
        self._synchronizes = True
        self._was_called = self._is_spent = False
        self._layout: list[object] = []
        self._buckets: list[list[Tensor]] = []
        self._accumulators: list[object] = []
        self._hooks = ExitStack()
        weakref.finalize(self, self._hooks.close)
        # Autograd holds the running pass, so one that fails is dropped with its graph task.
        self._running: Callable[[], _Pass | None] = lambda: None
        self._follow_the_parameters()

    def before_forward(self, synchronizes: bool) -> None:
        self._synchronizes = synchronizes
        self._was_called, self._is_spent = True, False
        self._follow_the_parameters()

    def after_forward(self, outputs: object) -> None:
        """Begin at the outputs, so that a checkpoint's inner pass does not end the reduction."""
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(_begin, weakref.ref(self)))

    def running_pass(self) -> _Pass | None:
        if not (self._synchronizes and self._reduction.enabled):
            return None
        running = self._running()
        if running is None or running.is_over:
            if self._is_spent:
                return None
            running = _Pass(self._buckets, self._reduction)
            self._running = weakref.ref(running)
            torch.autograd.Variable._execution_engine.queue_callback(running.finish)
        return running

    def note_a_gradient(self) -> None:
        """With `delay_allreduce`, Apex reduced only the first pass after each call."""
        self._is_spent = self._was_called and not self._reduction.overlaps

    def _follow_the_parameters(self) -> None:
        """Scripts unfreeze, add and cast parameters after wrapping."""
        params: list[Tensor] = [param for param in self._module.parameters() if param.requires_grad]
        layout: list[object] = [(id(param), param.dtype, param.device) for param in params]
        if layout == self._layout:
            return
        self._layout = layout
        self._buckets = list(_in_buckets(params, self._reduction.bucket_size))
        # While these live, every gradient is accumulated on one stream: the one current now.
        with torch.enable_grad():
            self._accumulators = [torch.autograd.graph.get_gradient_edge(p).node for p in params]
        self._hooks.close()
        for index, bucket in enumerate(self._buckets):
            hook = functools.partial(_accumulated, weakref.ref(self), index)
            for param in bucket:
                self._hooks.enter_context(param.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]


def _begin(reference: weakref.ref[GradientReducer], grads: object) -> None:
    if reducer := reference():
        reducer.running_pass()


def _accumulated(reference: weakref.ref[GradientReducer], bucket: int, param: Tensor) -> None:
    if (reducer := reference()) and (running := reducer.running_pass()):
        reducer.note_a_gradient()
        running.note(bucket, param)


def _in_buckets(params: list[Tensor], size: int) -> Iterator[list[Tensor]]:
    """In about the order in which a backward pass fills them."""
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for param in reversed(params):
        key = param.device, param.dtype
        bucket, elements = filling.pop(key, ([], 0))
        bucket.append(param)
        if elements + param.numel() >= size:
            yield bucket
        else:
            filling[key] = bucket, elements + param.numel()
    yield from (bucket for bucket, _ in filling.values())


class _Pass:
    """Every rank sends every bucket, in one order, whichever parameters it has used."""

    def __init__(self, buckets: list[list[Tensor]], reduction: Reduction) -> None:
        self._buckets = buckets
        self._reduction = reduction
        self._awaited = [set(map(id, bucket)) for bucket in buckets]
        self._sums: list[_Sum] = []
        self._outdated: set[int] = set()
        self._made_gradients = False
        self.is_over = False

    def note(self, bucket: int, param: Tensor) -> None:
        self._made_gradients = True
        if bucket < len(self._sums):  # Checkpoints that share a parameter each add to it.
            self._outdated.add(bucket)
        self._awaited[bucket].discard(id(param))
        while self._reduction.overlaps and self._awaited[len(self._sums) :][:1] == [set()]:
            self._sums.append(_Sum(self._buckets[len(self._sums)], self._reduction))

    def finish(self) -> None:
        self.is_over = True
        if not self._made_gradients:  # as in `autograd.grad`
            return
        sums = [each for index, each in enumerate(self._sums) if index not in self._outdated]
        for index in (*sorted(self._outdated), *range(len(self._sums), len(self._buckets))):
            sums.append(_Sum(self._buckets[index], self._reduction))
        for each in sums:
            each.write_back()


class _Sum:
    """One bucket on its way. A flag for each parameter tells whether any rank has its gradient."""

    @torch.no_grad()
    def __init__(self, params: list[Tensor], reduction: Reduction) -> None:
        self._params = params
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        flags = grads[0].new_ones(len(params))
        for index, param in enumerate(params):
            if param.grad is None:
                flags[index] = 0
        flat = torch.cat([*(grad.reshape(-1) for grad in grads), flags])
        self._flat = flat.float() if reduction.in_float32 else flat
        # Dividing first keeps half gradients from overflowing.
        self._flat /= dist.get_world_size() if reduction.average else reduction.predivide_factor
        self._work: Any = dist.all_reduce(self._flat, async_op=True)

    @torch.no_grad()
    def write_back(self) -> None:
        self._work.wait()
        sizes = [param.numel() for param in self._params]
        *pieces, flags = self._flat.split_with_sizes([*sizes, len(sizes)])
        # Reading the flags waits for the device, and is needed only where a gradient is missing.
        if any(param.grad is None for param in self._params):
            for param, flag in zip(self._params, flags.tolist(), strict=True):
                if flag and param.grad is None:
                    param.grad = torch.empty_like(param)
        targets, sources = [], []
        for param, piece in zip(self._params, pieces, strict=True):
            if param.grad is not None and param.grad.is_sparse:
                param.grad = piece.view_as(param).to(param.dtype).to_sparse(param.grad.sparse_dim())
            elif param.grad is not None:
                targets.append(param.grad)
                sources.append(piece.view_as(param))
        if targets:
            torch._foreach_copy_(targets, sources)
