"""Programs that look like those which need no fallback, guard or scaler, and that differ."""

import pytest

from tests.rules.scaler.test_native_outcomes import HEAD, compare
from tests.rules.scaler.test_needless_fallbacks import (
    ACCUMULATING,
    CONVERTING,
    INITIALIZE,
    PACKED,
    SETUP,
    codes_of,
)
from tests.support.migrating import migrated

HELPER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--level", type=int, default=1)
parser.add_argument("--clip", type=float, default=0)
args = parser.parse_args()

def choose():
    args.clip = 0.01

def start(net, opt):
    {inside}
    return amp.initialize(net, opt, verbosity=0)

def main():
    net = network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    if args.level and not args.clip:
        net, opt = start(net, opt)
    {otherwise}
    for x in BATCHES:
        opt.zero_grad()
        loss = mse_loss(net(x), x)
        if args.level:
            with amp.scale_loss(loss, opt) as scaled:
                scaled.backward()
        else:
            loss.backward()
        if args.clip:
            clip_grad_norm_(net.parameters(), args.clip)
        opt.step()
    report(net)
main()
"""
OFF = (("--level=0",), "torch.float32")


@pytest.mark.parametrize("inside", ["args.clip = 0.01", "choose()", "setattr(args, 'clip', 0.01)"])
def test_a_helper_may_change_the_condition_around_it(inside, tmp_path):
    compare(tmp_path, HELPER.format(inside=inside, otherwise=""), (((), "torch.float16"), OFF))


def test_a_helper_may_also_be_found_by_its_name(tmp_path):
    otherwise = "elif args.level:\n        net, opt = globals()['start'](net, opt)"
    runs = ((("--clip=0.01",), "torch.float16"), OFF)

    compare(tmp_path, HELPER.format(inside="", otherwise=otherwise), runs)


CHOSEN = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, is_long):
        return self.extra(self.body(x)) if is_long else self.body(x)

net, head, chosen = Net(), network(), []
for name, weight in net.named_parameters():
    {}
first, second = torch.optim.SGD(chosen, lr=0.1), torch.optim.SGD(head.parameters(), lr=0.1)
[net, head], [first, second] = amp.initialize([net, head], [first, second], verbosity=0)
for i, x in enumerate(BATCHES):
    with amp.scale_loss(mse_loss(head(net(x, i % 2)), x), [first, second]) as scaled:
        scaled.backward()
    first.step()
    second.step()
    first.zero_grad()
    second.zero_grad()
report(head)
"""


@pytest.mark.parametrize(
    "filling",
    [
        "if 'extra' in name:\n        chosen.append(weight)",
        "if 'extra' not in name:\n        continue\n    chosen += [weight]",
    ],
)
def test_a_chosen_part_of_a_network_may_get_no_gradients(filling, tmp_path):
    compare(tmp_path, CHOSEN.format(filling))


@pytest.mark.parametrize(
    "lines",
    [
        "known = []; known.extend([hooks.Stepper()]); known[0](opt)",
        "known = []; known[:] = [hooks.Stepper()]; known[0](opt)",
        "known = {}; known.update({'a': hooks.Stepper()}); known['a'](opt)",
    ],
)
def test_a_librarys_callback_may_come_in_with_a_whole_list(lines):
    assert "AMP104" in codes_of("import hooks" + SETUP + ACCUMULATING.format(lines))


@pytest.mark.parametrize("use", ["del packed", "packed += [1]", "locals()['packed']"])
def test_packed_results_stay_for_a_use_that_is_no_plain_read(use, tmp_path):
    lines = f"packed, [opt] = {INITIALIZE}\n    net, head = packed\n    {use}"

    compare(tmp_path, PACKED.format(lines))


DEAD = """
NATIVE = False
def decay():
    opt.param_groups[0]["lr"] /= 2
for x in BATCHES:
    opt.zero_grad()
    loss = mse_loss(net(x), x)
    if NATIVE:
        own.scale(loss).backward()
    else:
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
    opt.step()
    if decay() and NATIVE:
        print("decayed")
report(net)
"""


def test_a_call_before_a_dead_switch_still_runs(tmp_path):
    compare(tmp_path, SETUP + DEAD)


@pytest.mark.parametrize("lookup", ["eval(name)", "globals()[name]"])
def test_a_class_may_be_built_by_its_name(lookup):
    source = f"""
        import torch
        from apex.parallel.LARC import LARC
        name = "LARC"
        made = {lookup}(torch.optim.SGD([torch.ones(1)], lr=0.1))
        is_wrapped = isinstance(made, LARC)
    """

    exec(migrated({"a.py": source}).texts["a.py"], names := {})

    assert names["is_wrapped"]


@pytest.mark.parametrize(
    "use",
    [
        "assert {'betas', 'eps', 'weight_decay'} <= set(inspect.signature(kind).parameters)",
        "class Own(kind): pass",
        "assert issubclass(kind, Optimizer) and 'Adam' in kind.__name__",
        "assert isinstance(kind([ones(1)]), kind)",
    ],
)
def test_a_registered_adam_is_still_a_class_with_its_options(use):
    source = f"""
        import inspect
        from apex.optimizers import FusedAdam
        from torch import ones
        from torch.optim import Optimizer
        TABLE = {{"adam": FusedAdam}}
        kind = TABLE["adam"]
        {use}
    """

    text = migrated({"a.py": source}).texts["a.py"]

    exec(text, {})
    assert "ampmigrate" not in text


@pytest.mark.parametrize(("option", "is_strict"), [("", True), (", static_graph=True", False)])
def test_a_static_graph_allows_unused_parameters(option, is_strict):
    source = f"""
        import torch
        from apex.parallel import DistributedDataParallel as DDP

        def wrap(net, use_apex):
            if use_apex:
                return DDP(net)
            return torch.nn.parallel.DistributedDataParallel(net{option})
    """

    assert ("find_unused_parameters" not in migrated({"a.py": source}).texts["a.py"]) == is_strict


@pytest.mark.parametrize(
    ("maker", "is_noted"),
    [
        ("torchvision.models.resnet18", False),
        ("torchvision.models.detection.backbone_utils.resnet_fpn_backbone", True),
        ("mmdet.models.build_backbone", True),
    ],
)
def test_a_detection_library_may_freeze_batchnorm(maker, is_noted):
    source = CONVERTING.format(f"import {maker.partition('.')[0]}").replace("kind(4)", f"{maker}()")

    assert (("AMP304", "note") in migrated({"a.py": source}).findings) == is_noted


AT_O0 = """
net = network(){weights}
opt = torch.optim.SGD(net.parameters(), lr=0.1)
net, opt = amp.initialize(net, opt, opt_level="O0")
for x in BATCHES:
    given = x{given}
    with amp.scale_loss(mse_loss(net(given), x), opt) as scaled:
        scaled.backward()
    opt.step()
    opt.zero_grad()
"""


@pytest.mark.parametrize(
    ("weights", "given"),
    [(".double()", ""), (".bfloat16()", ".bfloat16()"), ("", ".half()"), ("", ".double()")],
)
def test_o0_undid_a_cast_by_hand(weights, given):
    done = migrated({"a.py": HEAD + AT_O0.format(weights=weights, given=given)})

    assert done.outcomes == ["shim"]


def test_a_configuration_may_be_run_over_a_level_of_o0(tmp_path):
    top = "level = 'O0'\nfor line in sys.argv[1:]:\n    exec(line)"
    program = top + SETUP.replace("verbosity", "opt_level=level, verbosity") + ACCUMULATING
    runs = (((), "torch.float32"), (("level = 'O1'",), "torch.float16"))

    compare(tmp_path, program.format(""), runs)
