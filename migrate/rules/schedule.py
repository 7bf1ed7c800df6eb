"""Decides where to unscale, step and update, and proves the result against GradScaler's rules."""

import ast
import re
from dataclasses import dataclass, field, replace
from functools import partial

from .. import codes
from ..analysis.events import Act, Event, Events, Slots
from ..analysis.guards import Guards
from ..analysis.homogeneity import ONE, ZERO, degree_of_call
from ..analysis.modules import scope_of
from ..analysis.passes import Kind
from ..analysis.protocol import Grads, Outcome, play
from ..analysis.setups import clusters
from ..analysis.slices import slice_of
from ..analysis.syntax import (
    Jump,
    Loop,
    argument,
    branches,
    common_run,
    constant,
    enclosing_statements,
    find,
    last_name,
    loops_around,
    may_follow,
    receiver,
    start,
    statement_of,
    unique,
    unparse,
    within,
)
from ..analysis.trace import Marks, Trace, Tracer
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


def make_schedule(events: Events, guards: Guards, one_scaler: bool) -> Schedule:
    return _Scheduler(events, guards).schedule(one_scaler)


class _Scheduler:
    def __init__(self, events: Events, guards: Guards) -> None:
        self.events = events
        self.guards = guards
        self.bare: dict[ast.AST, Slots] = {}
        self._successors: dict[tuple[Event, Slots], set[ast.AST]] = {}
        self.tracer = Tracer(events, guards)
        self.trace = self.tracer.run({})
        self._classify_bare_backwards()
        self.trace = self._with_bare_scaled(self.trace)
        self.outcome = play(self.trace, len(events.optimizers))

    def schedule(self, one_scaler: bool) -> Schedule:
        plan = Schedule([], backwards=self._events(Act.BACKWARD))
        self._check_all_reached(plan)
        self._sort_steps(plan)
        self._sort_readers(plan)
        self._check_zeroing()
        obstacles = []
        for scalers in self._partitions(plan, one_scaler):
            for hoist, skippable in ((False, False), (True, False), (True, True)):
                plan.scalers = scalers
                plan.marks = self._marks(plan, hoist, skippable)
                obstacle = self._disprove(plan)
                if obstacle is None:
                    return plan
                obstacles.append(obstacle)
        raise obstacles[0]

    def _events(self, *acts: Act) -> list[Event]:
        return sorted(
            unique(event for _, event in self.trace.nodes(*acts)), key=lambda e: start(e.node)
        )

    def _after(self, event: Event, slot: int, *stops: Act) -> list[Event]:
        """What can happen to one optimizer after an event, up to the given kinds of event."""

        def stop(other: Event) -> bool:
            return slot in other.slots and other.act in (*stops, Act.INITIALIZE)

        nodes = [node for node, other in self.trace.nodes(event.act) if other == event]
        found = self.trace.reachable(nodes, stop)
        return [other for other in found if slot in other.slots or not other.slots]

    def _classify_bare_backwards(self) -> None:
        for event in self._events(Act.BARE_BACKWARD):
            assert isinstance(event.node, ast.Call)
            ahead = {
                slot: self._after(event, slot, Act.ZERO, Act.STEP)
                for slot in self.events.everything
            }
            fed = frozenset(
                slot for slot, later in ahead.items() if any(e.act is Act.STEP for e in later)
            )
            twin = self._twin_slots(event.node)
            foreign = [e for slot in fed for e in ahead[slot] if e.act is Act.FOREIGN_STEP]
            if twin:
                self.bare[event.node] = twin
            elif fed and self._may_reach_model(event.node, assume=not foreign):
                if foreign:
                    raise Obstacle(
                        codes.GRADIENT_ORDER,
                        event.node,
                        "this backward pass feeds both an initialized optimizer and one that Apex"
                        " never saw; give both to `initialize`, or clear the gradients in between",
                    )
                self._check_input_gradients(event.node)
                self.bare[event.node] = fed

    def _check_input_gradients(self, backward: ast.Call) -> None:
        """Scaling a backward pass that Apex left bare also scales the gradients of its inputs."""
        for node in scope_of(backward).module.attributes.get("grad", ()):
            later = scope_of(node) is scope_of(backward) and may_follow(node, backward)
            if (
                later
                and isinstance(node.ctx, ast.Load)
                and self.events.is_input(node.value)
                and not re.search(r"sign\(|zero_\(| is (not )?None", unparse(statement_of(node)))
            ):
                message = (
                    "this input's gradient would come out scaled; use `torch.autograd.grad` for it"
                )
                raise Obstacle(codes.GRADIENTS_READ_EARLY, node, message)

    def _twin_slots(self, call: ast.Call) -> Slots:
        """The `else: loss.backward()` of a `scale_loss` serves the same optimizers."""
        for branch, truth in branches(call)[:2]:
            for other in self._events(Act.BACKWARD):
                if (branch, not truth) in branches(other.node)[:2]:
                    return other.slots
        return frozenset()

    def _may_reach_model(self, call: ast.Call, assume: bool) -> bool:
        passes = self.events.passes
        loss = (
            receiver(call) if not passes.flow.externals(call.func) else argument(call, 0, "tensors")
        )
        found = slice_of(passes, loss or call, through_detach=False)
        return (
            assume or not found.complete or any(passes.kind(c) is Kind.MODEL for c in found.calls)
        )

    def _with_bare_scaled(self, original: Trace) -> Trace:
        original.events = [
            replace(event, act=Act.BACKWARD, slots=self.bare[event.node])
            if event and event.act is Act.BARE_BACKWARD and event.node in self.bare
            else event
            for event in original.events
        ]
        return original

    def _check_all_reached(self, plan: Schedule) -> None:
        seen = {event.node for event in self.trace.events if event}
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
            later = [
                other
                for slot in event.slots
                for other in self._after(event, slot, Act.ZERO, Act.STEP)
            ]
            if not self._is_stepped(later):
                plan.stepless.append(event)
                plan.discarded += [event] * any(other.act is Act.ZERO for other in later)
                # A step that we took for another optimizer's may be this one's after all.
                never_steps = not any(step.slots & event.slots for step in self._events(Act.STEP))
                mistaken = never_steps and any(other.act is Act.FOREIGN_STEP for other in later)
                plan.handed_on += [event] * (
                    mistaken or any(map(self.events.hands_optimizer_on, later))
                )
        plan.every_step = self._events(Act.STEP)
        steps = [event.node for event in self._events(Act.FOREIGN_STEP)]
        plan.unknown_steps = [
            s for s in steps if isinstance(s, ast.Call) and self.events.wraps_optimizer(s)
        ]

    def _sort_steps(self, plan: Schedule) -> None:
        for event in self._events(Act.STEP):
            twins = [other for other in self._events(Act.STEP) if other.node is event.node]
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
        for event in self._events(Act.READ, Act.MAYBE_READ):
            pending = self.outcome.finds(event, Grads.SCALED)
            later = [
                other for slot in pending for other in self._after(event, slot, Act.ZERO, Act.STEP)
            ]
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
        plan.readers_in_block = self._events(Act.READ_IN_BLOCK)
        for event in plan.readers_in_block:
            if self.outcome.finds(event, Grads.SCALED) and not self._is_delayed(event.node):
                raise Obstacle(
                    codes.GRADIENTS_READ_EARLY,
                    event.node,
                    "inside `scale_loss` this saw only the newest backward pass's gradients, which"
                    " GradScaler does not keep apart from accumulated ones; move it next to"
                    " the step",
                )

    def _inside(self, reader: Event, early: set[ast.AST], depth: int = 0) -> list[Event]:
        """A helper that only ever meets scaled gradients can allow for the scale where it reads."""
        flow = self.events.flow
        callees = (
            [s.callee for s in flow.calls.callees(reader.node)]
            if isinstance(reader.node, ast.Call)
            else []
        )
        is_simple = all(degree_of_call(flow, callee) in (ZERO, ONE) for callee in callees)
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
        for step in self._events(Act.STEP):
            for slot in step.slots:
                later = self._after(step, slot, Act.BACKWARD)
                in_a_loop = any(loops_around(site) for site in self._sites(step.node))
                cleared = any(e.act in (Act.ZERO, Act.MAYBE_ZERO) for e in later)
                if (
                    in_a_loop
                    and not cleared
                    and any(e.act is Act.BACKWARD for e in later)
                    and not any(
                        e.act in (Act.ZERO, Act.MAYBE_ZERO)
                        for e in self._after(step, slot, Act.STEP)
                    )
                ):
                    raise Obstacle(
                        codes.GRADIENT_ORDER,
                        step.node,
                        "the gradients are not cleared after this step, so unscaled ones"
                        " would be"
                        " added to scaled ones; call `zero_grad()`",
                    )

    def _sites(self, node: ast.AST) -> list[ast.AST]:
        found = [node]
        for current in found:
            callers = (
                self.events.passes.activity.callers(scope_of(current))
                if scope_of(current).outer
                else []
            )
            found += [site.call for site in callers if site.call not in found]
        return found

    def _partitions(self, plan: Schedule, one_scaler: bool) -> list[list[Slots]]:
        """The ways to share scalers, the one closest to Apex's first."""
        if one_scaler:
            return [[self.events.everything]]
        together = [event.slots for event in (*plan.backwards, *plan.steps)]

        def ids(slot: int) -> set[str]:
            calls = [e.node for e in plan.backwards if slot in e.slots and e.node not in self.bare]
            return {
                unparse(argument(c, 2, "loss_id") or ast.Constant(0))
                for c in calls
                if isinstance(c, ast.Call)
            }

        def bound(first: int, second: int) -> bool:
            return any({first, second} <= slots for slots in together)

        def alike(first: int, second: int) -> bool:
            scopes = [
                {o.initialize.scope for o in self.events.optimizers[slot]}
                for slot in (first, second)
            ]
            return bound(first, second) or (scopes[0] == scopes[1] and ids(first) == ids(second))

        slots = sorted(self.events.everything)
        options = [tuple(map(frozenset, clusters(slots, linked))) for linked in (alike, bound)]
        return [list(option) for option in unique(options)]

    def _marks(self, plan: Schedule, hoist: bool, skippable: bool) -> Marks:
        """`hoist` unscales once above related readers; `skippable` allows for a step left out."""
        marks: Marks = {}

        def add(statement: ast.stmt, after: bool, event: Event) -> None:
            known = marks.setdefault((statement, after), [])
            if not any(other.act is event.act and other.slots == event.slots for other in known):
                known.append(event)

        for served in plan.scalers:
            acts = [e for e in (*plan.readers, *plan.steps) if e.slots & served]
            for phase in clusters(acts, partial(self._leads_to, served=served)):
                steps = [event for event in phase if event.act is Act.STEP]
                readers = [event for event in phase if event.act is not Act.STEP]
                run = (
                    common_run([self._outside_loops(e) for e in phase])
                    if skippable and readers
                    else []
                )
                for reader, statement in self._unscalings(readers, hoist, run):
                    add(statement, False, Event(Act.UNSCALE, reader.node, reader.slots))
                update = Event(Act.UPDATE, phase[-1].node, served)
                for statement in run[-1:] or self._last_steps(steps, served):
                    own = [step.node for step in steps if within(step.node, statement)]
                    add(statement, True, replace(update, node=own[-1]) if own else update)
                for jump in (
                    j for statement in run for j in find(ast.stmt, statement) if isinstance(j, Jump)
                ):
                    if isinstance(jump, ast.Return) or not any(
                        within(loops_around(jump)[0], s) for s in run
                    ):
                        add(jump, False, update)
        return marks

    def _leads_to(self, first: Event, second: Event, served: Slots) -> bool:
        """Whether the second can follow the first with no backward pass in between."""

        def stop(event: Event) -> bool:
            return event.act in (Act.BACKWARD, Act.INITIALIZE) and bool(event.slots & served)

        if (first, served) not in self._successors:
            nodes = [n for n, event in self.trace.nodes(first.act) if event.node is first.node]
            self._successors[first, served] = {e.node for e in self.trace.reachable(nodes, stop)}
        return second.node in self._successors[first, served]

    def _unscalings(
        self, readers: list[Event], hoist: bool, run: list[ast.stmt]
    ) -> list[tuple[Event, ast.stmt]]:
        found = []
        for slots in unique(reader.slots for reader in readers):
            own = [reader for reader in readers if reader.slots == slots]
            shared = run or (common_run([self._outside_loops(r) for r in own]) if hoist else [])
            if shared:
                found.append((own[0], shared[0]))
                continue
            for reader in own:
                others = [o for o in readers if o.node is not reader.node and slots <= o.slots]
                if not any(self._leads_to(other, reader, slots) for other in others):
                    named = self.events.optimizers_in(reader)
                    per_item = (
                        named
                        and any(isinstance(s, Loop) for s in enclosing_statements(reader.node))
                        and self._varies(named[0], reader)
                    )
                    found.append(
                        (
                            reader,
                            statement_of(reader.node) if per_item else self._outside_loops(reader),
                        )
                    )
        return found

    def _varies(self, optimizer: ast.expr, event: Event) -> bool:
        outer = self._outside_loops(event)
        assigned = {n.id for n in find(ast.Name, outer) if isinstance(n.ctx, ast.Store)}
        return any(name.id in assigned for name in find(ast.Name, optimizer))

    def _last_steps(self, steps: list[Event], served: Slots) -> list[ast.stmt]:
        groups = clusters(
            steps, lambda a, b: not a.slots & b.slots and self._leads_to(a, b, served)
        )
        found = []
        for group in groups:
            run = common_run([self._outside_loops(step) for step in group])
            last = [
                s
                for s in group
                if not any(o.node is not s.node and self._leads_to(s, o, served) for o in group)
            ]
            found += run[-1:] or [self._outside_loops(step) for step in last]
        return found

    def _outside_loops(self, event: Event) -> ast.stmt:
        """The event's statement, or the loop over parameters or optimizers that it is in."""
        found = statement_of(event.node)
        for statement in enclosing_statements(event.node)[1:]:
            if isinstance(statement, Loop):
                if any(
                    within(site, statement)
                    for b in self._events(Act.BACKWARD)
                    for site in self._sites(b.node)
                ):
                    break
                found = statement
        return found

    def _disprove(self, plan: Schedule) -> Obstacle | None:
        marked = self._with_bare_scaled(self.tracer.run(plan.marks))
        outcome: Outcome = play(marked, len(self.events.optimizers))
        for event, fault in outcome.faults.items():
            inside_guard = event.act is Act.UPDATE and plan.updates_under_guard(event)
            if not inside_guard:
                return Obstacle(codes.GRADIENT_ORDER, event.node, fault)
        for _, event in marked.nodes(Act.READ):
            is_early = any(event.node is early.node for early in plan.early_readers)
            if outcome.finds(event, Grads.TRUE if is_early else Grads.SCALED):
                message = "these gradients are scaled on some paths and unscaled on others"
                return Obstacle(codes.GRADIENTS_READ_EARLY, event.node, message)
        return None
