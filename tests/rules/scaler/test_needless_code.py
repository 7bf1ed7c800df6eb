"""Ordinary code gets no fallback, guard or helper that it can be shown not to need."""

import pytest

from tests.rules.scaler.test_native_outcomes import compare
from tests.support.migrating import migrated

OWN_SCALER = """
fp16 = len(sys.argv) == 1
NATIVE = {}
net = network()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
if fp16:
    net, opt = amp.initialize(net, opt, verbosity=0)
for x in BATCHES:
    loss = mse_loss(net(x), x)
    if fp16 and NATIVE:
        own.scale(loss).backward()
    elif fp16:
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
    else:
        loss.backward()
    if fp16 and NATIVE:
        own.unscale_(opt)
    clip_grad_norm_(net.parameters(), 0.01)
    if fp16 and NATIVE:
        own.step(opt)
        own.update()
    else:
        opt.step()
    opt.zero_grad()
report(net)
"""


@pytest.mark.parametrize("switch", ["False", "len(sys.argv) > 2"])
def test_the_projects_own_scaler_goes_only_if_it_can_never_run(switch, tmp_path):
    runs = (((), "torch.float16"), (("off",), "torch.float32"))
    text, notes = compare(tmp_path, OWN_SCALER.format(switch), runs)

    assert ("own.step" not in text) == ("AMP256" in notes) == (switch == "False")


NEVER_ON = """
net = network()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
net, opt = amp.initialize(net, opt, verbosity=0, {})
for x in BATCHES:
    with amp.scale_loss(mse_loss(net(x), x) / 2, opt) as scaled:
        scaled.backward()
    clip_grad_norm_(amp.master_params(opt), 0.5)
    opt.step()
report(net)
"""


@pytest.mark.parametrize("option", ["opt_level='O0'", "enabled=False"])
def test_a_setup_that_is_never_on_needs_no_scaler_and_no_zeroing(option, tmp_path):
    text, _ = compare(tmp_path, NEVER_ON.format(option), (((), "torch.float32"),))

    assert "scaler" not in text
    assert "autocast" not in text


GROUPS = """
net, head = network(), torch.nn.Linear(8, 8)
groups = []
for name, weight in net.named_parameters():
    {filling}
first, second = torch.optim.SGD(groups, lr=0.1), torch.optim.SGD(head.parameters(), lr=0.1)
[net, head], [first, second] = amp.initialize([net, head], [first, second], verbosity=0)
for i, x in enumerate(BATCHES):
    loss = mse_loss(head(x), x)
    if {uses_net}:
        loss = loss + mse_loss(net(x), x)
    {more}
    with amp.scale_loss(loss, [first, second]) as scaled:
        scaled.backward()
    first.step()
    second.step()
    first.zero_grad()
    second.zero_grad()
report(net)
"""


@pytest.mark.parametrize("more", ["loss = loss + net(x).mean()", "pass"])
@pytest.mark.parametrize("filling", ["groups += [{'params': [weight]}]", "groups.append(weight)"])
def test_a_step_is_guarded_only_if_its_network_may_be_left_out(filling, more, tmp_path):
    text, _ = compare(tmp_path, GROUPS.format(filling=filling, uses_net="i % 2", more=more))

    assert ("p.grad is not None" in text) == (more == "pass")


UNKNOWN_MODEL = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, x):
        return {result}

fp16 = len(sys.argv) == 1
net = globals()["N" + "et"]()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
if fp16:
    net, opt = amp.initialize(net, opt, opt_level="O2", verbosity=0)
for x in BATCHES:
    loss = net(x)
    if len(sys.argv) > 5:
        loss = loss.mean()
    if len(BATCHES) > 1:
        loss = {changed}
    if fp16:
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
    else:
        loss.backward()
    opt.step()
    opt.zero_grad()
report(net.body)
"""


@pytest.mark.parametrize(
    ("result", "changed"),
    [("self.body(x).abs().mean()", "loss / 2"), ("self.body(x).abs().mean(), x", "loss[0] / 2")],
)
def test_a_result_that_is_a_loss_on_every_path_needs_no_helper(result, changed, tmp_path):
    text, _ = compare(tmp_path, UNKNOWN_MODEL.format(result=result, changed=changed))

    assert ("half_to_float" in text) == ("[0]" in changed)


IGNITE = """
    import torch
    from apex import amp
    from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
    from ignite.utils import convert_tensor

    def main(loader):
        net = torch.nn.Linear(2, 2)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        net, opt = amp.initialize(net, opt)

        def update(engine, batch):
            with amp.scale_loss(net(convert_tensor(batch)).sum(), opt) as scaled:
                scaled.backward()
            if engine.state.iteration % 2 == 0:
                opt.step()
                opt.zero_grad()

        trainer = Engine(update)

        @trainer.on(Events.EPOCH_COMPLETED)
        def validate(engine):
            {}.run(loader)

        trainer.run(loader)
"""


@pytest.mark.parametrize(
    ("other", "outcome"),
    [
        ("create_supervised_evaluator(net)", "native"),
        ("create_supervised_trainer(net, opt)", "shim"),
    ],
)
def test_ignites_evaluator_reads_no_gradients(other, outcome):
    assert migrated({"train.py": IGNITE.format(other)}).outcomes == [outcome]


def test_the_scaled_backward_is_no_reader_where_amp_was_imported_out_of_scope():
    program = """
        import torch

        class Trainer:
            def __init__(self, net, opt):
                from apex import amp
                self.net, self.opt = amp.initialize(net, opt)

            def run(self, batches):
                for i, x in enumerate(batches):
                    with amp.scale_loss(self.net(x).sum(), self.opt) as scaled:
                        scaled.backward()
                    if i % 2:
                        self.opt.step()
                        self.opt.zero_grad()
    """

    assert migrated({"train.py": program}).outcomes == ["native"]


SCHEDULED = """
    import torch
    from apex.optimizers import FusedAdam

    class Slowly(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            super().__init__(optimizer)

    def restore(target, state):
        target.load_state_dict(state{})

    optimizer = FusedAdam(torch.nn.Linear(2, 2).parameters())
    schedule = Slowly(optimizer)
"""


@pytest.mark.parametrize("option", ["", ", strict=False"])
def test_an_optimizer_that_nothing_resumes_needs_no_converter(option):
    text = migrated({"train.py": SCHEDULED.format(option)}).texts["train.py"]

    assert ("accept_apex_checkpoints" in text) == (not option)
