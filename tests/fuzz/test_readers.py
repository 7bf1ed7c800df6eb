"""A few seconds of the fuzzer. `python -m tests.fuzz readers` runs it for longer."""

import pytest

from ampmigrate import engine
from tests.fuzz import readers
from tests.fuzz.inputs import GENERATORS, programs


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_damaged_input_causes_no_internal_error(generator):
    runs = [readers.check(*readers.make_input(seed, generator)) for seed in range(15)]
    assert {run.exit_code for run in runs} - {2}, (
        "every input was refused, so the reader was hardly tried"
    )


def test_fuzzer_notices_an_internal_error(monkeypatch):
    monkeypatch.setattr(engine, "migrate", lambda *_: 1 / 0)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        readers.check(*readers.make_input(0, programs))
