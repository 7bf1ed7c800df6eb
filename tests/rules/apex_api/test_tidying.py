"""The result reads as if the file's author had written it, and runs the same."""

import inspect
import sys
import types

import pytest
import torch

from ampmigrate import compat
from tests.support.migrating import migrated

STEP = """
def step(net, opt, {parameter}, seen):
    out = net(torch.ones(2))
    seen.append(net.dtype_seen)
    loss = out.sum() / 64
    if {test}:
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
    else:
        loss.backward()
    opt.step()
"""
MAIN = """
def main(fast):
    net, seen = torch.nn.Linear(2, 1), []
    net.register_forward_hook(lambda m, _, out: setattr(m, "dtype_seen", out.dtype))
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    if fast:
        from apex import amp
        net, opt = amp.initialize(net, opt, opt_level=LEVEL)
    else:
        amp = None
    step(net, opt, {given},
         seen)
    return seen

LEVEL = "O1"
"""
GUARD = 'if __name__ == "__main__":\n    main(True)\n'


def run(text):
    names = {"__name__": "imported"}
    exec(text, names)
    return names


def rewritten(files):
    done = migrated(files, device="cpu")
    assert set(done.outcomes) <= {"native"}, done.result.findings
    return done.texts


def assert_switches(text):
    main = run(text)["main"]
    assert main(True) == [torch.float16] and main(False) == [torch.float32]


@pytest.mark.parametrize("guard", [GUARD, ""])
@pytest.mark.parametrize(
    ("top", "parameter", "test", "given"),
    [("", "amp", "amp is not None", "amp"), ("from apex import amp", "half", "half", "fast")],
)
def test_unread_parameter_goes_only_from_a_script(top, parameter, test, given, guard):
    source = f"import torch\n{top}{STEP}{MAIN}{guard}"
    text = rewritten({"a.py": source.format(parameter=parameter, test=test, given=given)})["a.py"]
    assert_switches(text)
    assert (parameter in run(text)["step"].__code__.co_varnames) == (not guard)
    assert ("stays for existing callers" in text) == (not guard)
    assert "import amp" not in text and "amp = None" not in text


def test_amp_is_not_imported_to_feed_another_file(monkeypatch):
    texts = rewritten(
        {
            "loop.py": "import torch" + STEP.format(parameter="amp", test="amp is not None"),
            "a.py": "import torch\nfrom loop import step" + MAIN.format(given="amp") + GUARD,
        }
    )
    monkeypatch.setitem(sys.modules, "loop", types.SimpleNamespace(**run(texts["loop.py"])))
    assert_switches(texts["a.py"])
    assert (
        "import amp" not in texts["a.py"]
        and "amp" not in run(texts["loop.py"])["step"].__code__.co_varnames
    )


@pytest.mark.parametrize(("level", "goes"), [("O1", True), ("O0", False)])
@pytest.mark.parametrize("asked", ["amp is None", "False if amp and seen else True"])
def test_scaler_answers_for_amp_only_if_they_agree(asked, level, goes):
    step = STEP.format(parameter="amp", test="amp is not None") + f"    seen.append({asked})\n"
    main = MAIN.format(given="amp").replace('"O1"', f'"O1" if torch.ones(1) < 0 else "{level}"')
    text = rewritten({"a.py": f"import torch{step}{main}{GUARD}"})["a.py"]
    assert ("amp = True" not in text) == goes and "import amp" not in text
    assert run(text)["main"](True) == [torch.float16 if goes else torch.float32, False]
    assert run(text)["main"](False) == [torch.float32, True]


@pytest.mark.parametrize(
    ("guard", "others", "mark", "goes"),
    [
        (GUARD, {}, "", True),
        (GUARD, {}, "  # ampmigrate: skip", False),
        (GUARD, {"b.py": "import a\nprint(a.LEVEL)"}, "", False),
        ("", {}, "", False),
    ],
)
def test_unread_global_goes_only_from_a_script(guard, others, mark, goes):
    main = MAIN.format(given="amp").replace('"O1"', f'"O1"{mark}')
    source = "import torch" + STEP.format(parameter="amp", test="amp") + main + guard
    text = rewritten({"a.py": source} | others)["a.py"]
    assert ("LEVEL" not in text) == goes
    assert_switches(text)


def test_flag_that_told_of_the_import_becomes_the_switch():
    source = """
        import torch

        HAS_APEX = False
        if FAST:
            try:
                from apex import amp
                HAS_APEX = True
            except ImportError:
                raise ImportError("Please install apex")
        net, seen = torch.nn.Linear(2, 1), []
        net.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        if HAS_APEX:
            net, opt = amp.initialize(net, opt)
        for _ in range(1):
            opt.zero_grad()
            loss = net(torch.ones(2)).sum()
            if HAS_APEX:
                with amp.scale_loss(loss, opt) as scaled:
                    scaled.backward()
            else:
                loss.backward()
            opt.step()
    """
    text = rewritten({"a.py": source})["a.py"]
    assert "APEX" not in text
    assert run(f"FAST = 1\n{text}")["seen"] == [torch.float16]
    assert run(f"FAST = None\n{text}")["seen"] == [torch.float32]


def test_torch_keeps_the_name_that_the_file_gave_it():
    source = "import torch as th" + STEP.format(parameter="amp", test="amp") + MAIN
    source = source.format(given="amp").replace("torch.", "th.")
    text = rewritten({"a.py": source})["a.py"]
    assert "torch." not in text and "import torch\n" not in text
    assert_switches(text)


@pytest.mark.parametrize(("parameter", "spelled"), [("size", " nn."), ("nn", " torch.nn.")])
def test_submodule_keeps_its_name_unless_that_is_hidden(parameter, spelled):
    source = f"""
        from torch import nn
        from apex import parallel

        def build({parameter}):
            return parallel.SyncBatchNorm({parameter},
                                          affine=False)
    """
    text = rewritten({"a.py": source})["a.py"]
    *_, first, second = text.splitlines()
    assert spelled in first and ("import torch\n" in text) == ("torch" in spelled)
    assert first.index("(") + 1 == second.index("affine")
    assert type(run(text)["build"](2)) is torch.nn.SyncBatchNorm


def test_class_is_not_imported_under_the_name_of_another():
    source = "from apex.optimizers import FusedAdam as Adam\nbuild = lambda weights: Adam(weights)"
    text = rewritten({"a.py": source})["a.py"]
    assert " as " not in text
    assert type(run(text)["build"]([torch.ones(1)])) is torch.optim.AdamW


def test_shim_is_not_imported_as_apex():
    source = """
        import apex

        def build(weights):
            return apex.parallel.LARC.LARC(apex.optimizers.FusedLAMB(weights))
    """
    text = migrated({"a.py": source}).texts["a.py"]
    assert "apex" not in text
    assert type(run(text)["build"]([torch.ones(1)]).optim) is compat.optimizers.FusedLAMB


@pytest.mark.parametrize("otherwise", ['elif kind == "lamb":', "with torch.no_grad():"])
def test_option_that_is_off_needs_no_ampmigrate(otherwise):
    source = f"""
        import torch
        from apex.optimizers import FusedLAMB

        def build(kind, weights):
            if kind == "sgd":
                return torch.optim.SGD(weights, lr=0.1)
            {otherwise}
                return FusedLAMB(weights)
    """
    text, weights = migrated({"a.py": source}).texts["a.py"], [torch.ones(1)]
    assert type(run(text)["build"]("lamb", weights)) is compat.optimizers.FusedLAMB
    assert (
        type(run(text.replace("ampmigrate", "absent"))["build"]("sgd", weights)) is torch.optim.SGD
    )
    files = {"a.py": source, "b.py": "import a\nprint(a.FusedLAMB)"}
    assert "FusedLAMB" in run(migrated(files).texts["a.py"])


def test_try_goes_once_its_import_has_gone():
    source = """
        try:
            from apex.optimizers import FusedLAMB
            try:
                from apex.parallel import convert_syncbn_model
                CAN_SYNC = True
            except AttributeError:
                CAN_SYNC = False
        except ImportError:
            CAN_SYNC = False

        def build(weights, layer):
            return FusedLAMB(weights), convert_syncbn_model(layer) if CAN_SYNC else None
    """
    text = migrated({"a.py": source}).texts["a.py"]
    assert "AttributeError" not in text
    assert (
        type(run(text)["build"]([torch.ones(1)], torch.nn.BatchNorm1d(2))[1])
        is torch.nn.SyncBatchNorm
    )


@pytest.mark.parametrize("given", ["fast", "half=fast"])
@pytest.mark.parametrize("apart", [False, True])
def test_flag_goes_from_a_function_that_now_requires_the_scaler(monkeypatch, apart, given):
    manual = '    """One step.\n\n    half: whether to\n        scale\n    seen: dtypes\n    """\n'
    step = STEP.format(parameter="half", test="half").replace("seen):\n", f"seen):\n{manual}")
    step = "import torch\nfrom apex import amp" + step
    main = MAIN.format(given=given).replace("  seen)", "  seen=seen)") + GUARD
    files = {"loop.py": step, "a.py": "import torch\nfrom loop import step" + main}
    texts = rewritten(files if apart else {"a.py": step + main})
    home = run(texts["loop.py" if apart else "a.py"])
    monkeypatch.setitem(sys.modules, "loop", types.SimpleNamespace(**home))
    assert_switches(texts["a.py"])
    assert list(inspect.signature(home["step"]).parameters) == ["net", "opt", "seen", "scaler"]
    assert inspect.getdoc(home["step"]) == "One step.\n\nseen: dtypes"
    assert "existing callers" not in "".join(texts.values())


TRAINER = """
# try:
from apex import amp
# except:
#     pass
import argparse
import torch

class Trainer:
    def __init__(self, net, opt, level):
        if level:
            print(f"using apex.amp with opt_level {level}")
            self.net, self.opt = amp.initialize(net, opt, opt_level=level)
        else:
            self.net, self.opt = net, opt
        self._use_apex = level is not None

    def step(self):
        loss = self.net(torch.ones(2)).sum() / 64
        if self._use_apex:
            with amp.scale_loss(loss, self.opt) as scaled:
                scaled.backward()
        else:
            loss.backward()
        self.opt.step()

def main(fast):
    net, seen = torch.nn.Linear(2, 1), []
    net.register_forward_hook(lambda m, _, out: seen.append(out.dtype))
    Trainer(net, torch.optim.SGD(net.parameters(), lr=0.1), "O1" if fast else None).step()
    return seen
"""


@pytest.mark.parametrize("other", ["", "def asks(trainer):\n    return trainer._use_apex\n"])
def test_trainer_keeps_nothing_that_only_served_apex(other, capsys):
    text = rewritten({"a.py": TRAINER, "b.py": other})["a.py"]
    assert_switches(text)
    assert capsys.readouterr().out == "using torch.amp with opt_level O1\n"
    assert text.count("self.net, self.opt =") == 1 and "#" not in text
    assert ("_use_apex" in text) == bool(other)


@pytest.mark.parametrize(("bases", "stays"), [("(object)", False), ("(library.Trainer)", True)])
@pytest.mark.parametrize("flag", ["_use_apex", "_mixed"])
def test_a_private_flag_stays_if_a_base_out_of_sight_may_read_it(flag, bases, stays):
    source = TRAINER.replace("class Trainer", f"import library\nclass Trainer{bases}")
    assert (flag in rewritten({"a.py": source.replace("_use_apex", flag)})["a.py"]) == stays


SAVING = """
import torch

def save(amp):
    return "state" if amp else None

def start(fast):
    net, seen = torch.nn.Linear(2, 1), []
    net.register_forward_hook(lambda m, _, out: seen.append(out.dtype))
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    if fast:
        from apex import amp
        net, opt = amp.initialize(net, opt, opt_level="O1")
    else:
        {declaration}
        amp = None
    loss = net(torch.ones(2)).sum() / 64
    if fast:
        with amp.scale_loss(loss, opt) as scaled:
            scaled.backward()
    else:
        loss.backward()
    opt.step()
    return save(amp), seen
"""


@pytest.mark.parametrize("declaration", ["", "global amp"])
def test_amp_that_is_only_tested_becomes_a_flag(declaration):
    text = rewritten({"a.py": SAVING.format(declaration=declaration)})["a.py"]
    start = run(text)["start"]
    assert (start(True), start(False)) == (("state", [torch.half]), (None, [torch.float]))
    assert "amp = True" in text and "import amp" not in text


def test_a_message_of_the_first_process_no_longer_credits_apex():
    source = """
        import argparse
        import apex
        parser = argparse.ArgumentParser()
        parser.add_argument("--sync_bn", help="enabling apex sync BN.")

        def prepare(model, rank):
            if rank == 0:
                print("using apex synced BN")
            return apex.parallel.convert_syncbn_model(model)
    """
    text = rewritten({"a.py": source})["a.py"]
    assert "using PyTorch synced BN" in text and "apex" not in text


@pytest.mark.parametrize(
    ("declared", "scale"), [("type=float, default=8", 8), ("default='dynamic'", 2**16)]
)
def test_only_a_scale_that_may_be_a_word_is_tested_for_one(declared, scale):
    source = f"""
        import argparse
        import torch
        from apex import amp
        parser = argparse.ArgumentParser()
        parser.add_argument("--loss_scale", {declared})
        args = parser.parse_args([])
        net = torch.nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        net, opt = amp.initialize(net, opt, opt_level="O1", loss_scale=args.loss_scale)
        with amp.scale_loss(net(torch.ones(2)).sum() / 64, opt) as scaled:
            scaled.backward()
        opt.step()
    """
    text = rewritten({"a.py": source})["a.py"]
    assert run(text)["scaler"].get_scale() == scale
    assert ("not in" in text) == (scale != 8)
