"""Sorts backward passes, gradient readers and steps by what each needs from the scaler."""

import ast
import re
from dataclasses import dataclass, field, replace
from itertools import chain

from .. import codes
from ..analysis import values as v
from ..analysis.bindings import assigned_value
from ..analysis.events import Act, Event, Slots
from ..analysis.homogeneity import ONE, ZERO, degree_of_call
from ..analysis.inputs import is_input
from ..analysis.modules import scope_of
from ..analysis.passes import Kind
from ..analysis.protocol import Grads, play
from ..analysis.slices import slice_of
from ..analysis.syntax import (
    argument,
    arguments,
    branches,
    constant,
    dotted,
    enclosing_statements,
    find,
    last_name,
    loops_around,
    may_follow,
    receiver,
    statement_of,
    unparse,
    within,
)
from ..analysis.trace import Marks
from .order import Order
from .plan import Obstacle


@dataclass
class Schedule:
    scalers: list[Slots]
    """The optimizers that each scaler serves."""
    backwards: list[Event] = field(default_factory=list)
    """Both `scale_loss` calls and the bare backward passes that must be scaled too."""
    steps: list[Event] = field(default_factory=list)
    guarded: list[ast.AST] = field(default_factory=list)
    """Steps and readers that may find no gradients."""
    early_readers: list[Event] = field(default_factory=list)
    """They come before the last backward pass of a step, so they meet scaled gradients."""
    early_sites: list[Event] = field(default_factory=list)
    """Where each of those must allow for the scale: at the call, or inside its helper."""
    readers: list[Event] = field(default_factory=list)
    readers_in_block: list[Event] = field(default_factory=list)
    foreign_readers: list[Event] = field(default_factory=list)
    stepless: list[Event] = field(default_factory=list)
    """Backward passes that no step follows."""
    discarded: list[Event] = field(default_factory=list)
    """Those of them whose gradients are cleared again."""
    every_step: list[Event] = field(default_factory=list)
    unknown_steps: list[ast.Call] = field(default_factory=list)
    """Steps of a wrapper that we cannot see into."""
    handed_on: list[Event] = field(default_factory=list)
    """Those of them after which the optimizer goes to code that we cannot see."""
    marks: Marks = field(default_factory=dict)
    """The `unscale_` and `update` calls to add."""

    def scalers_of(self, slots: Slots) -> list[int]:
        return [number for number, served in enumerate(self.scalers) if served & slots]

    def updates_under_guard(self, update: Event) -> bool:
        """The update of a lone step goes under the step's guard, and so never runs without it."""
        own = self.marks.get((statement_of(update.node), True), [])
        alone = all(step.slots == update.slots for step in self.steps if step.node is update.node)
        return update.node in self.guarded and update in own and alone


def sort_events(order: Order) -> Schedule:
    """Everything but the scalers and the marks, which `placement` adds."""
    return _Sorter(order).sort()


class _Sorter:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.events = order.events
        self.foreign_networks: set[str] = set()
        self._classify_bare_backwards()
        order.with_bare_scaled(order.trace)
        self.outcome = play(order.trace, len(self.events.optimizers))

    def sort(self) -> Schedule:
        plan = Schedule([], backwards=self.order.of(Act.BACKWARD))
        self._check_all_reached(plan)
        self._sort_steps(plan)
        self._sort_readers(plan)
        self._check_zeroing()
        self._check_preset_gradients(plan)
        return plan

    def _classify_bare_backwards(self) -> None:
        for event in self.order.of(Act.BARE_BACKWARD):
            assert isinstance(event.node, ast.Call)
            ahead = {
                slot: self.order.after(event, slot, Act.ZERO, Act.STEP)
                for slot in self.events.everything
            }
            fed = frozenset(
                slot for slot, later in ahead.items() if any(e.act is Act.STEP for e in later)
            )
            twin = self._twin_slots(event.node)
            foreign = [e for slot in fed for e in ahead[slot] if e.act is Act.FOREIGN_STEP]
            serves_another = any(e.act is Act.FOREIGN_STEP for e in chain(*ahead.values())) or fed
            if twin & fed or (twin and not serves_another):
                self.order.bare[event.node] = twin
            elif fed and self._may_reach_model(event.node, assume=not foreign):
                if foreign:
                    raise Obstacle(
                        codes.GRADIENT_ORDER,
                        event.node,
                        "this backward pass feeds both an initialized optimizer and one that Apex"
                        " never saw; give both to `initialize`, or clear the gradients in between",
                    )
                self._check_input_gradients(event.node)
                self.order.bare[event.node] = fed

    def _check_input_gradients(self, backward: ast.Call) -> None:
        """Scaling a backward pass that Apex left bare also scales the gradients of its inputs."""
        for node in scope_of(backward).module.attributes.get("grad", ()):
            later = scope_of(node) is scope_of(backward) and may_follow(node, backward)
            if (
                later
                and isinstance(node.ctx, ast.Load)
                and is_input(self.events.setup, node.value)
                and not re.search(r"sign\(|zero_\(| is (not )?None", unparse(statement_of(node)))
            ):
                message = (
                    "this input's gradient would come out scaled; use `torch.autograd.grad` for it"
                )
                raise Obstacle(codes.GRADIENTS_READ_EARLY, node, message)

    def _twin_slots(self, call: ast.Call) -> Slots:
        """The `else: loss.backward()` of a `scale_loss` serves the same optimizers."""
        for branch, truth in branches(call)[:2]:
            for other in self.order.of(Act.BACKWARD):
                if (branch, not truth) in branches(other.node)[:2]:
                    return other.slots
        return frozenset()

    def _may_reach_model(self, call: ast.Call, assume: bool) -> bool:
        passes = self.events.passes
        loss = (
            receiver(call) if not passes.flow.externals(call.func) else argument(call, 0, "tensors")
        )
        found = slice_of(passes, loss or call, through_detach=False)
        # Unseen arguments only bring the model's outputs if this function does not make them.
        unseen = not found.complete and not any(map(passes.is_model_call, scope_of(call).calls))
        reaches = (
            assume
            or unseen
            or any(
                passes.kind(c) is Kind.MODEL or self._shares_weights(c.func) for c in found.calls
            )
        )
        if not reaches:
            self.foreign_networks.update(unparse(c.func) for c in found.calls)
        return reaches

    def _shares_weights(self, network: ast.expr) -> bool:
        """`other.encoder = model.encoder`, or `other = Other(model.encoder)`."""
        passes = self.events.passes
        built = [x.call for x in passes.flow.values(network) if isinstance(x, v.Returned)]
        given = [a for call in built if last_name(call.func) != "deepcopy" for a in arguments(call)]
        for name in scope_of(network).module.names.get(last_name(network), ()):
            statement = statement_of(name)
            if (
                isinstance(statement, ast.Assign)
                and within(name, statement.targets[0])
                and name is not statement.targets[0]
            ):
                given.append(statement.value)
        return any(dotted(each) and passes.is_part_of_model(each) for each in given)

    def _reads_foreign_network(self, reader: Event) -> bool:
        """A network with an optimizer of its own, whose gradients were never scaled."""
        loops = [s.iter for s in enclosing_statements(reader.node) if isinstance(s, ast.For)]
        calls = find(ast.Call, reader.node, *loops)
        owners = [receiver(call, "parameters", "named_parameters") for call in calls]
        names = {unparse(owner) for owner in owners if owner is not None}
        return bool(names) and names <= self.foreign_networks

    def _check_all_reached(self, plan: Schedule) -> None:
        seen = {event.node for event in self.order.trace.events if event}
        for call in self.events.scale_losses:
            if call not in seen:
                plan.backwards += self.events.of(call)[-1:]
                if self.events.trains(scope_of(call)) and Act.STEP in self.events.acts_of(
                    scope_of(call)
                ):
                    raise Obstacle(
                        codes.GRADIENT_ORDER, call, "we cannot tell when this backward pass runs"
                    )
        for event in plan.backwards:
            later = self._until_applied(event, event.slots)
            for step in (other for other in later if other.act is Act.FOREIGN_STEP):
                if self.events.shares_parameters(step) & event.slots:
                    message = (
                        "this optimizer, which Apex never saw, would step on scaled gradients;"
                        " give it to `initialize` and `scale_loss`"
                    )
                    raise Obstacle(codes.GRADIENT_ORDER, step.node, message)
            if not self._is_stepped(later):
                plan.stepless.append(event)
                plan.discarded += [event] * any(other.act is Act.ZERO for other in later)
                # A step that we took for another optimizer's may be this one's after all.
                never_steps = not any(step.slots & event.slots for step in self.order.of(Act.STEP))
                mistaken = never_steps and (
                    any(other.act is Act.FOREIGN_STEP for other in later)
                    or self.events.is_held_by_others(event.slots)
                )
                plan.handed_on += [event] * (
                    mistaken or any(map(self.events.hands_optimizer_on, later))
                )
        plan.every_step = self.order.of(Act.STEP)
        steps = [event.node for event in self.order.of(Act.FOREIGN_STEP)]
        plan.unknown_steps = [
            s for s in steps if isinstance(s, ast.Call) and self.events.wraps_optimizer(s)
        ]

    def _sort_steps(self, plan: Schedule) -> None:
        for event in self.order.of(Act.STEP):
            twins = [other for other in self.order.of(Act.STEP) if other.node is event.node]
            found = {g for e in twins for slot in e.slots for g in self.outcome.gradients[e][slot]}
            if found != {Grads.NONE}:
                plan.steps.append(event)
                if Grads.NONE in found or self._may_be_idle(event, plan):
                    plan.guarded.append(event.node)

    def _may_be_idle(self, step: Event, plan: Schedule) -> bool:
        """One loss for several optimizers may leave out some of their models."""
        for backward in (e for e in plan.backwards if step.slots < e.slots):
            assert isinstance(backward.node, ast.Call)
            loss = argument(backward.node, 0, "loss") or backward.node
            calls = slice_of(self.events.passes, loss).calls
            always = {
                last_name(c.func) for c in calls if set(branches(c)) <= set(branches(backward.node))
            }
            trained = self.events.setup.optimizers.trained_models
            sure = {
                s
                for s in backward.slots
                if any(trained(o) & always for o in self.events.optimizers[s])
            }
            if sure and not step.slots & sure:
                return True
        return False

    def _sort_readers(self, plan: Schedule) -> None:
        for event in self.order.of(Act.READ, Act.MAYBE_READ):
            if self._reads_foreign_network(event):
                plan.foreign_readers.append(event)
                continue
            pending = self.outcome.finds(event, Grads.SCALED) | self._others_at_risk(event)
            later = self._until_applied(event, pending)
            early = any(other.act is Act.BACKWARD for other in later)
            if event.act is Act.MAYBE_READ:
                certain = pending and not early and not self.outcome.finds(event, Grads.TRUE)
                plan.readers += (
                    [replace(event, slots=pending)] if certain and self._is_stepped(later) else []
                )
            elif early:
                plan.early_readers.append(event)
            elif pending:
                plan.readers.append(replace(event, slots=pending))
                plan.guarded += [event.node] * bool(self.outcome.finds(event, Grads.NONE) & pending)
        early_calls = {event.node for event in plan.early_readers}
        plan.early_sites = [
            site for e in plan.early_readers for site in self._inside(e, early_calls)
        ]
        plan.readers_in_block = self.order.of(Act.READ_IN_BLOCK)
        for event in plan.readers_in_block:
            if self.outcome.finds(event, Grads.SCALED) and not self._is_delayed(event.node):
                raise Obstacle(
                    codes.GRADIENTS_READ_EARLY,
                    event.node,
                    "inside `scale_loss` this saw only the newest backward pass's gradients, which"
                    " GradScaler does not keep apart from accumulated ones; move it next to"
                    " the step",
                )

    def _until_applied(self, event: Event, slots: Slots) -> list[Event]:
        """What follows an event, up to the step or the clearing of these optimizers' gradients."""
        return [e for slot in slots for e in self.order.after(event, slot, Act.ZERO, Act.STEP)]

    def _others_at_risk(self, reader: Event) -> Slots:
        """The optimizers that it may read unannounced, and that only wait for their step."""
        others = self.events.everything - reader.slots
        if not others or self.events.reads_only_its_own(reader):
            return frozenset()
        found = set()
        for slot in others:
            acts = {event.act for event in self._until_applied(reader, frozenset({slot}))}
            is_scaled = self.outcome.gradients[reader][slot] == {Grads.SCALED}
            if is_scaled and Act.STEP in acts and acts.isdisjoint({Act.BACKWARD, Act.SYNC}):
                found.add(slot)
        return frozenset(found)

    def _inside(self, reader: Event, early: set[ast.AST], depth: int = 0) -> list[Event]:
        """A helper that only ever meets scaled gradients can allow for the scale where it reads."""
        flow = self.events.flow
        callees = (
            [s.callee for s in flow.calls.callees(reader.node)]
            if isinstance(reader.node, ast.Call)
            else []
        )
        is_simple = all(degree_of_call(self.events, callee) in (ZERO, ONE) for callee in callees)
        is_shared = any(
            site.call not in early
            for callee in callees
            for site in self.events.passes.activity.callers(callee)
        )
        if (
            is_simple
            or is_shared
            or depth > 2
            or not all(flow.calls.callers(callee) for callee in callees)
        ):
            return [reader]
        inner = [
            e for callee in callees for statement in callee.body for e in self.events.of(statement)
        ]
        reads = [
            replace(e, act=Act.READ, slots=reader.slots)
            for e in inner
            if e.act is Act.READ or Act.READ in self.events.acts_in(e)
        ]
        return [
            site
            for e in reads
            for site in self._inside(e, early | {r.node for r in reads}, depth + 1)
        ] or [reader]

    def _is_stepped(self, later: list[Event]) -> bool:
        return any(other.act is Act.STEP for other in later)

    def _is_delayed(self, node: ast.AST) -> bool:
        """With `delay_unscale` Apex let scaled gradients pile up, as GradScaler does."""
        calls = [call for call in self.events.scale_losses if within(node, statement_of(call))]
        delays = [argument(call, 4, "delay_unscale") for call in calls]
        return any(delay is not None and constant(delay) is not False for delay in delays)

    def _check_zeroing(self) -> None:
        """Gradients that survive a step were true values, and would be added to scaled ones."""
        for step in self.order.of(Act.STEP):
            for slot in step.slots:
                later = self.order.after(step, slot, Act.BACKWARD)
                in_a_loop = any(loops_around(site) for site in self.order.sites(step.node))
                zeroings = [e for e in later if e.act in (Act.ZERO, Act.MAYBE_ZERO)]
                cleared = bool(zeroings)
                if cleared and all(_is_rarer(e.node, step.node) for e in zeroings):
                    message = (
                        "the gradients are cleared less often than this step runs, so unscaled"
                        " ones would be added to scaled ones"
                    )
                    raise Obstacle(codes.GRADIENT_ORDER, step.node, message)
                if (
                    in_a_loop
                    and not cleared
                    and any(e.act is Act.BACKWARD for e in later)
                    and not any(
                        e.act in (Act.ZERO, Act.MAYBE_ZERO)
                        for e in self.order.after(step, slot, Act.STEP)
                    )
                ):
                    raise Obstacle(
                        codes.GRADIENT_ORDER,
                        step.node,
                        "the gradients are not cleared after this step, so unscaled ones"
                        " would be"
                        " added to scaled ones; call `zero_grad()`",
                    )

    def _check_preset_gradients(self, plan: Schedule) -> None:
        """Apex added a backward pass to what `.grad` held, both as true values."""
        for event in self.order.of(Act.READ):
            value = assigned_value(event.node)
            is_target = isinstance(getattr(event.node, "ctx", None), ast.Store)
            if not is_target or value is None or re.search(r"zero|\.grad\b", unparse(value)):
                continue
            for slot in event.slots - self.outcome.finds(event, Grads.SCALED):
                later = self.order.after(event, slot, Act.ZERO, Act.MAYBE_ZERO, Act.STEP)
                if any(other.act is Act.BACKWARD for other in later):
                    message = (
                        "a scaled backward pass would be added to this unscaled gradient; add"
                        " it just before the step instead"
                    )
                    raise Obstacle(codes.GRADIENT_ORDER, event.node, message)
                if any(other in plan.steps for other in later):
                    message = "this gradient is not scaled, and the step would unscale it"
                    raise Obstacle(codes.GRADIENT_ORDER, event.node, message)


def _is_rarer(zeroing: ast.AST, step: ast.AST) -> bool:
    """`if i % k == 0: zero_grad()` beside a step that every round of the loop takes."""
    loops = loops_around(step)
    if not loops or loops[:1] != loops_around(zeroing)[:1] or find(ast.Continue, loops[0]):
        return False
    step_tests, tests = (
        [branch.test for branch, _ in branches(node) if within(branch, loops[0])]
        for node in (step, zeroing)
    )
    return not step_tests and bool(find(ast.Mod, *tests))
