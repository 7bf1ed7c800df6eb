"""Edits that are shown to be needless, each beside a program that needs it."""

import pytest

from tests.support.before_and_after import Trial
from tests.support.migrating import migrated
from tests.support.projects import rewrite, write_files
from tests.support.running import run_program


def rewritten(trial):
    assert trial.outcome == "native"
    return (trial.after / "train.py").read_text()


@pytest.mark.parametrize(
    ("body", "is_pass"),
    [
        ("import tensorflow\nmade = tf_model(path, training=False)", False),
        ("import tensorflow\nmade = tf_model(path, training=False)\nprint(made)", True),
        ("made = tf_model(path, training=False)", True),
    ],
)
def test_the_call_that_builds_a_keras_model_is_no_pass(tmp_path, body, is_pass):
    top = "def read(path, tf_model):\n    " + body.replace("\n", "\n    ")
    text = rewritten(Trial(tmp_path, top=top, each_epoch="read(sys.argv[1], sys.modules['m'].a)"))
    assert text.count("torch.autocast(") == 1 + is_pass


@pytest.mark.parametrize(
    ("value", "is_cast"), [("nn.Embedding(x.count, 8)", False), ("self.body(x)", True)]
)
def test_a_layer_that_moves_to_the_cpu_is_not_cast(tmp_path, value, is_cast):
    forward = f"self.kept = {value}.cpu()\nreturn self.head(self.body(x))"
    assert ("float" in rewritten(Trial(tmp_path, forward=forward))) == is_cast


HOOKS = """\
from functools import partial

class Taps:
    def __init__(self, layer):
        self.kept = {"cuda": {}}
        layer.register_forward_hook(partial(self.keep, "body"))

    def keep(self, name, *args):
        self.kept["cuda"][name] = args[-1]

    def take(self):
        return self.kept["cuda"]
"""


@pytest.mark.parametrize(
    ("after", "is_cast"),
    [
        ("", False),
        ("print((model.taps.take()['body'] * 1e6).abs().max().item())", True),
        ("print((model.taps.kept['cuda']['body'] * 1e6).abs().max().item())", True),
    ],
)
def test_what_a_hook_keeps_is_cast_only_if_it_is_read_after_the_pass(tmp_path, after, is_cast):
    forward = "self.body(x)\nreturn self.head(self.taps.take()['body'])"
    build = "self.taps = Taps(self.body)"
    trial = Trial(tmp_path, top=HOOKS, build=build, forward=forward, after=after)
    assert ("[name] = args[-1]\n" not in rewritten(trial)) == is_cast
    if is_cast:
        assert "inf" not in run_program(trial.after, emulate_cuda=True)
    else:
        assert trial.agrees()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_features_that_a_network_returns_from_its_hooks_leave_in_fp32(tmp_path, level):
    trial = Trial(
        tmp_path,
        top=HOOKS,
        level=level,
        build="self.taps = Taps(self.head)",
        forward="self.head(self.body(x))\nreturn list(self.taps.take().values())",
        output="model(x)[0]",
        after="assert model(x)[0].detach().cpu().numpy().dtype == 'float32'",
    )
    assert trial.outcome == "native"
    assert trial.agrees()


def test_a_meter_that_reads_the_hooks_gets_no_overflow(tmp_path):
    meter = """
class Meter(nn.Module):
    def forward(self, count, report):
        report(count)
        return (model.taps.take()["body"] * 1e3).pow(2).sum()
"""
    after = "print(Meter()(i, sys.modules['operator'].neg).item())"
    trial = Trial(tmp_path, top=HOOKS + meter, build="self.taps = Taps(self.body)", after=after)
    assert trial.outcome == "native"
    assert "inf" not in run_program(trial.after, emulate_cuda=True)


@pytest.mark.parametrize(
    ("top", "call", "is_noted"),
    [
        ("from timm.models import resume_checkpoint", "resume_checkpoint(model, 'a')", False),
        ("from timm.utils.model import get_state_dict", "get_state_dict(model, None)", False),
        ("from timm.utils import *", "reduce_tensor(loss.data, 2).item()", False),
        ("from toolbox import resume_checkpoint", "resume_checkpoint(model, 'a')", True),
        ("from toolbox import *", "reduce_tensor(loss.data, 2).item()", True),
    ],
)
def test_timms_helpers_get_no_note_of_a_pass(tmp_path, top, call, is_noted):
    assert ("AMP206" in Trial(tmp_path, top=top, after=f"print({call})").codes) == is_noted


WRAPPING = """\
from typing import Tuple
from apex.parallel import DistributedDataParallel as DDP

def wrap(model, {parameter}) -> Tuple[DDP, int]:
    model = DDP(model)
    return model, 0
"""


@pytest.mark.parametrize(
    ("parameter", "needs_shim"), [("old: DDP = None", False), ("kind=DDP", True)]
)
def test_an_annotation_does_not_send_a_class_to_the_shim(tmp_path, parameter, needs_shim):
    write_files(tmp_path, {"wrap.py": WRAPPING.format(parameter=parameter)})
    rewrite(tmp_path)
    text = (tmp_path / "wrap.py").read_text()
    assert ("ampmigrate.compat" in text) == needs_shim
    assert "apex" not in text


TAGGING = """
import sys
import torch
from apex import amp
from transformers import BertForTokenClassification, BertPreTrainedModel

class Tagger(BertPreTrainedModel):
    def forward(self, x):
        scores = self.bert(x)[0]
        return scores, scores.argmax(-1)

KINDS = {{"plain": BertForTokenClassification, {more}}}
model = amp.initialize(KINDS[sys.argv[1]].from_pretrained("saved"))
with torch.no_grad():
    outputs = model(torch.load("batch"))
    scores, tags = outputs
    print(tags.detach().cpu().numpy().sum())
"""


@pytest.mark.parametrize(("more", "is_floating"), [("", True), ("'ours': Tagger", False)])
def test_a_class_that_inherits_its_loader_may_return_integers(more, is_floating):
    text = migrated({"tag.py": TAGGING.format(more=more)}).texts["tag.py"]

    casts = [line for line in text.splitlines() if "float()" in line and "dtype" not in line]
    assert any("tags" in line for line in casts) == is_floating
