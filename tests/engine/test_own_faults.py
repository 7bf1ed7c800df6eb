"""A bug of ours costs one setup its native form, and says so."""

import pytest

from ampmigrate import engine
from ampmigrate.engine import deciding, project_plan, setup_plan
from ampmigrate.options import Options
from ampmigrate.sources import Tree
from tests.support.projects import FIXTURES

PROGRAM = (FIXTURES / "oracle/programs/o1_basic/train.py").read_text()


def crash(*arguments):
    raise KeyError("scope")


def adding(line):
    def plan(setup, *arguments):
        made = setup_plan.plan_native(setup, *arguments)
        made.edits.after(setup.initializes[0].statement, line)
        return made

    return plan


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (crash, "the analysis failed with KeyError"),
        (adding("return"), "does not compile"),
        (adding("print(nowhere)"), "leaves `nowhere` undefined"),
        (adding("import apex"), "a second run would change"),
    ],
)
def test_falls_back_to_the_shim(broken, complaint, monkeypatch):
    monkeypatch.delenv("AMPMIGRATE_TRACEBACK", raising=False)
    monkeypatch.setattr(deciding, "plan_native", broken)

    result = engine.migrate(Tree.from_texts({"train.py": PROGRAM}), Options())

    assert [setup.outcome for setup in result.setups] == ["shim"]
    assert [finding.code for finding in result.findings] == ["AMP902"]
    assert complaint in result.findings[0].message
    assert result.changes[0].text == PROGRAM.replace("from apex ", "from ampmigrate.compat ")


def test_fault_in_the_kernel_rules_is_reported_and_spares_the_setup(monkeypatch):
    monkeypatch.delenv("AMPMIGRATE_TRACEBACK", raising=False)
    monkeypatch.setattr(project_plan, "give_kernels_fp32", crash)

    result = engine.migrate(Tree.from_texts({"train.py": PROGRAM}), Options())

    assert [setup.outcome for setup in result.setups] == ["native"]
    assert ("AMP902", "manual") in [(each.code, each.outcome) for each in result.findings]


def test_a_search_that_runs_dry_is_not_taken_for_a_project_without_apex(monkeypatch):
    monkeypatch.setattr("ampmigrate.engine.run.find_setups", lambda *arguments: next(iter(())))

    with pytest.raises(RuntimeError):
        engine.migrate(Tree.from_texts({"train.py": PROGRAM}), Options())
