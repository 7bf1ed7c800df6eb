"""The comparison notices the mistakes that people make when they migrate by hand."""

import re
from dataclasses import replace

import pytest

from tests.property.cases import Case
from tests.property.comparison import differences
from tests.property.trial import train, try_case

CLIPS = Case(reader="norm_clip")
RAW_STEP = (r"scaler\.step\(optimizer\)\s+scaler\.update\(\)", "optimizer.step()")
NO_UNSCALE = (r"scaler\.unscale_\(optimizer\)", "pass")
NO_AUTOCAST = (r"with torch\.autocast\(.*\):", "if True:")
ALWAYS_AUTOCAST = (r"(torch\.autocast\(.*), enabled=.*\):", r"\1):")
MISTAKES = {
    "no_unscale": (CLIPS, NO_UNSCALE, "norm"),
    "no_unscale_before_a_silent_clip": (Case(reader="value_clip"), NO_UNSCALE, "gradients"),
    "raw_step": (Case(), RAW_STEP, "weight_changes"),
    "raw_step_that_adam_absorbs": (Case(optimizer="adam"), RAW_STEP, "gradients"),
    "no_autocast": (Case(), NO_AUTOCAST, "dtypes"),
    "autocast_when_off": (Case(guard="flag", on=False), ALWAYS_AUTOCAST, "dtypes"),
    "overflow_not_skipped": (
        replace(CLIPS, overflow=2),
        (r"scaler\.step\(optimizer\)", "optimizer.step()"),
        "steps",
    ),
    "scale_not_restored": (
        Case(resumes=True, overflow=1),
        (r"scaler\.load_state_dict\(.*\)", "pass"),
        "scaled_gradient",
    ),
}


@pytest.mark.parametrize(("case", "edit", "symptom"), MISTAKES.values(), ids=MISTAKES)
def test_notices_a_broken_rewrite(case, edit, symptom, tmp_path):
    verdict = try_case(case, tmp_path)
    assert verdict.native
    assert verdict.problems == []
    script = tmp_path / "after" / "train.py"
    broken, edits = re.subn(*edit, script.read_text())
    assert edits
    script.write_text(broken)

    before = train(case, tmp_path / "before", on_shim=True)
    found = differences(case, before, train(case, tmp_path / "after"))

    assert any(line.startswith(symptom) for line in found), found
