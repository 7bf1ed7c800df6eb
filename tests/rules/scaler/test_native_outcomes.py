"""Ordinary code that needs no shim, trained before and after the rewrite."""

import json

import pytest

from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

COMMON = """\
import json
import sys
import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

torch.manual_seed(0)
BATCHES = torch.randn(6, 32, 8)
DTYPES = []


def network():
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
    net[0].register_forward_hook(lambda _, __, output: DTYPES.append(str(output.dtype)))
    net.start = parameters_to_vector(net.parameters()).detach()
    return net


def report(net):
    moved = parameters_to_vector([p.float() for p in net.parameters()]).detach() - net.start
    print(json.dumps([sorted(set(DTYPES)), moved.tolist()]))
"""
HEAD = "import copy\nimport sys\nimport torch\nfrom apex import amp\nfrom common import *\n"


def compare(folder, program, runs=(((), "torch.float16"),), **others):
    """The rewritten script and the codes of its findings, if each run trains as it did."""
    files = {f"{name}.py": HEAD + text for name, text in {"train": program, **others}.items()}
    write_files(folder, {"common.py": COMMON, **files})
    before = [run_program(folder, args=args, redirect_apex=True) for args, _ in runs]

    report = rewrite("--device=cpu", folder)

    assert {setup["outcome"] for setup in report["setups"]} == {"native"}
    for (args, dtype), old in zip(runs, before, strict=True):
        (_, expected), (dtypes, moved) = map(json.loads, (old, run_program(folder, args=args)))
        assert dtypes == [dtype]
        assert moved == pytest.approx(expected, abs=0.02 * max(map(abs, expected)) + 1e-9)
    return (folder / "train.py").read_text(), {each["code"] for each in report["findings"]}


ATTACK = """
def backward(net, opt, x):
    with amp.scale_loss(mse_loss(net(x), x), opt) as scaled:
        scaled.backward()

def main():
    net = network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    net, opt = amp.initialize(net, opt, verbosity=0)
    for i, x in enumerate(BATCHES):
        backward(net, opt, x)
        for _ in range(2 if i > 1 else 0):
            for p in net.parameters():
                p.data.add_(p.grad * 0.5)
            opt.zero_grad()
            backward(net, opt, x)
        clip_grad_norm_(net.parameters(), 0.1)
        opt.step()
        opt.zero_grad()
    report(net)

main()
"""


def test_gradients_that_are_read_and_then_cleared(tmp_path):
    compare(tmp_path, ATTACK)


SPREAD = """
class Trainer:
    def fit(self, net, optimizer, criterion, metric, scheduler):
        self.criterion, self.metric, self.scheduler = criterion, metric, scheduler
        net, self.optimizer = amp.initialize(net, optimizer, verbosity=0)
        for _ in range(2):
            for i, x in enumerate(BATCHES):
                loss = self.criterion(net(x), x)
                with amp.scale_loss(loss, self.optimizer) as scaled:
                    scaled.backward()
                if i % 4 == 3:
                    self.optimizer.step()
                    self.optimizer.zero_grad()
            self.score = self.metric(x, x)
            self.scheduler.step()

def fit_again(net, options):
    Trainer().fit(net, **copy.copy(options))

def main():
    net, config = network(), sys.modules["common"]
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    options = {
        "optimizer": opt,
        "criterion": config.mse_loss,
        "metric": config.mse_loss,
        "scheduler": torch.optim.lr_scheduler.StepLR(opt, 1),
    }
    Trainer().fit(net, **options)
    report(net)

main()
"""


def test_a_criterion_and_a_scheduler_from_the_dict_that_has_the_optimizer(tmp_path):
    _, codes = compare(tmp_path, SPREAD)

    assert "AMP230" in codes


AGENTS = """
class Agent:
    def finish(self):
        report(self.model)

class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, x):
        return self.inner(x) * torch.ones(8).half()
"""
TWO_AGENTS = """
from agents import Agent, Masked

class Mixed(Agent):
    def __init__(self):
        self.model = Masked()
        self.opt = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.model, self.opt = amp.initialize(self.model, self.opt, opt_level="O2", verbosity=0)

    def fit(self):
        for x in BATCHES:
            self.opt.zero_grad()
            with amp.scale_loss(mse_loss(self.model(x), x), self.opt) as scaled:
                scaled.backward()
            self.opt.step()
        report(self.model.inner)

class Plain(Agent):
    def __init__(self):
        self.model = network()
        self.sgd = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def fit(self):
        for x in BATCHES:
            self.sgd.zero_grad()
            mse_loss(self.model(x), x).backward()
            self.sgd.step()
        self.finish()

agent = {"mixed": Mixed, "plain": Plain}[sys.argv[1]]()
agent.fit()
"""


def test_one_call_builds_a_class_with_apex_or_one_without(tmp_path):
    runs = [(["mixed"], "torch.float16"), (["plain"], "torch.float32")]

    compare(tmp_path, TWO_AGENTS, runs, agents=AGENTS)


SOMETIMES_TRAINS = """
def build(net):
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    return amp.initialize(net, opt, opt_level=sys.argv[2], verbosity=0)

class Agent:
    def __init__(self, mode):
        self.model = network()
        if mode == "train":
            self.model, self.opt = build(self.model)

    def fit(self):
        for x in BATCHES:
            self.opt.zero_grad()
            with amp.scale_loss(mse_loss(self.model(x), x), self.opt) as scaled:
                scaled.backward()
            self.opt.step()

    def test(self):
        with torch.no_grad():
            self.model(BATCHES[0])

agent = Agent(sys.argv[1])
if sys.argv[1] == "train":
    agent.fit()
agent.test()
report(agent.model)
"""


def test_evaluation_by_an_object_that_has_no_optimizer(tmp_path):
    runs = [(["train", "O1"], "torch.float16"), (["test", "O1"], "torch.float32")]

    compare(tmp_path, SOMETIMES_TRAINS, runs)


LOOP = """
def fit(net, opt):
    for x in BATCHES:
        opt.zero_grad()
        with amp.scale_loss(mse_loss(net(x), x), opt) as scaled:
            scaled.backward()
        opt.step()
"""
CALLS_THE_LOOP = """
from loop import fit

net = network()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
net, opt = amp.initialize(net, opt, verbosity=0)
fit(net, opt)
report(net)
"""
OTHER_CALLERS = {
    "setup": "",
    "test_loop": "import pytest\nfrom loop import fit\ndef test_fit(net):\n    fit(net, None)\n",
    "by_name": "import loop\ngetattr(loop, 'fit')(None, None)\n",
    "lost": "import importlib\nimportlib.import_module(sys.argv[1]).fit(None, None)\n",
}


def test_a_function_whose_callers_are_all_in_sight_is_given_the_scaler(tmp_path):
    text, _ = compare(tmp_path, CALLS_THE_LOOP, loop=LOOP)

    assert "fit(net, opt, scaler)" in text


@pytest.mark.parametrize("other", OTHER_CALLERS)
def test_a_function_that_others_may_call_keeps_its_signature(other, tmp_path):
    compare(tmp_path, CALLS_THE_LOOP, loop=LOOP, **{other: OTHER_CALLERS[other]})

    assert "def fit(net, opt):" in (tmp_path / "loop.py").read_text()


INTERRUPTIBLE = """
FP16 = len(sys.argv) == 1
net = network()
try:
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    if FP16:
        net, opt = amp.initialize(net, opt, verbosity=0)
    for x in BATCHES:
        opt.zero_grad()
        with amp.scale_loss(mse_loss(net(x), x), opt) as scaled:
            scaled.backward()
        opt.step()
except KeyboardInterrupt:
    pass
net(BATCHES[0])
report(net)
"""


def test_one_scaler_above_a_try_that_only_waits_for_an_interrupt(tmp_path):
    text, _ = compare(tmp_path, INTERRUPTIBLE)

    assert text.count("GradScaler(") == 1


TRAINS_OR_TESTS = """
TRAIN, FP16 = "train" in sys.argv, "fp16" in sys.argv
net = network()
if TRAIN:
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    if FP16:
        net, opt = amp.initialize(net, opt, verbosity=0)
else:
    if FP16:
        net = amp.initialize(net, verbosity=0)
if TRAIN:
    for x in BATCHES:
        opt.zero_grad()
        loss = mse_loss(net(x), x)
        if FP16:
            with amp.scale_loss(loss, opt) as scaled:
                scaled.backward()
        else:
            loss.backward()
        opt.step()
net(BATCHES[0])
report(net)
"""


def test_the_scaler_does_not_repeat_a_test_that_guards_all_its_uses(tmp_path):
    runs = [(["train", "fp16"], "torch.float16"), (["fp16"], "torch.float16")]

    text, _ = compare(tmp_path, TRAINS_OR_TESTS, [*runs, (["train"], "torch.float32")])

    assert 'GradScaler("cpu", enabled=FP16)' in text


CALIBRATES = """
class Calibrated(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.head = model, network()

    def calibrate(self, x):
        with torch.no_grad():
            logits = self.model(x)
        search = torch.optim.SGD(self.head.parameters(), lr=0.5)

        def closure():
            self.head.zero_grad()
            loss = mse_loss(self.head(logits), x)
            loss.backward()
            return loss

        for _ in range(8):
            search.step(closure)
        report(self.head)

net = amp.initialize(network(), verbosity=0)
Calibrated(net).calibrate(BATCHES[0])
"""


def test_no_region_spans_the_steps_of_another_optimizer_with_a_closure(tmp_path):
    compare(tmp_path, CALIBRATES)


PREDICTOR = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def connect(self, weight):
        self.weight = weight

    def loss(self, x):
        return mse_loss(self.net(x), x) * self.weight

def prepare(model, opt=None, level=None):
    if level and opt:
        model, opt = amp.initialize(model, opt, opt_level=level, verbosity=0)
    return model, opt

class Predictor:
    def __init__(self, model, weight):
        model.connect(weight)

    @classmethod
    def load(cls, model):
        model, _ = prepare(model)
        return cls(model, model.net(BATCHES[0]).mean().item())

def fit(model, opt):
    model.connect(2.0)
    for x in BATCHES:
        opt.zero_grad()
        with amp.scale_loss(model.loss(x), opt) as scaled:
            scaled.backward()
        opt.step()

model = Model()
model, opt = prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), sys.argv[1])
fit(model, opt)
if sys.argv[2:]:
    Predictor.load(model)
report(model.net)
"""


def test_building_a_predictor_is_no_part_of_the_loss(tmp_path):
    compare(tmp_path, PREDICTOR, [(["O1"], "torch.float16")])


STARTED_APART = """
def start(first, second):
    opt_a = torch.optim.SGD(first.parameters(), lr=0.1)
    opt_b = torch.optim.SGD(second.parameters(), lr=0.1)
    first, opt_a = amp.initialize(first, opt_a, verbosity=0)
    second, rest = amp.initialize(second, [opt_b] + [], verbosity=0)
    return opt_a, rest

def update(loss, opt):
    opt.zero_grad()
    with amp.scale_loss(loss, opt) as scaled:
        scaled.backward()
    opt.step()

def main():
    first, second = network(), network()
    opt_a, rest = start(first, second)
    for x in BATCHES:
        update(mse_loss(first(x), x), opt_a)
        update(mse_loss(second(x), x), rest[0])
    report(second)

main()
"""


def test_a_scaler_that_a_later_initialize_shares_gets_a_name(tmp_path):
    compare(tmp_path, STARTED_APART)


GROWING = """
net = network()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
net, opt = amp.initialize(net, opt, verbosity=0)
{grow}
for x in BATCHES:
    opt.zero_grad()
    with amp.scale_loss(mse_loss(net(x), x), opt) as scaled:
        scaled.backward()
    clip_grad_norm_(amp.master_params(opt), 1.0)
    opt.step()
report(net[:3].apply(lambda layer: setattr(layer, "start", net.start)))
"""


@pytest.mark.parametrize(
    "grow",
    [
        "net.add_module('extra', torch.nn.Linear(8, 8))",
        "net.extra = torch.nn.Linear(8, 8)",
        "def grow(model):\n    model.append(torch.nn.Linear(8, 8))\ngrow(net)",
        "net.train()",
    ],
)
def test_a_layer_that_the_optimizer_lacks_stays_out_of_its_clip(grow, tmp_path):
    text, _ = compare(tmp_path, GROWING.format(grow=grow))

    assert ("clip_grad_norm_(net.parameters()" in text) == ("Linear" not in grow)
