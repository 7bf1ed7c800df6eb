"""Casts, blocks and notes that would do nothing are left out, and their neighbours are kept."""

import pytest

from tests.support.before_and_after import Trial
from tests.support.projects import rewrite, write_files

OFF = "enabled=False"
OUTPUT = "return self.head(self.body(x))"


def rewritten(trial):
    return (trial.after / "train.py").read_text()


def test_an_einsum_that_only_permutes_needs_no_block(tmp_path):
    forward = (
        "mask = (x > 9).float().view(2, 8, 8)\n"
        'fill = 1e30 * torch.einsum("ijk->kij", mask)\n'
        "assert fill.dtype == torch.float32 and fill.shape == (8, 2, 8)\n"
        'moved = torch.einsum("ijk -> jki", x.float().view(2, 8, 8))\n'
        "return self.head(self.body(moved.reshape(16, 8) - fill.reshape(16, 8)))"
    )
    trial = Trial(tmp_path, forward=forward)
    assert trial.outcome == "native" and trial.agrees()
    assert "einsum" not in rewritten(trial) and OFF not in rewritten(trial)


@pytest.mark.parametrize("operands", ['"ij->i", z', '"ii->i", z[:8]', '"ij->ji", listed'])
def test_any_other_einsum_of_one_operand_keeps_its_block(tmp_path, operands):
    forward = (
        "z = torch.ones(16, 8).cuda()\nlisted = [z]\n"
        f"assert torch.einsum({operands}).dtype == torch.float32\n{OUTPUT}"
    )
    trial = Trial(tmp_path, forward=forward)
    assert trial.agrees() and OFF in rewritten(trial)


@pytest.mark.parametrize(("between", "blocks"), [("a.t() / 8", 1), ("self.body(a[:, :8])", 2)])
def test_products_share_a_block_across_plain_statements(tmp_path, between, blocks):
    forward = (
        'a = torch.einsum("ik,jk->ij", x.float(), x.float())\n'
        f"b = {between}\n"
        'c = torch.einsum("ij,jk->ik", a.float(), x.float())\n'
        "return self.head(c / 16 + b[:, :8])"
    )
    trial = Trial(tmp_path, forward=forward)
    assert trial.agrees() and rewritten(trial).count(OFF) == blocks


FROZEN = "with torch.no_grad():\n        h = self.body(x)"
ENCODE = """
def encode(net, x, frozen):
    if frozen:
        with torch.no_grad():
            return net.body(x)
    return net.body(x)
"""
EITHER = f"if x[0, 0] > 0:\n    {FROZEN}\nelse:\n    h = self.body(x)\n"
GRAD_MODES = {
    "arms": (EITHER, False),
    "early_return": (
        f"if x[0, 0] > 0:\n    {FROZEN}\n    return self.head(h)\nh = self.body(x)\n",
        False,
    ),
    "one_after_the_other": (f"if x[0, 0] > 0:\n    {FROZEN}\nh = self.body(x)\n", True),
    "arms_in_a_loop": (
        "for _ in range(2):\n    " + EITHER.replace("\n", "\n    ") + "x = h\n",
        True,
    ),
    "function_called_once": ("h = encode(self, x, x[0, 0] > 0)\n", False),
    "function_called_twice": ("h = encode(self, x, True) + encode(self, x, False)\n", True),
}


@pytest.mark.parametrize(("body", "is_off"), GRAD_MODES.values(), ids=GRAD_MODES)
def test_the_cache_is_off_only_if_one_run_can_mix_grad_modes(tmp_path, body, is_off):
    trial = Trial(tmp_path, top=ENCODE, forward=body + "return self.head(h)")
    assert ("cache_enabled=False" in rewritten(trial)) == is_off == ("AMP005" in trial.codes)
    assert trial.agrees()


CRITERION = """
import argparse
class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = {last}

    def forward(self, scores, labels):
        return -self.last(scores).gather(1, labels[:, None]).mean(0).sum()

criterion = Smooth().cuda() if len(sys.argv) < 2 else nn.CrossEntropyLoss()
parser = argparse.ArgumentParser()
parser.add_argument("--level", default="O1")
level = parser.parse_args().level
"""


@pytest.mark.parametrize(
    ("last", "is_told"), [("nn.LogSoftmax(1)", False), ("nn.Linear(4, 4)", True)]
)
def test_only_a_criterion_with_layers_gets_the_note_on_levels(tmp_path, last, is_told):
    trial = Trial(tmp_path, top=CRITERION.format(last=last))
    source = (trial.before / "train.py").read_text()
    source = source.replace('opt_level="O1"', "opt_level=level").replace(
        "F.cross_entropy", "criterion"
    )
    report = rewrite(write_files(tmp_path / "levels", {"train.py": source}))
    assert ("AMP215" in {each["code"] for each in report["findings"]}) == is_told


@pytest.mark.parametrize(
    ("cast", "is_told"),
    [
        (".cuda().type(torch.uint8)", False),
        (".bool()", False),
        (".to(torch.float64)", True),
        ("", True),
    ],
)
def test_float64_that_becomes_an_integer_at_once_gets_no_note(tmp_path, cast, is_told):
    build = f"self.mask = torch.tensor(np.zeros(4)){cast}"
    assert ("AMP220" in Trial(tmp_path, top="import numpy as np", build=build).codes) == is_told


@pytest.mark.parametrize(("maker", "is_told"), [("plt.get_cmap", False), ("torch.load", True)])
def test_a_colour_map_is_no_network(tmp_path, maker, is_told):
    top = f"import matplotlib.pyplot as plt\npaint = {maker}('jet')"
    after = "with torch.no_grad():\n    print(paint(x))"
    trial = Trial(tmp_path, top=top, after=after, level="O2")
    assert ("AMP206" in trial.codes) == is_told


def test_what_is_read_from_a_file_is_not_cast(tmp_path):
    top = "import torchaudio\nREADERS = [lambda path: torchaudio.load(path)[0].cpu().numpy()]"
    trial = Trial(tmp_path, top=top)
    assert trial.outcome == "native" and "float" not in rewritten(trial)


WEIGHTED = """
class Weighted(nn.Module):
    def forward(self, scores, labels):
        seen = {seen}.detach().cpu().numpy()
        assert seen.dtype in ("int64", "float32") and labels.size(0) == 16
        return F.nll_loss(F.log_softmax(scores, 1), labels.view(-1))
"""


@pytest.mark.parametrize(("seen", "casts"), [("labels", 0), ("scores", 1)])
def test_labels_are_known_by_the_loss_that_takes_them(tmp_path, seen, casts):
    trial = Trial(
        tmp_path,
        top=WEIGHTED.format(seen=seen),
        build="self.losses = nn.ModuleList([Weighted()])",
        forward="out = self.head(x)\nself.losses[0](out, x[:, :4].argmax(1))\nreturn out",
    )
    assert trial.agrees() and "half_to_float" not in rewritten(trial)
    assert rewritten(trial).count(".float()") == casts


SHOW = """
def show(images):
    array = images[:8].detach().cpu().numpy() * 2
    assert array.dtype in ("float32", "int64")
"""


def test_one_plain_cast_serves_a_function_that_also_gets_integers(tmp_path):
    trial = Trial(tmp_path, top=SHOW, after="out = model(x)\nshow(y)\nshow(out)")
    assert trial.agrees() and "half_to_float" not in rewritten(trial)


@pytest.mark.parametrize(("used", "casts"), [("score", 1), ("label", 0)])
def test_each_item_of_a_zip_is_followed_on_its_own(tmp_path, used, casts):
    after = (
        "scores = model(x).detach().cpu().numpy()\n"
        "for n, (score, label) in enumerate(zip(scores, y.cpu().numpy())):\n"
        f"    assert ({used} * 2).dtype in ('float32', 'int64')"
    )
    trial = Trial(tmp_path, after=after)
    assert trial.agrees() and rewritten(trial).count(".float()") == casts


@pytest.mark.parametrize(("key", "casts"), [("scores", 1), ("labels", 0)])
def test_each_key_of_a_dict_is_followed_on_its_own(tmp_path, key, casts):
    forward = (
        "kept = {}\nkept['scores'] = self.head(x)\nkept['labels'] = x.argmax(1)\n"
        f"assert (kept['{key}'].detach().cpu().numpy() * 2).dtype in ('float32', 'int64')\n"
        "return kept['scores']"
    )
    trial = Trial(tmp_path, forward=forward)
    assert trial.agrees() and min(rewritten(trial).count("float("), 1) == casts


def test_an_index_into_a_kept_list_is_not_one_into_its_items(tmp_path):
    forward = (
        "self.kept.append((x.argmax(1), self.body(x)))\n"
        "assert (self.kept[0][1].detach().cpu().numpy() * 2).dtype == 'float32'\n" + OUTPUT
    )
    assert Trial(tmp_path, build="self.kept = []", forward=forward).agrees()


def test_a_factor_takes_the_dtype_of_the_one_that_it_is_summed_with(tmp_path):
    top = """
class Pool(nn.Module):
    def forward(self, states, scores):
        weights = F.softmax(scores, dim=-1)
        return torch.einsum("blh,bl->bh", states, weights)
"""
    forward = "h = self.pools[0](x.view(16, 2, 4), self.body(x)[:, :2])\n"
    forward += "assert h.dtype == torch.float32\n"
    build = "self.pools = nn.ModuleList([Pool()])"
    trial = Trial(tmp_path, top=top, build=build, forward=forward + "return self.head(x) + h")
    assert trial.agrees() and "half_to_float" not in rewritten(trial)


PLUG_IN = """\
import torch
from apex import amp
from framework import Metric, Model

class Score(Metric):
    def update(self, step):
        self.seen = step["scores"].cpu().numpy() * 2

class Trainer(Model):
    def start(self, options):
        options.update(amp=True)
        self.net, self.optimizer = amp.initialize(self.net, self.optimizer, opt_level="O1")

    def train_step(self, x, y):
        self.optimizer.zero_grad()
        scores = self.net(x)
        loss = torch.nn.functional.cross_entropy(scores, y)
        with amp.scale_loss(loss, self.optimizer) as scaled:
            scaled.backward()
        self.optimizer.step()
        return {"scores": scores}
"""


@pytest.mark.parametrize(("extra", "is_cast"), [("", False), ("GIVEN_AWAY = [Score()]\n", True)])
def test_a_plug_in_of_the_trainers_library_gets_what_was_widened(tmp_path, extra, is_cast):
    rewrite(write_files(tmp_path, {"train.py": PLUG_IN + extra}))
    text = (tmp_path / "train.py").read_text()
    assert "self.net(x).float()" in text or "half_to_float(self.net(x))" in text
    assert ('= step["scores"].cpu()' not in text) == is_cast


def test_the_helper_is_not_put_in_a_module_about_something_else(tmp_path):
    user = "import torch\nfrom . import models\n\ndef show(x):\n    return x.cpu().numpy() * 2\n"
    files = {
        "pkg/__init__.py": "",
        "pkg/models.py": "from . import lstm_utilities\n",
        "pkg/lstm_utilities.py": "import torch\n",
        **{f"pkg/{name}.py": user for name in ("first", "second")},
    }
    top = "from pkg import first, second\nHOOKS = [first.show, second.show]"
    write_files(tmp_path / "before", files)
    trial = Trial(tmp_path, top=top)
    assert (
        trial.agrees() and (trial.after / "pkg/lstm_utilities.py").read_text() == "import torch\n"
    )
    assert "x.float() if x.dtype" in (trial.after / "pkg/first.py").read_text()


def test_the_helper_goes_below_the_settings_of_libraries(tmp_path):
    top = "\ntorch.backends.cudnn.benchmark = True\nHOOKS = [lambda x: x.cpu() * 2]"
    text = rewritten(Trial(tmp_path, top=top))
    assert text.index("cudnn.benchmark") < text.index("def half_to_float") < text.index("HOOKS")


@pytest.mark.parametrize(("library", "is_cast"), [("sklearn.metrics", False), ("scores", True)])
def test_a_score_of_sklearns_is_no_half_tensor(tmp_path, library, is_cast):
    top = (
        f"from {library} import accuracy_score\n"
        "def score(x, y):\n    return accuracy_score(y.cpu(), model(x).argmax(1).cpu())"
    )
    text = rewritten(Trial(tmp_path, top=top, after="sys.last = score(x, y)"))
    assert ("half_to_float(" in text) == is_cast


DECORATED = """
from functools import partial

def logged(function):
    def wrapper(key, out):
        print((out * 1e4).pow(2).sum().log().item())
        return function(key, out)
    return wrapper

@logged
def shape_of(key, out):
    return out.shape

bound = partial(shape_of, 1)
"""


@pytest.mark.parametrize("call", ["shape_of(1, out)", "bound(out)"])
def test_a_decorator_may_compute_with_what_its_function_only_looks_at(tmp_path, call):
    before = "optimizer.zero_grad()\nout = model(x)"
    assert Trial(tmp_path, top=DECORATED, before=before, output="out", after=f"n = {call}").agrees()
