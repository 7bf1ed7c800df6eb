"""Generated programs train alike before and after the rewrite.

This is a quick slice. `python -m tests.property START STOP --save FOLDER` runs any seeds.
"""

from tests.property.cases import draw
from tests.property.trial import NATIVE_FLOOR, try_case

SEEDS = range(60)


def test_rewrites_are_native_and_train_alike(tmp_path):
    verdicts = {seed: try_case(draw(seed), tmp_path / str(seed)) for seed in SEEDS}

    assert {seed: each.problems for seed, each in verdicts.items() if each.problems} == {}
    # A fallback runs on the shim both times, so it agrees with itself and shows nothing.
    fallbacks = {seed: each.obstacles for seed, each in verdicts.items() if not each.native}
    assert 1 - len(fallbacks) / len(SEEDS) >= NATIVE_FLOOR, fallbacks
