"""Small functions that go into the user's file, where no one expression of torch will do."""

SMOOTHED_CROSS_ENTROPY = '''\
def smoothed_cross_entropy(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False):
    """The loss of each row, in float32. It is 0 for padding."""
    return torch.nn.functional.cross_entropy(
        logits.float(),
        labels,
        ignore_index=padding_idx,
        label_smoothing=smoothing,
        reduction="none",
    )'''

_ADD_STEPS = """\
        groups = saved["param_groups"]
        steps = {key: group.get("step", 0) for group in groups for key in group["params"]}
        state = {key: {"step": steps[key], **own} for key, own in saved["state"].items() if own}"""

ACCEPT_APEX_CHECKPOINTS = f'''\
def accept_apex_checkpoints(optimizer):
    """Lets it resume from Apex's FusedAdam, which kept the step count in each parameter group."""

    def add_steps(_, saved):
{_ADD_STEPS}
        return {{**saved, "state": state}}

    optimizer.register_load_state_dict_pre_hook(add_steps)
    return optimizer'''

# A registry may subclass what it holds, or pick the options by its signature.
RESUMABLE_ADAMW = f'''\
class ResumableAdamW(torch.optim.AdamW):
    """AdamW with no decay by default. It also resumes from checkpoints of Apex's FusedAdam."""

    def __init__(
        self, params, lr=1e-3, *, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False
    ):
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def load_state_dict(self, saved):
{_ADD_STEPS}
        super().load_state_dict({{**saved, "state": state}})'''

WITH_LOCAL_BUFFERS = '''\
def with_local_buffers(wrapper):
    """Lets each rank keep its own buffers, such as the statistics of batchnorm."""
    wrapper.broadcast_buffers = False
    return wrapper'''

OWN_WRAPPER = "DelayedDistributedDataParallel"
# Apex's own `delay_allreduce`, which also averaged only once for each call of the wrapper. Since
# torch 2.0 `zero_grad` leaves None, so the ranks must first agree on which gradients exist.
DELAYED_DDP = f'''\
class {OWN_WRAPPER}(torch.nn.Module):
    """Averages the gradients over all ranks after a backward pass, however the loss was made."""

    def __init__(self, module):
        import weakref

        super().__init__()
        self.module, self._is_due = module, False
        queue = weakref.WeakMethod(self._queue_averaging)  # or the model would never be freed
        for p in module.parameters():
            weights = p.data.contiguous()
            torch.distributed.broadcast(weights, 0)
            p.data.copy_(weights)
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(lambda _: queue() and queue()())

    def forward(self, *args, **kwargs):
        output = self.module(*args, **kwargs)
        self._is_due = True
        return output

    def _queue_averaging(self):
        if self._is_due:  # once for each call of the wrapper
            self._is_due = False
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self):
        params = list(self.parameters())
        counts = torch.tensor([int(p.grad is not None) for p in params], device=params[0].device)
        torch.distributed.all_reduce(counts)  # another rank may have used other parameters
        used = [p for p, count in zip(params, counts.tolist()) if count]
        for p in used:
            if p.grad is None:
                p.grad = torch.zeros_like(p)
        flat = torch.cat([p.grad.data.reshape(-1) for p in used])
        torch.distributed.all_reduce(flat.div_(torch.distributed.get_world_size()))
        for p, mean in zip(used, flat.split([p.numel() for p in used])):
            p.grad.data.copy_(mean.view_as(p))'''

CAST_DECORATOR = '''\
def {name}(function):
    """Under autocast, casts the floating-point arguments of the function to {dtype}."""
    import functools

    def cast(value):
        if type(value) in (list, tuple) and value and all(map(torch.is_tensor, value)):
            return type(value)(map(cast, value))
        if torch.is_tensor(value) and value.is_floating_point():
            return value.{cast} if torch.is_autocast_enabled(value.device.type) else value
        return value

    @functools.wraps(function)
    def with_casts(*args, **kwargs):
        return function(*map(cast, args), **{{key: cast(value) for key, value in kwargs.items()}})

    return with_casts'''
