"""What goes into autocast's `enabled=`: the scaler, the user's own flag, or a new parameter."""

import ast
from collections.abc import Sequence

from ... import codes
from ...analysis.apex.initialize import Initialize
from ...analysis.conditions.enabled_flag import Flags, NoFlag
from ...analysis.forward.fp32_networks import Weights, parameter_behind, weights_of
from ...analysis.forward.passes import Kind, called_object
from ...analysis.gradients.events import Act
from ...analysis.python.modules import Scope, scope_of
from ...analysis.python.syntax import (
    Function,
    exclusive,
    find,
    loops_around,
    statement_of,
    within,
)
from ...analysis.python.values import has_identity
from ..context import Context, real_scope
from ..plan import Obstacle
from ..scaler.storage import Home
from .kept_flags import FlagOnModel, FlagOnSelf
from .named_flags import NamedFlags


class Switches:
    def __init__(self, context: Context, home: Home | None, training: set[ast.stmt]) -> None:
        """`training` are the statements from which a loss is computed."""
        self.training = training
        self.context = context
        self.home = home
        self._parameters: dict[Scope, str] = {}
        self._flags = Flags(context)
        self._kept_flag = FlagOnSelf(context)
        self._marked_model = FlagOnModel(context)
        self.names = NamedFlags(context, self.flag_at)

    def at(self, node: ast.AST) -> str | None:
        """None where mixed precision is always on."""
        flag, scope = self._flags.at(node), real_scope(node)
        may_be_off = flag is not NoFlag.ALWAYS_ON or self.context.can_train_without_apex
        if self._has_scaler(node) and may_be_off:
            return self._from_scaler(node)
        if flag is not NoFlag.OUT_OF_REACH:
            return self.flag_at(node)
        if self._kept_flag.reaches(node):
            return self._kept_flag.at(node)
        trains = self.computes_loss(node) and self._can_fetch_scaler(node)
        if not trains and self._can_receive(scope):
            return self._receive(scope)
        if self._can_fetch_scaler(node):
            return self._from_scaler(node)
        if own := self._own_flag(node):
            message = f"this pass runs in fp32 unless `{own}`, even after another `initialize`"
            self.context.plan.note(codes.PASS_STAYS_FP32, node, message)
            return own
        if self._marked_model.reaches(node):
            return self._marked_model.at(node)
        message = f"`{scope.name}` has no way to know whether mixed precision is on"
        raise Obstacle(codes.FORWARD_NOT_FOUND, node, message)

    def _own_flag(self, node: ast.AST) -> str | None:
        """Of an evaluation that starts Apex for itself."""
        is_evaluation = self.home and not self.computes_loss(node)
        own = self._flags.in_own_function(node) if is_evaluation else []
        return self.context.spell.either(node, own) if own else None

    def flag_at(self, node: ast.AST) -> str | None:
        """The user's own condition, if it can be read there."""
        flag = self._flags.at(node)
        return None if isinstance(flag, NoFlag) else self.context.spell.either(node, flag)

    def pass_of_either_precision(self, nodes: Sequence[ast.AST]) -> ast.Call | None:
        """One that ran in half precision or in fp32, depending on the network that it is given."""
        passes = self.context.passes
        models = (call for call in find(ast.Call, *nodes) if passes.kind(call) is Kind.MODEL)
        return next((call for call in models if len(passes.weights(call)) > 1), None)

    def by_network(self, node: ast.Call, given: ast.expr | None = None) -> str:
        function, network = real_scope(node), parameter_behind(given or called_object(node))
        if not (network and scope_of(network) is function and self._can_receive(function)):
            message = (
                "at O2 this ran the model in half precision and another network in fp32; give"
                " each a call of its own"
            )
            raise Obstacle(codes.FP32_ISLAND, node, message)
        return self._receive(function, network)

    def is_at_hand(self, node: ast.AST) -> bool:
        """Whether `at` can answer without a new parameter."""
        is_readable = self._flags.at(node) is not NoFlag.OUT_OF_REACH
        return is_readable or self._has_scaler(node) or self._kept_flag.reaches(node)

    def is_reachable(self, node: ast.AST, seen: frozenset[Scope] = frozenset()) -> bool:
        return (
            self.is_at_hand(node)
            or self._can_fetch_scaler(node)
            or self._can_receive(real_scope(node), seen)
        )

    def can_switch(self, nodes: Sequence[ast.AST]) -> bool:
        return bool(
            self.is_reachable(nodes[0])
            or self.pass_of_either_precision(nodes)
            or self._own_flag(nodes[0])
            or (self._is_worth_marking(nodes) and self._marked_model.reaches(nodes[0]))
        )

    def _is_worth_marking(self, nodes: Sequence[ast.AST]) -> bool:
        """Only what Apex was started for is worth marking the model: others may stay in fp32."""
        setup = self.context.setup
        inferring = (setup.activities[i] for i in setup.initializes if not i.optimizers)
        infers = any(activity.covers(nodes[0]) for activity in inferring)
        return infers or not self.home or any(map(self.computes_loss, nodes))

    def is_never_on(self, node: ast.AST) -> bool:
        return self._flags.is_ruled_out(node)

    def _from_scaler(self, node: ast.AST) -> str:
        assert self.home
        if self._may_only_infer(node):
            message = "this pass now runs in fp32 until the `initialize` with an optimizer has run"
            self.context.plan.note(codes.PASS_STAYS_FP32, node, message)
        return f"{self.home.nearby(node)}.is_enabled()"

    def _may_only_infer(self, node: ast.AST) -> bool:
        """One loop trains and predicts, and its model was also initialized on its own."""
        setup, values = self.context.setup, self.context.flow.values
        training = [i for i in setup.initializes if i.optimizers]
        trained = {x for i in training for m in i.models for x in values(m) if has_identity(x)}
        return not any(
            real_scope(c) is real_scope(node) for c in self.context.events.scale_losses
        ) and any(
            setup.activities[i].covers(node)
            and not any(self._accompanies(other, i) for other in training)
            and any(trained.intersection(values(model)) for model in i.models)
            for i in setup.initializes
            if not i.optimizers
        )

    def _can_fetch_scaler(self, node: ast.AST) -> bool:
        return bool(self.home and self.home.reaches(node) and not self._inference_only(node))

    def computes_loss(self, node: ast.AST) -> bool:
        return not self.training.isdisjoint(find(ast.stmt, statement_of(node)))

    def _has_scaler(self, node: ast.AST) -> bool:
        return bool(self.home and self.home.at_hand(node) and not self._inference_only(node))

    def _inference_only(self, node: ast.AST) -> bool:
        """Whether an `initialize` that makes no scaler can be the one in force here."""
        setup = self.context.setup
        trains = self.computes_loss(node) or any(
            within(node, loop)
            for call in self.context.events.scale_losses
            for loop in loops_around(call) or [real_scope(call).node]
        )
        return not trains and any(
            not i.optimizers
            and setup.activities[i].covers(node)
            and not any(
                other.optimizers and self._accompanies(other, i) for other in setup.initializes
            )
            for i in setup.initializes
        )

    def _accompanies(self, first: Initialize, second: Initialize) -> bool:
        return first.scope is second.scope and not exclusive(first.call, second.call)

    def _can_receive(self, function: Scope, seen: frozenset[Scope] = frozenset()) -> bool:
        """Whether it can get the switch as a new parameter."""
        if function in seen or function in self._parameters:
            return True
        context, calls = self.context, self.context.flow.calls
        if not isinstance(function.node, Function) or function.name.startswith("__"):
            return False
        if function in context.activity.after:
            return False  # its first call comes before the switch is known
        trains = Act.BACKWARD in context.events.acts_of(function)
        if trains and not context.project.is_script(function.module):
            return False  # a caller out of sight would leave it off, and train in fp32 unawares
        sites = context.activity.callers(function)
        return bool(sites) and all(
            site.direct
            and calls.resolved(site.call)
            and all(_is_extensible(other.callee) for other in calls.callees(site.call))
            and self.is_reachable(site.call, seen | {function})
            for site in sites
        )

    def _receive(self, function: Scope, network: ast.arg | None = None) -> str:
        if function not in self._parameters:
            calls = self.context.flow.calls
            family = [function]
            for member in family:  # overrides must all take what any caller passes
                for site in self.context.activity.callers(member):
                    family += [s.callee for s in calls.callees(site.call) if s.callee not in family]
            name = self.context.new_name(family, "use_amp", "use_autocast")
            self._parameters.update(dict.fromkeys(family, name))
            for member in family:
                assert isinstance(member.node, Function)
                self.context.edits.add_parameter(member.node, f"{name}=False")
                if calls.escapes(member):
                    message = (
                        f"where `{member.name}` is a callback it now runs in fp32; pass `{name}`"
                        " there too"
                    )
                    self.context.plan.note(codes.PASS_STAYS_FP32, member.node, message)
            sites = {site.call: site for m in family for site in self.context.activity.callers(m)}
            for call, site in sites.items():
                if switch := self._argument(call, site.argument(network) if network else None):
                    self.context.edits.add_argument(call, f"{name}={switch}")
        return self._parameters[function]

    def _argument(self, call: ast.Call, network: ast.expr | None) -> str | None:
        """None where this caller's pass ran in fp32."""
        weights = weights_of(self.context.passes, network) if network else set()
        if weights == {Weights.FP32} or not self.context.activity.casts_at(call):
            return None
        if network and len(weights) > 1:
            return self.by_network(call, network)
        return self.names.name(self.at(call) or "True", statement_of(call))


def _is_extensible(function: Scope) -> bool:
    is_called_by_torch = function.is_forward_method or function.name.startswith("__")
    return isinstance(function.node, Function) and not is_called_by_torch
