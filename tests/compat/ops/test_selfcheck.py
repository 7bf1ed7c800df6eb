"""The check that a GPU back end must pass, and what happens when it does not."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from ampmigrate.compat.ops import _backends
from ampmigrate.compat.ops._backends import reference, selfcheck

FUNCTIONS = ["focal_forward", "focal_backward", "deform_forward", "deform_backward"]


def backend(**replaced):
    functions = {name: getattr(reference, name) for name in FUNCTIONS}
    return SimpleNamespace(__name__="triton", **functions | replaced)


def spoiled(name, spoil, index=0):
    """The reference, with `spoil` applied to one result of one function."""

    def wrong(*arguments):
        result = getattr(reference, name)(*arguments)
        if torch.is_tensor(result):
            return spoil(result)
        return tuple(spoil(r) if i == index and r is not None else r for i, r in enumerate(result))

    return backend(**{name: wrong})


def last_is_nan(result):
    result.view(-1)[-1] = torch.nan
    return result


def test_a_right_back_end_passes():
    assert selfcheck.disagreement(backend(), "cpu") is None


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda result: result.half().float(), id="fp16 digits"),
        pytest.param(last_is_nan, id="one NaN"),
        pytest.param(lambda result: result[None], id="shape"),
        pytest.param(lambda result: result.double(), id="dtype"),
        pytest.param(lambda result: None, id="missing"),
    ],
)
@pytest.mark.parametrize(
    ("name", "index", "label"),
    [
        ("focal_forward", 0, "result"),
        ("focal_backward", 0, "result"),
        ("deform_forward", 0, "result"),
        ("deform_backward", 0, "d_input"),
        ("deform_backward", 1, "d_offset"),
        ("deform_backward", 2, "d_weight"),
        ("deform_backward", 3, "d_mask"),
    ],
)
def test_a_wrong_result_is_named(name, index, label, spoil):
    message = selfcheck.disagreement(spoiled(name, spoil, index), "cpu")
    assert message.startswith(f"{name}: {label} ")


def test_losing_only_the_tiny_losses_is_caught():
    flushed = spoiled("focal_forward", lambda loss: loss * (loss > 1e-9))
    assert selfcheck.disagreement(flushed, "cpu").startswith("focal_forward")


def test_the_old_kernels_padding_fault_is_caught():
    def height_padding_twice(*arguments):
        *tensors, geometry, needs = arguments
        geometry = geometry._replace(padding=geometry.padding[:1] * 2)
        return reference.deform_backward(*tensors, geometry, needs)

    message = selfcheck.disagreement(backend(deform_backward=height_padding_twice), "cpu")
    assert message.startswith("deform_backward")


def test_random_state_is_left_alone():
    before = torch.get_rng_state()
    selfcheck.disagreement(backend(), "cpu")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "context",
    [
        pytest.param(lambda: torch.autocast("cpu", torch.float16), id="autocast"),
        pytest.param(torch.inference_mode, id="inference mode"),
        pytest.param(lambda: torch.device("meta"), id="another default device"),
    ],
)
def test_the_callers_modes_do_not_matter(context):
    with context():
        assert selfcheck.disagreement(backend(), "cpu") is None


def test_it_can_run_inside_a_backward_pass():
    messages = []
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda grad: messages.append(selfcheck.disagreement(backend(), "cpu")))
    torch.autograd.grad(leaf.square(), leaf, create_graph=True)
    assert messages == [None]


def test_concurrent_checks_leave_deterministic_mode_as_it_was():
    torch.set_deterministic_debug_mode("warn")
    try:
        with ThreadPoolExecutor(4) as pool:
            messages = list(pool.map(selfcheck.disagreement, [backend()] * 4, ["cpu"] * 4))
        assert (messages, torch.get_deterministic_debug_mode()) == ([None] * 4, 1)
    finally:
        torch.set_deterministic_debug_mode("default")


@pytest.fixture
def choose(monkeypatch):
    """Picks a back end for "cuda:0", given a candidate that is checked on the CPU."""
    check = selfcheck.disagreement
    monkeypatch.delenv("AMPMIGRATE_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(selfcheck, "disagreement", lambda candidate, _: check(candidate, "cpu"))

    def choose(candidate):
        monkeypatch.setattr(_backends, "_load", lambda name: candidate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            chosen = [_backends.backend("cuda:0") for _ in range(2)]
        return chosen, [str(warning.message) for warning in caught]

    _backends._fastest.cache_clear()
    yield choose
    _backends._fastest.cache_clear()


def test_a_right_back_end_is_chosen_in_silence(choose):
    assert choose(backend()) == (["triton"] * 2, [])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wrong_back_end_warns_once_and_falls_back(choose, name):
    chosen, [warning] = choose(spoiled(name, torch.neg))
    assert chosen == ["reference"] * 2
    assert name in warning


def test_a_back_end_that_cannot_start_warns_once_and_falls_back(choose):
    def no_compiler(*arguments):
        raise RuntimeError("Failed to find C compiler")

    chosen, [warning] = choose(backend(focal_forward=no_compiler))
    assert chosen == ["reference"] * 2
    assert "Failed to find C compiler" in warning
