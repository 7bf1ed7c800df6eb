import pytest

from ampmigrate.codes import CODES, UNREADABLE_FILE
from tests.support.projects import ampmigrate


@pytest.mark.parametrize("key", ["AMP901", "amp901", "unreadable-file", "UNREADABLE_FILE"])
def test_explains_by_id_or_name(key):
    done = ampmigrate("explain", key)
    assert done.exit_code == 0
    assert done.stdout.startswith("AMP901 unreadable-file\n")
    assert "".join(UNREADABLE_FILE.explanation.split()) in "".join(done.stdout.split())


def test_typo_gets_the_nearest_match():
    done = ampmigrate("explain", "unredable-file")
    assert done.exit_code == 2
    assert "Did you mean AMP901 (unreadable-file)?" in done.stderr


def test_no_guess_when_nothing_is_near():
    done = ampmigrate("explain", "zzzzzz")
    assert done.exit_code == 2
    assert "Did you mean" not in done.stderr


def test_lists_every_code():
    listed = [line.split() for line in ampmigrate("explain").stdout.splitlines()]
    assert listed == [[id, CODES[id].name] for id in sorted(CODES)]
