"""`Flow` answers "what may this expression be?" by going back to where the object was made."""

import ast
import textwrap

import pytest

from ampmigrate.analysis.project.index import Project
from ampmigrate.analysis.python.flow import Flow
from ampmigrate.sources import Tree

IMPORTS = "from torch.optim import SGD, Adam\n"


def makers_of_asked(code, **other_files):
    """The classes of what main.py gives to `ask(...)`."""
    texts = {f"{name}.py": IMPORTS + text for name, text in other_files.items()}
    tree = Tree.from_texts({"main.py": IMPORTS + textwrap.dedent(code), **texts})
    flow = Flow(Project(tree))
    (ask,) = flow.project.mentions("ask")
    return {name.rpartition(".")[2] for name in flow.makers(flow.values(ask.parent.args[0]))}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("x = Adam()\nx = SGD()\nask(x)", id="the last assignment"),
        pytest.param("def f(x):\n    ask(x)\nf(SGD())", id="an argument"),
        pytest.param("def f():\n    return Adam(), SGD()\n_, x = f()\nask(x)", id="a result"),
        pytest.param("d = {'a': Adam(), 'b': SGD()}\nask(d['b'])", id="a key"),
        pytest.param(
            "class A:\n    def __init__(self):\n        self.x = SGD()\n"
            "class B(A):\n    def f(self):\n        ask(self.x)",
            id="an attribute of a base class",
        ),
    ],
)
def test_follows(code):
    assert makers_of_asked(code) == {"SGD"}


def test_gives_every_branch():
    assert makers_of_asked("x = Adam()\nif flag:\n    x = SGD()\nask(x)") == {"SGD", "Adam"}


def test_follows_an_import():
    assert makers_of_asked("from other import x as y\nask(y)", other="x = SGD()\n") == {"SGD"}


def test_follows_an_attribute_that_a_rule_has_put_on_code_of_the_user():
    flow = Flow(Project(Tree.from_texts({"main.py": "import torch\nask(torch.optim)"})))
    (ask,) = flow.project.mentions("ask")

    made_up = ast.Attribute(ask.parent.args[0], "SGD", ast.Load())

    assert flow.externals(made_up) == ["torch.optim.SGD"]
