"""The trace holds the orders in which things can happen, and the protocol judges them."""

import ast
import textwrap

import pytest

from ampmigrate.analysis.apex.availability import Availability
from ampmigrate.analysis.apex.program import Program
from ampmigrate.analysis.apex.references import apex_modules, find_references
from ampmigrate.analysis.apex.setups import find_setups
from ampmigrate.analysis.conditions.guards import Guards
from ampmigrate.analysis.forward.passes import Passes
from ampmigrate.analysis.gradients.events import Act, Event, Events
from ampmigrate.analysis.gradients.protocol import play
from ampmigrate.analysis.gradients.trace import Trace, Tracer
from ampmigrate.analysis.project.index import Project
from ampmigrate.analysis.python.flow import Flow
from ampmigrate.sources import Tree

LOOP = """\
import torch
from apex import amp
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
model, optimizer = amp.initialize(model, optimizer)
for x, last, other in batches:
    with amp.scale_loss(model(x).sum(), optimizer) as scaled:
        scaled.backward()
"""
CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), 1)"


def after_the_clip(rest_of_loop):
    """What can come next, once the gradients were read."""
    flow = Flow(Project(Tree.from_texts({"a.py": LOOP + textwrap.indent(rest_of_loop, "    ")})))
    modules = apex_modules(flow.project)
    references = find_references(flow, modules)
    (setup,) = find_setups(flow, references)
    guards = Guards(Program(setup), Availability(flow, modules, references))
    trace = Tracer(Events(Passes(setup)), guards).run({})
    clips = [node for node, _ in trace.nodes(Act.READ)]
    return {event.act for event in trace.reachable(clips, stops=lambda event: True)}


def test_a_condition_keeps_its_truth():
    assert after_the_clip(f"if last:\n    {CLIP}\nif last:\n    optimizer.step()\n") == {Act.STEP}


def test_another_condition_may_go_either_way():
    following = after_the_clip(f"if last:\n    {CLIP}\nif other:\n    optimizer.step()\n")

    assert following == {Act.STEP, Act.BACKWARD}


def faults_of(order):
    trace = Trace()
    for number, name in enumerate(order.split()):
        trace.events.append(Event(Act[name.upper()], ast.Pass(), frozenset({0})))
        trace.following[number].add(number + 1)
    return list(play(trace, optimizers=1).faults.values())


def test_the_order_that_a_scaler_wants():
    assert faults_of("backward backward sync unscale read step update zero backward") == []


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ("backward unscale backward", "follow a step or a clip"),
        ("backward unscale unscale", "unscaled already"),
        ("backward unscale sync", "before this all-reduce"),
        ("backward step update step", "step twice"),
        ("backward update", "no step is taken"),
    ],
)
def test_an_order_that_it_refuses(order, fault):
    (found,) = faults_of(order)

    assert fault in found
