"""Groups `initialize` calls with everything that depends on them."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from functools import cached_property

from ..conditions.settings import CONFIGURATION_SUFFIXES
from ..project.index import shared_folders
from ..python import values as v
from ..python.aliases import calls_by_alias
from ..python.bindings import uses_of
from ..python.flow import Flow
from ..python.grouping import clusters
from ..python.modules import Module, Scope, module_of, place, scope_of
from ..python.syntax import argument, call_of, last_name, parent, unique
from .activity import Activity
from .initialize import Initialize, listed, read_initialize
from .names import INITIALIZE, MASTER_PARAMS, SCALE_LOSS
from .optimizers import Optimizer, Optimizers
from .references import Reference

CAST_NAMES = frozenset(
    {"float_function", "half_function", "promote_function", "disable_casts"}
    | {"register_float_function", "register_half_function", "register_promote_function"}
)


@dataclass(eq=False)
class Setup:
    """Migrated whole or not at all. Without an `initialize` it holds the orphaned uses."""

    flow: Flow
    optimizers: Optimizers
    initializes: list[Initialize]
    uses: list[Reference] = field(default_factory=list)
    activities: dict[Initialize, Activity] = field(default_factory=dict)
    """What follows each `initialize` of the project, those of other setups included."""

    @property
    def anchor(self) -> ast.AST:
        return self.initializes[0].call if self.initializes else self.uses[0].node

    @cached_property
    def own_optimizers(self) -> list[Optimizer]:
        return [o for o in self.optimizers.all if o.initialize in self.initializes]

    @cached_property
    def identities(self) -> set[v.Value]:
        """The values by which its optimizers are known."""
        return {value for optimizer in self.own_optimizers for value in optimizer.identity}

    def calls(self, name: str) -> list[ast.Call]:
        return [use.call for use in self.uses if use.name == name and use.call]

    def matching(self, expression: ast.expr) -> list[Optimizer]:
        return [o for o in self.optimizers.matching(expression) if o.initialize in self.initializes]

    @cached_property
    def step_mentions(self) -> list[ast.Attribute]:
        """`optimizer.step` of an initialized optimizer, anywhere in the project."""
        if not self.calls(SCALE_LOSS):
            return []
        modules = self.flow.project.search("step", r"\.step\b", near=self.modules)
        mentions = [node for module in modules for node in module.attributes.get("step", ())]
        steps = [m for m in mentions if isinstance(m.ctx, ast.Load) and self.matching(m.value)]
        return [step for step in steps if not self._is_inside_wrapper(scope_of(step))]

    @cached_property
    def step_calls(self) -> dict[ast.Call, ast.Attribute]:
        """Each call of a step, with the `optimizer.step` that it runs."""
        found: dict[ast.Call, ast.Attribute] = {}
        for mention in self.step_mentions:
            call = call_of(mention)
            found |= dict.fromkeys([call] if call else calls_by_alias(self.flow, mention), mention)
        return found

    def _is_inside_wrapper(self, scope: Scope) -> bool:
        """The inner step of an initialized wrapper, which the scaler's step already covers."""
        built = (x.node for x in self.identities if isinstance(x, v.Instance))
        return scope.name == "step" and any(
            scope.owner_class in self.flow.classes.lineage(kind) for kind in built
        )

    @cached_property
    def activity(self) -> Activity:
        anchors: list[ast.AST] = [*self.calls(SCALE_LOSS)]
        anchors += [call.func for call in self.step_calls]
        if not anchors and len(self.initializes) == 1:
            return self.activities[self.initializes[0]]
        return Activity(self.flow, [i.call for i in self.initializes], anchors)

    @property
    def modules(self) -> list[Module]:
        nodes = [*(i.call for i in self.initializes), *(use.node for use in self.uses)]
        return unique(map(module_of, nodes))

    def merged(self, other: Setup) -> Setup:
        initializes = sorted(self.initializes + other.initializes, key=lambda i: place(i.call))
        uses = sorted(unique(self.uses + other.uses), key=lambda use: place(use.node))
        return Setup(
            self.flow, self.optimizers, initializes, uses, self.activities | other.activities
        )


def find_setups(flow: Flow, references: list[Reference]) -> list[Setup]:
    starts = [r for r in references if r.name in (INITIALIZE, "apex.amp.init") and r.call]
    initializes = [read_initialize(flow, r.call, r.name != INITIALIZE) for r in starts if r.call]
    optimizers = Optimizers(flow, initializes)
    activities = {i: Activity(flow, [i.call]) for i in initializes}
    uses = [r for r in references if r.is_amp and r not in starts and not is_cast(r)]
    if any(optimizer.holder for optimizer in optimizers.all):
        steps = (m for module in flow.project.search("step") for m in module.mentions("step"))
        named = [each for use in uses for each in _optimizers_given(use)]
        named += [step.value for step in steps if isinstance(step, ast.Attribute)]
        optimizers.tell_apart_by_key(named)
    owners = {use: _owners(use, optimizers, activities) for use in uses}
    scaled = {i for use in uses if use.name == SCALE_LOSS for i in owners[use]}
    scaling = {module_of(use.node) for use in uses if use.name == SCALE_LOSS}
    unmatched = [i for i in initializes if i.optimizers and i not in scaled]
    for use in (use for use in uses if not owners[use]):
        # Perhaps it shares an optimizer with a use that has found its owner since.
        owners[use] = _owners(use, optimizers, activities)
        is_missed = unmatched and module_of(use.node) in scaling
        if not owners[use] and (is_missed or not _is_unused(flow, scope_of(use.node))):
            owners[use] = _nearest(flow, module_of(use.node), initializes, unmatched)
            _adopt_optimizers(use, optimizers, owners[use])

    served: dict[Initialize, set[Reference]] = {i: set() for i in initializes}
    for use in uses:
        for owner in owners[use]:
            served[owner].add(use)

    def linked(first: Initialize, second: Initialize) -> bool:
        return (
            second.scope in activities[first].after
            or activities[first].covers(second.call)
            or not served[first].isdisjoint(served[second])
        )

    setups = [
        Setup(
            flow,
            optimizers,
            group,
            [use for use in uses if any(owner in group for owner in owners[use])],
            activities,
        )
        for group in clusters(initializes, linked)
    ]
    orphans = [use for use in uses if not owners[use]]
    by_file = clusters(orphans, lambda a, b: module_of(a.node) is module_of(b.node))
    return setups + [Setup(flow, optimizers, [], group) for group in by_file]


def is_cast(reference: Reference) -> bool:
    return reference.is_amp and reference.name.rpartition(".")[2] in CAST_NAMES


def scaled_optimizers(call: ast.Call) -> list[ast.expr]:
    return listed(argument(call, 1, "optimizers") or argument(call, None, "optimizer"))


def scaled_uses(call: ast.Call) -> list[ast.Name] | None:
    """The reads of the block's variable. None if it is an attribute or the like."""
    target = getattr(parent(call), "optional_vars", None)
    return uses_of(target) if isinstance(target, ast.Name) else None if target else []


def _optimizers_given(use: Reference) -> list[ast.expr]:
    if use.call and use.name == SCALE_LOSS:
        return scaled_optimizers(use.call)
    return use.call.args[:1] if use.call and use.name == MASTER_PARAMS else []


def _owners(
    use: Reference, optimizers: Optimizers, activities: dict[Initialize, Activity]
) -> list[Initialize]:
    """The calls that initialized its optimizers or, failing that, those that it runs after."""
    matches = [optimizers.matching(expression) for expression in _optimizers_given(use)]
    if matches and all(matches):
        return unique(optimizer.initialize for found in matches for optimizer in found)
    owners = [i for i in _training(list(activities)) if scope_of(use.node) in activities[i]]
    _adopt_optimizers(use, optimizers, owners)
    return owners


def _training(initializes: list[Initialize]) -> list[Initialize]:
    return [initialize for initialize in initializes if initialize.optimizers] or initializes


def _nearest(
    flow: Flow, module: Module, initializes: list[Initialize], unmatched: list[Initialize]
) -> list[Initialize]:
    """For a use that no call is seen to lead to. `unmatched` have found no `scale_loss`."""
    project, training = flow.project, _training(initializes)
    training = [i for i in training if project.run_together(module, i.scope.module)] or training
    unmatched = [i for i in unmatched if i in training]
    found = (
        [i for i in training if i.scope.module is module]
        or [i for i in initializes if i.scope.module is module]
        or [i for i in training if module.path in project.import_closure([i.scope.module])]
    )
    if found or project.is_script(module):
        return found
    nearness = {i: shared_folders(module.path, i.scope.module.path) for i in training}
    nearest = [i for i in training if nearness[i] == max(nearness.values())]
    return nearest if set(nearest) & set(unmatched) else nearest + unmatched


def _adopt_optimizers(use: Reference, optimizers: Optimizers, owners: list[Initialize]) -> None:
    """What `scale_loss` is given must have been initialized, however it got there."""
    given = _optimizers_given(use) if use.name == SCALE_LOSS else []
    candidates = [o for o in optimizers.all if o.initialize in owners]
    for expression in [each for each in given if not optimizers.matching(each)]:
        namesakes = [o for o in candidates if last_name(o.expression) == last_name(expression)]
        for optimizer in namesakes or candidates:
            optimizers.adopt(expression, optimizer)


def _is_unused(flow: Flow, scope: Scope) -> bool:
    """In a class that nothing in the project names, inherits from or registers."""
    kind = scope.owner_class
    if kind is None or kind.decorator_list or (kind.bases and flow.classes.lineage(kind)[1:]):
        return False
    if "initialize" in scope.module.attributes or _may_be_loaded_by_name(flow, kind):
        return False
    modules = flow.project.search(kind.name)
    renamed = any(kind.name in module.renamed for module in modules)
    named = any(
        v.Class(kind) in flow.values(mention) for mention in flow.project.mentions(kind.name)
    )
    return not (renamed or named)


def _may_be_loaded_by_name(flow: Flow, kind: ast.ClassDef) -> bool:
    """Named in a string or a configuration file, or in reach of an import by a computed name."""
    project, tree = flow.project, flow.project.tree
    if project.search(kind.name, r"""['"][\w.:]*\b{}['"]"""):
        return True
    configurations = (p for p in tree.other_files if p.suffix in CONFIGURATION_SUFFIXES)
    if any(kind.name.encode() in tree.searchable(path) for path in configurations):
        return True
    computed = r"""{}\((?!['"][\w.]+['"][,)])"""
    is_plugin = not project.importers(module_of(kind).path)
    return is_plugin and any(project.search(f, computed) for f in ("import_module", "__import__"))
