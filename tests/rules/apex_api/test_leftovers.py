"""What only served Apex goes, and what may serve anything else stays."""

import sys

import pytest
import torch

from ampmigrate import compat
from tests.support.migrating import migrated

TRAIN = """
import torch
{top}

def train(net, head, fp16):
    opt = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.1)
    if fp16:
        {start}
    loss = head(net(torch.ones(2))).sum() / 64
    with amp.scale_loss(loss, opt) as scaled:
        scaled.backward()
    opt.step()
    {end}
"""
INITIALIZE = "[net, head], opt = amp.initialize([net, head], opt)"
PACKED = "models, opt = amp.initialize([net, head], opt)"
ANNOUNCED = """
try:
    from apex import amp
    print("APEX: ON")
except ImportError:
    print("APEX: OFF")
"""
GETTER = """
try:
    from apex import amp
    _found = True
except ImportError:
    _found = False

def has_it():
    return _found
"""


def rewritten(*start, top="from apex import amp", end="", files=None):
    start = "\n        ".join(start or [INITIALIZE])
    source = TRAIN.format(top=top, start=start, end=end)
    done = migrated({"a.py": source} | (files or {}), device="cpu")
    assert done.outcomes == ["native"]
    return done.texts["a.py"]


def run(text):
    names = {}
    exec(text, names)
    return names


def trained(text):
    net, head, seen = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), []
    head.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    result = run(text)["train"](net, head, True)
    assert seen == [torch.float16]
    return result


def test_messages_say_what_now_happens(capsys):
    trained(rewritten('print("Using NVIDIA Apex for speed")', INITIALIZE, top=ANNOUNCED))
    assert capsys.readouterr().out == "Using PyTorch for speed\n"


@pytest.mark.parametrize(
    "line",
    ['print("using apex", fp16)', 'print("using apex")  # ampmigrate: skip', 'print("apex")'],
)
def test_message_with_a_value_or_a_mark_stays(line):
    assert line in rewritten(line, INITIALIZE)


def test_message_that_other_code_looks_for_stays():
    reader = {"logs.py": 'def is_mixed(log):\n    return "APEX: ON" in log'}
    assert 'print("APEX: ON")' in rewritten(top=ANNOUNCED, files=reader)


def test_message_about_another_apex_stays():
    line = 'print("using the apex of the heart")'
    assert line in rewritten(line, "x = 1", "print(x)", INITIALIZE)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Apex is missing", "ampmigrate is missing"),
        ("Please install apex from https://a.b/apex.", "Please install ampmigrate."),
        ("Install NVIDIA Apex (https://a.b/c) for --lamb", "Install ampmigrate for --lamb"),
    ],
)
def test_fallback_names_the_package_that_is_missing(text, said, capsys):
    source = f"""
        try:
            from apex.optimizers import FusedLAMB
        except ImportError:
            print("{text}")

        def build(parameters):
            return FusedLAMB(parameters)
    """
    run(migrated({"a.py": source}).texts["a.py"].replace("from ampmigrate", "from absent"))
    assert capsys.readouterr().out == f"{said}\n"


@pytest.mark.parametrize("has_else", [True, False])
def test_apex_is_not_blamed_when_fp16_is_only_off(has_else, capsys):
    test = "has_it() and not fp16:\n        pass\n    else" if has_else else "not has_it() or fp16"
    end = f'if {test}:\n        print("Did not find APEX")\n        print("carrying on")'
    trained(rewritten(top=GETTER, end=end))
    assert capsys.readouterr().out == "carrying on\n"


OPTIONAL = """\
def build(parameters, wanted):
    try:
        from apex.optimizers import FusedLAMB
        print("Found NVIDIA Apex")
        found = True
    except ImportError as error:
        print("Cannot load "
              "APEX, so --apex is off: %s" % type(error).__name__)
        found = False
    assert found or not wanted, ("Apex is not available "  # Why.
                                 f"for {len(parameters)} weights")
    return FusedLAMB(parameters) if found else None
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_all_that_is_said_of_an_optional_import_names_ampmigrate(newline, capsys):
    source = OPTIONAL.replace("\n", newline)
    text = migrated({"a.py": source}).texts["a.py"]
    assert 'print("Found ampmigrate")' in text
    assert list(map(indent_of, text.splitlines())) == list(map(indent_of, source.splitlines()))
    with pytest.raises(AssertionError, match="ampmigrate is not available for 0 weights"):
        run(text.replace("from ampmigrate", "from absent"))["build"]([], True)
    said = "Cannot load ampmigrate, so --apex is off: ModuleNotFoundError\n"
    assert capsys.readouterr().out == said


def indent_of(line):
    return len(line) - len(line.lstrip())


def test_local_import_of_the_shim_waits_for_its_option():
    source = """
        def build(parameters, fp16, lamb):
            if fp16:
                from apex.optimizers import FusedLAMB
                if lamb:
                    return FusedLAMB(parameters)
    """
    text, weights = migrated({"a.py": source}).texts["a.py"], torch.nn.Linear(1, 1).parameters()
    assert run(text.replace("from ampmigrate", "from absent"))["build"]([], True, False) is None
    assert isinstance(run(text)["build"](weights, True, True), compat.optimizers.FusedLAMB)


@pytest.mark.parametrize(("given", "is_native"), [("", True), (", affine=False", False)])
def test_layer_norm_from_a_factory(given, is_native):
    factory = (
        "def make(size, affine=True):\n    return FusedLayerNorm(size, 1e-5, affine)\nnet = make("
    )
    source = NORM.format(body="m.bias.data.zero_()", options=given)
    text = migrated({"a.py": source.replace("net = FusedLayerNorm(", factory)}).texts["a.py"]
    assert ("ampmigrate" not in text) == is_native
    assert len(run(text)["result"]) == 3


def test_choice_between_two_equal_layers_goes():
    source = """
        import torch

        def norm(size):
            if torch.cuda.is_available():
                try:
                    from apex.normalization import FusedLayerNorm
                    return FusedLayerNorm(size)
                except ImportError:
                    pass
            return torch.nn.LayerNorm(size)
    """
    text = migrated({"a.py": source}).texts["a.py"]
    assert text.count("return") == 1 and "is_available" not in text
    assert isinstance(run(text)["norm"](2), torch.nn.LayerNorm)


def test_amp_assigned_to_itself_goes():
    top = "from apex import amp\ndef show(amp=None):\n    return amp.state_dict() if amp else None"
    text = rewritten("global amp", "amp = amp", INITIALIZE, top=top, end="return show(amp=amp)")
    assert trained(text) and "amp = " not in text


def test_heading_and_demand_for_apex_go():
    top = "from apex import amp\n# Halves the memory, need to install apex.\nSIZE = 1"
    text = rewritten("print(1)", "# Initialization", INITIALIZE, top=top)
    assert "# Halves the memory.\n" in text and "Initialization" not in text


@pytest.mark.parametrize(("call", "goes"), [("log.add(scale)", True), ("zoo.add(scale)", False)])
def test_handler_goes_unless_a_library_may_need_it(call, goes):
    end = f"""try:
        from apex.amp import _amp_state
        scale = _amp_state.loss_scalers[0]._loss_scale
        {call}
    except ImportError:
        print("Cannot import apex.amp._amp_state")"""
    text = rewritten(top="import zoo\nfrom apex import amp\nlog = zoo.Log()", end=end)
    assert call in text and ("except ImportError" not in text) == goes


@pytest.mark.parametrize(
    ("files", "goes"),
    [({}, True), ({"__init__.py": ""}, False), ({"b.py": "import a\nf = a.has_it"}, False)],
)
def test_function_that_returns_the_flag_goes_if_it_is_private(files, goes):
    text = rewritten("assert has_it()", INITIALIZE, top=GETTER, files=files)
    assert "_found" not in text if goes else run(text)["has_it"]() == ("b.py" in files)
    trained(text)


@pytest.mark.parametrize(
    ("lines", "goes"),
    [
        (["assert len(models) == 2", "net, head = models"], True),
        (["net = models[0]", "head = models[1]"], True),
        (["net, head = models", "print(models)"], False),
        (["net, head = models", "assert len(models) == 2, net"], False),
        (["head, net = models", "head, net = net, head"], False),
    ],
)
def test_list_of_models_goes_if_it_is_only_taken_apart(lines, goes):
    text = rewritten(PACKED, *lines)
    assert ("models" not in text) == goes
    trained(text)


def test_flag_is_not_tested_twice():
    source = """
        import torch
        from apex import amp

        def predict(opts, x):
            net = torch.nn.Linear(2, 2)
            if opts.fp16:
                net = amp.initialize(net, enabled=opts.fp16, opt_level="O2")
            with torch.no_grad():
                print(net(x).argmax())
    """
    text = migrated({"a.py": source}).texts["a.py"]
    assert "\n    if opts.fp16:\n        halve_weights(net)\n" in text


def test_to_python_float_becomes_item():
    top = "from apex import amp\nfrom apex.fp16_utils import *"
    text = rewritten(top=top, end="return to_python_float(loss.data), to_python_float(loss * 0)")
    assert "ampmigrate" not in text
    assert list(map(type, trained(text))) == [float, float]


def test_to_python_float_of_a_list_keeps_working():
    source = "from apex.fp16_utils import to_python_float\nresult = to_python_float([2.0])"
    assert run(migrated({"a.py": source}).texts["a.py"])["result"] == 2.0


@pytest.mark.parametrize(("more", "is_direct"), [("", True), ("FusedLAMB = None", False)])
def test_one_class_of_the_shim_is_imported_by_its_name(more, is_direct):
    source = f"import apex\n{more}\nbuild = lambda weights: apex.optimizers.FusedLAMB(weights)"
    text = migrated({"a.py": source}).texts["a.py"]
    assert ("as apex" not in text) == is_direct
    assert isinstance(run(text)["build"]([torch.ones(1)]), compat.optimizers.FusedLAMB)


NORM = """
import torch
from torch import nn
from apex.normalization import FusedLayerNorm

def initialize(m):
    if isinstance(m, nn.LayerNorm):
        {body}

torch.manual_seed(0)
net = FusedLayerNorm(3{options}).apply(initialize)
result = net(torch.arange(3.0)).tolist()
"""


@pytest.mark.parametrize(
    ("body", "options", "is_native"),
    [
        ("m.bias.data.zero_(); m.weight.data.fill_(1.0)", "", True),
        ("nn.init.constant_(m.bias, 0); nn.init.ones_(m.weight)", "", True),
        ("m.bias.data.zero_()", ", elementwise_affine=False", False),
        ("m.bias.data.zero_()", ", 1e-5, False", False),
        ("m.bias.data.zero_()", ", 1e-5, True", True),
        ("m.bias.data.zero_()", ", elementwise_affine=True", True),
        ("m.bias.data.zero_()", ", 1e-5, bool(0)", False),
        ("m.weight.data.zero_()", "", False),
        ("m.bias.data.zero_()\n    else:\n        m.bias.data.fill_(2)", "", False),
    ],
)
def test_layer_norm_is_torchs_if_the_initializer_changes_nothing(
    body, options, is_native, monkeypatch
):
    source = NORM.format(body=body, options=options)
    done = migrated({"a.py": source})
    assert ("ampmigrate" not in done.texts["a.py"]) == is_native
    assert (("AMP316", "note") in done.findings) == is_native
    monkeypatch.setitem(sys.modules, "apex.normalization", compat.normalization)
    assert run(done.texts["a.py"])["result"] == pytest.approx(run(source)["result"])


DDP = """
from apex.parallel import DistributedDataParallel as DDP
import zoo

def train(net, x):
    net = DDP(net)
    opt = zoo.Optimizer([p for p in net.parameters()])
    {line}
    opt.backward(net(x){penalty})
    opt.step()
"""


@pytest.mark.parametrize(
    ("line", "penalty", "is_native"),
    [
        ("", "", True),
        ("net = DDP(net.module, device_ids=[0])", "", True),
        ("", " + net.module.weight.sum()", False),
        ("kinds = list((DDP, zoo.Net)); assert any(isinstance(net, k) for k in kinds)", "", True),
        ("kinds = [DDP]; zoo.wrap(net, kinds)", "", False),
    ],
)
def test_wrapper_is_torchs_unless_it_would_differ(line, penalty, is_native):
    done = migrated({"a.py": DDP.format(line=line, penalty=penalty)})
    assert ("ampmigrate" not in done.texts["a.py"]) == is_native


FREEZE = "for p in net.head.parameters(): p.requires_grad = {}"


@pytest.mark.parametrize(
    ("before", "after", "is_native"),
    [
        (FREEZE.format(False), FREEZE.format(True), False),
        (FREEZE.format(False), "net.requires_grad_()", False),
        (
            "net.bias.requires_grad = False; net.bias.requires_grad = True",
            FREEZE.format(True),
            True,
        ),
        ("net.bias.requires_grad = False", "net.bias.requires_grad = True", False),
        (FREEZE.format(False), "x.requires_grad_()", True),
        (f"{FREEZE.format(False)}\n    {FREEZE.format(True)}", "", True),
        ("", f"{FREEZE.format(False)}\n    {FREEZE.format(True)}", True),
    ],
)
def test_wrapper_is_not_torchs_if_parameters_are_unfrozen_later(before, after, is_native):
    source = DDP.format(line=after, penalty="").replace("x):\n", f"x):\n    {before}\n")
    assert ("ampmigrate" not in migrated({"a.py": source}).texts["a.py"]) == is_native


DISTILLING = """
import torch
from apex.parallel import DistributedDataParallel as DDP

class Net(torch.nn.Module):
    @classmethod
    def load(cls, info=False):
        net = cls()
        if info:
            return net, "info"
        return net

def train(x):
    net, teacher = Net.load(), Net.load()
    net = DDP(net)
    with torch.no_grad():
        kept = {kept}
    (net(x) + {term}).backward()
"""


@pytest.mark.parametrize(
    ("kept", "term", "is_native"),
    [
        ("teacher(x)", "kept", True),
        ("0", "teacher(x)", True),
        ("net.module.head(x)", "kept", True),
        ("0", "net.module.head(x)", False),
        ("net.module.weight", "kept", False),
        ("list(net.parameters())", "kept[0]", False),
    ],
)
def test_only_a_parameter_with_a_gradient_needs_the_shims_wrapper(kept, term, is_native):
    text = migrated({"a.py": DISTILLING.format(kept=kept, term=term)}).texts["a.py"]
    assert ("ampmigrate" not in text) == is_native


def test_loss_of_another_script_does_not_keep_the_shims_wrapper():
    guard = '\nif __name__ == "__main__":\n    {}\n'
    files = {
        "nets.py": "import torch\ndef load():\n    return NET\nNET = torch.nn.Linear(2, 2)",
        "loop.py": DDP.format(line="", penalty=""),
        "a.py": "import loop, nets" + guard.format("loop.train(nets.load(), 0)"),
        "b.py": "import nets" + guard.format("net = nets.load(); net.weight.sum().backward()"),
    }
    assert "ampmigrate" not in migrated(files).texts["loop.py"]
    files["b.py"] = "import loop\n" + files["b.py"].replace("; ", "; loop.train(net, 0); ")
    assert "ampmigrate" in migrated(files).texts["loop.py"]


@pytest.mark.parametrize("top", ["", "from a import norm"])
def test_initializer_of_another_family_is_not_cited(top):
    other = f"""
        import torch
        {top}

        class Other(torch.nn.Module):
            def reset(self, m):
                if isinstance(m, torch.nn.LayerNorm):
                    m.bias.data.zero_()
    """
    own = "from apex.normalization import FusedLayerNorm\nnorm = FusedLayerNorm(2)"
    assert (("AMP316", "note") in migrated({"a.py": own, "b.py": other}).findings) == bool(top)


def test_message_names_torchs_wrapper():
    line = 'print("Using apex.parallel.DistributedDataParallel.")'
    text = migrated({"a.py": DDP.format(line=line, penalty="")}).texts["a.py"]
    assert line.replace("apex", "torch.nn") in text


def test_second_model_of_an_initialize_is_no_parameter_of_the_first():
    top = "from apex import amp\nfrom apex.parallel import DistributedDataParallel as DDP"
    assert "ampmigrate" not in rewritten(INITIALIZE, "net = DDP(net)", top=top)


def test_reason_for_the_shims_wrapper_names_its_file():
    files = {
        "a.py": DDP.format(line="", penalty=" + net.module.weight.sum()"),
        "b.py": DDP.format(line="", penalty=""),
    }
    messages = [f.message for f in migrated(files).result.findings if f.code == "AMP303"]
    assert len(messages) == 1 and "at a.py:8" in messages[0]


LIBRARY = {
    "lib/__init__.py": "from .cuda import Scaler\nSIZE = 2",
    "lib/cuda.py": """
        try:
            from apex import amp
        except ImportError:
            amp = None

        class Scaler:
            def __call__(self, loss, optimizer):
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
    """,
}


@pytest.mark.parametrize(
    ("files", "outcome"),
    [({}, "shim"), ({"setup.py": ""}, "manual"), ({"b.py": "import lib\nlook(lib)"}, "manual")],
)
def test_class_that_a_copied_library_only_offers_moves_to_the_shim(files, outcome):
    top = "from lib import SIZE\nfrom apex import amp"
    done = migrated(LIBRARY | files | {"a.py": TRAIN.format(top=top, start=INITIALIZE, end="")})
    assert ("AMP116", outcome) in done.findings
    assert done.outcomes == ["native"]
    # The program does not come to need ampmigrate for code that it never runs.
    assert run(done.texts["lib/cuda.py"].replace("ampmigrate", "absent"))["amp"] is None


CLONE = {
    "lib/apex/setup.py": "",
    "lib/apex/apex/__init__.py": "from . import amp",
    "lib/apex/apex/amp/__init__.py": "from .frontend import initialize",
    "lib/apex/apex/amp/frontend.py": "def initialize(models, optimizers): ...",
    "lib/apex/apex/amp/_amp_state.py": "",
}


@pytest.mark.parametrize(
    "top", ["from lib.apex.apex import amp", "import lib.apex.apex.amp as amp"]
)
@pytest.mark.parametrize("files", [{}, {"lib/__init__.py": "", "lib/tools.py": ""}, CLONE])
def test_apex_is_recognised_through_a_clone(top, files):
    trained(rewritten(top=top, files=files))


@pytest.mark.parametrize("end", ["", "return to_python_float(loss)", "return tofp16()(loss.data)"])
def test_star_import_of_apex_in_a_file_that_is_star_imported(end):
    files = {
        "util.py": "from apex.fp16_utils import *\nfrom apex import amp",
        "a.py": TRAIN.format(top="from util import *", start=INITIALIZE, end=end),
    }
    done = migrated(files, device="cpu")
    assert done.outcomes == ["native"]
    result = trained(done.texts["a.py"].replace("from util import *", done.texts["util.py"]))
    assert (result is not None) == bool(end)


@pytest.mark.parametrize(
    ("comment", "result"),
    [
        ("# Nvidia-apex", "# mixed precision"),
        ("# see: https://github.com/NVIDIA/apex", None),
        ("# Check if we have Apex", None),
        ("# Mixed precision training https://github.com/NVIDIA/apex", "# Mixed precision training"),
        ("# Wrap it (should be after apex fp16 initialization)", "# Wrap it"),
        ("# Mixed precision with NVIDIA Apex.", "# Mixed precision with PyTorch."),
    ],
)
def test_comment_no_longer_credits_apex(comment, result):
    lines = rewritten("print(1)", comment, "print(fp16)", INITIALIZE).splitlines()
    between = lines[lines.index("        print(1)") + 1 : lines.index("        print(fp16)")]
    assert [line.strip() for line in between] == ([result] if result else [])


@pytest.mark.parametrize(
    "line",
    [
        "# The paper's results used Apex.",
        "# Mixed precision is slower than with Apex",
        "# see https://github.com/NVIDIA/apex/issues/1",
        "# Copied from https://github.com/NVIDIA/apex",
        "# Level O1 (through NVIDIA apex)",
        "# Crop it (around the apex)",
        "# Faster (needs NVIDIA apex and a Volta GPU)",
        "# Check if the batch is even before it goes to apex",
        "names = ['fast (through NVIDIA apex)']; print(names)",
    ],
)
def test_text_that_still_holds_stays(line):
    assert f"{line}\n" in rewritten(line, "print(fp16)", INITIALIZE)


@pytest.mark.parametrize(
    "comments",
    [
        "\n    # Many GPUs\n    #if many:\n        #net = wrap(net)",
        "        # net = wrap(net)",
        "    # net = wrap(net)",
    ],
)
def test_code_that_the_author_commented_out_stays(comments):
    text = rewritten(f"{INITIALIZE}\n{comments}")
    assert (comments if "many" in comments else "\n    # net = wrap(net)\n") in text
    trained(text)


def test_help_on_the_levels_no_longer_points_to_apex():
    top = """from apex import amp
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--level", help="Apex AMP optimization level, O0 or O1."
                                    "See details at https://nvidia.github.io/apex/amp.html")"""
    assert 'help="AMP optimization level, O0 or O1.")\n' in rewritten(top=top)


@pytest.mark.parametrize("end", ["", "return idle"])
def test_optimizer_that_was_only_made_for_apex_goes(end):
    making = "idle = torch.optim.Adam(head.parameters(), lr=0)"
    lines = [
        "net, opt = amp.initialize(net, opt)",
        making,
        "head, idle = amp.initialize(head, idle)",
    ]
    text = rewritten(*lines, end=end)
    assert (making in text) == bool(end)
    trained(text)


@pytest.mark.parametrize("other", ["", "from a import _use_apex", "import a\nprint(a._use_apex)"])
def test_choice_by_torchs_version_goes(other):
    source = """
        import torch

        _native = False
        _use_apex = False
        if torch.__version__ < "1.6":
            from apex import amp
            _use_apex = True
        else:
            _native = True
    """
    text = migrated({"a.py": source, "b.py": f"{other}\n_use_apex = 0"}).texts["a.py"]
    assert "if " not in text and text.count("_native") == 1 and run(text)["_native"]
    assert ("_use_apex" in text) == bool(other)


def test_class_stays_in_the_module_that_offers_it():
    files = {
        "fast.py": "from apex.optimizers import FusedSGD as SGD",
        "a.py": "import fast\nbuild = lambda weights: fast.SGD(weights, lr=0.1)",
    }
    texts = migrated(files).texts
    assert texts["a.py"] == files["a.py"] and run(texts["fast.py"])["SGD"] is torch.optim.SGD


def test_class_that_is_only_registered_is_reported():
    done = migrated({"a.py": "from apex.optimizers import FusedSGD\nKINDS = {1: FusedSGD}"})
    assert ("AMP302", "native") in done.findings


@pytest.mark.parametrize(("base", "is_noted"), [("object", False), ("torch.nn.Module", True)])
def test_only_a_network_may_pickle_a_layer(base, is_noted):
    source = f"""
        import torch
        from apex.normalization import FusedLayerNorm

        class Thing({base}): ...

        norm = FusedLayerNorm(2)
        torch.save([Thing()], "file")
    """
    assert (("AMP317", "note") in migrated({"a.py": source}).findings) == is_noted


def test_new_function_leaves_an_import_with_its_settings():
    top = 'from apex import amp\nimport warnings\nwarnings.filterwarnings("default", "none")'
    text = rewritten(top=top, end="amp.load_state_dict({})")
    assert text.index("filterwarnings") < text.index("def load_scaler_state")
    trained(text)


def test_help_and_messages_lose_their_aside_on_apex(capsys):
    top = """from apex import amp
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--fp16", help="16 bits (through NVIDIA apex) or not")
say = print"""
    line = 'say("AMP on (check https://github.com/NVIDIA/apex for more).")'
    text = rewritten(line, INITIALIZE, top=top)
    trained(text)
    assert capsys.readouterr().out == "AMP on.\n"
    assert "16 bits or not" in run(text)["parser"].format_help()


@pytest.mark.parametrize("end", ["", "return copy", "return locals()"])
def test_result_of_initialize_goes_if_nothing_reads_it(end):
    text = rewritten("copy, opt = amp.initialize(net, opt)", end=end)
    assert ("copy = net" in text) == bool(end)
    trained(text)


@pytest.mark.parametrize(
    ("caught", "first", "rate", "goes"),
    [
        ("ImportError", 'print("using torch")', 0.1, True),
        ("ImportError", "weights.reverse()", 0.1, False),
        ("ImportError", 'print("using torch")', 0.2, False),
        ("Exception", 'print("using torch")', 0.1, False),
    ],
)
def test_fallback_goes_if_it_became_the_same(caught, first, rate, goes):
    source = f"""
        import torch

        def build(net, weights):
            try:
                from apex.optimizers import FusedAdam
                opt = FusedAdam(net.parameters(), lr=0.1, weight_decay=0.5)
            except {caught}:
                {first}
                opt = torch.optim.AdamW(net.parameters(), lr={rate}, weight_decay=0.5)
            return opt
    """
    text = migrated({"a.py": source}).texts["a.py"]
    assert ("except" not in text) == goes
    assert run(text)["build"](torch.nn.Linear(2, 2), []).defaults["lr"] == 0.1


OWN_PROBE = 'def is_apex_available():\n    return importlib.util.find_spec("apex") is not None'


@pytest.mark.parametrize(
    ("top", "test"),
    [
        ("", 'importlib.util.find_spec("apex")'),
        (OWN_PROBE, "is_apex_available()"),
        ("from transformers import is_apex_available", "is_apex_available()"),
        ('FOUND = importlib.util.find_spec("apex") is not None', "FOUND"),
    ],
)
def test_import_behind_a_probe_stays_optional(top, test):
    source = f"""import importlib.util
{top}
if {test}:
    from apex.optimizers import FusedLAMB

def build(weights):
    if not {test}:
        return None
    return FusedLAMB(weights)
"""
    text = migrated({"a.py": source}).texts["a.py"]
    assert migrated({"a.py": text}).texts["a.py"] == text
    assert isinstance(run(text)["build"]([torch.ones(1)]), compat.optimizers.FusedLAMB)
    assert run(text.replace("ampmigrate", "absent"))["build"]([]) is None


def test_a_class_of_ours_follows_its_import_of_torch_above_a_try_that_uses_it():
    source = """
    TABLE = {}
    try:
        from apex.optimizers import FusedAdam
        TABLE["adam"] = FusedAdam
    except ImportError:
        pass
    """
    exec(migrated({"optimizers.py": source}).texts["optimizers.py"], names := {})
    assert names["TABLE"]["adam"].__mro__[1].__name__ == "AdamW"
