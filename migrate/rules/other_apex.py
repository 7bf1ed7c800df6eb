"""Apex beyond `amp`: to torch where it has the same thing, or else to `ampmigrate.compat`."""

import ast
import re
from collections.abc import Callable

from .. import codes
from ..analysis import values as v
from ..analysis.apex_names import STAR_NAMES, apex_aliases, is_apex, tried_aliases
from ..analysis.availability import Availability
from ..analysis.bindings import reaching
from ..analysis.modules import Module, bound_name, module_of, scope_of
from ..analysis.references import Reference
from ..analysis.syntax import (
    branches,
    constant,
    find,
    last_name,
    local_ancestors,
    parent,
    start,
    statement_of,
    targets_in,
    unique,
    within,
)
from ..codes import Code
from ..edits import Part
from ..options import Options
from ..results import Outcome
from .data_parallel import why_not_torch_ddp
from .fates import Fate
from .imports import Destinations, Imports

_IN_COMPAT = {
    name for source, names in STAR_NAMES.items() if source != "apex.amp" for name in names
} | {
    "apex",
    "fused_layer_norm_affine",
    "fused_rms_norm_affine",
    "LARC",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "multi_tensor_applier",
    "multi_tensor_apply",
}
_COMPAT_PACKAGES = ("parallel", "optimizers", "normalization", "fp16_utils", "multi_tensor_apply")
_ADAM = (
    "params",
    "lr",
    "bias_correction",
    "betas",
    "eps",
    "adam_w_mode",
    "weight_decay",
    "amsgrad",
)
_SGD = ("params", "lr", "momentum", "dampening", "weight_decay", "nesterov", "wd_after_momentum")
_NORM = ("normalized_shape", "eps", "elementwise_affine", "memory_efficient")
_BATCH_NORM = (
    "num_features",
    "eps",
    "momentum",
    "affine",
    "track_running_stats",
    "process_group",
    "channel_last",
)
_DDP_TUNING = (
    "message_size",
    "allreduce_always_fp32",
    "gradient_predivide_factor",
    "num_allreduce_streams",
)


_TORCH_LAYERS = {
    "FusedLayerNorm": "LayerNorm",
    "FusedRMSNorm": "RMSNorm",
    "SyncBatchNorm": "SyncBatchNorm",
    "convert_syncbn_model": "SyncBatchNorm",
}


class NotTheSame(Exception):
    """torch's counterpart would behave differently here; the argument says how."""


class Replacement:
    """One use of an Apex class or function, and the torch call that it becomes."""

    def __init__(self, use: Reference, path: str, parameters: tuple[str, ...]) -> None:
        self.use = use
        self.path = path
        self.given: dict[str, ast.expr] = {}
        self.dropped: list[str] = []
        self.added: list[tuple[Part, ...]] = []
        call = use.call
        if call and (
            len(call.args) > len(parameters)
            or any(isinstance(a, ast.Starred) for a in call.args)
            or any(k.arg is None for k in call.keywords)
        ):
            raise NotTheSame("its arguments are not spelled out")
        if call:
            self.given = dict(zip(parameters, call.args, strict=False))
            self.given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}

    def allow(
        self, kept: tuple[str, ...], ignored: tuple[str, ...] = (), **defaults: object
    ) -> None:
        """`defaults` are arguments that torch lacks, each with its one harmless value."""
        for name, value in self.given.items():
            if name in ignored or (name in defaults and constant(value) == defaults[name]):
                self.dropped.append(name)
            elif name not in kept:
                raise NotTheSame(f"its `{name}` argument does not carry over to torch's")

    def must_be_called(self) -> None:
        above = parent(self.use.node)
        test = parent(above) if isinstance(above, ast.Tuple) else above
        if not self.use.call and not (
            isinstance(test, ast.Call) and last_name(test.func) == "isinstance"
        ):
            raise NotTheSame("it is subclassed or passed on, and torch's takes other arguments")


class OtherApex:
    def __init__(
        self,
        imports: Imports,
        availability: Availability,
        fates: list[Fate],
        going: Destinations,
        options: Options,
    ) -> None:
        self.imports = imports
        self.project = imports.project
        self.plan = imports.plan
        self.availability = availability
        self.fates = fates
        self._reported: set[tuple[Module, str]] = set()
        self.going = going
        self.options = options
        self.rules: dict[str, Callable[[Reference], Replacement]] = {
            "DistributedDataParallel": self._data_parallel,
            "SyncBatchNorm": self._sync_batch_norm,
            "convert_syncbn_model": self._convert_sync_batch_norm,
            "FusedAdam": self._adam,
            "FusedSGD": self._sgd,
            "FusedLayerNorm": self._layer_norm,
            "FusedRMSNorm": self._rms_norm,
        }

    def rewrite(self, references: list[Reference]) -> None:
        # `isinstance(x, cfg.norm)` may mean another class too; the assignment is what changes.
        references = [r for r in references if self._is_only_apex(r) and not self._is_dead(r)]
        # All uses of one class go the same way, or `isinstance` would stop matching.
        for symbol in unique(map(_symbol, references)):
            uses = [use for use in references if _symbol(use) == symbol]
            editable = all(self.imports.is_editable(module_of(use.node)) for use in uses)
            try:
                if self.options.strategy == "shim" or symbol not in self.rules or not editable:
                    raise NotTheSame("" if symbol in self.rules else "torch has nothing like it")
                replacements = [self.rules[symbol](use) for use in uses]
                self._check_isinstance(symbol, uses)
            except NotTheSame as reason:
                for use in uses:
                    self._fall_back(use, str(reason))
            else:
                for replacement in replacements:
                    self._apply(replacement, by_import=len({r.path for r in replacements}) == 1)

    def _check_isinstance(self, symbol: str, uses: list[Reference]) -> None:
        """Code that initialises or freezes layers by class passed over Apex's."""
        layer = _TORCH_LAYERS.get(symbol)
        for module in self.project.search(layer, r"isinstance") if layer else ():
            for mention in module.mentions(layer or ""):
                test = next((a for a in local_ancestors(mention) if isinstance(a, ast.Call)), None)
                is_torchs = any(
                    name.startswith("torch.") for name in self.imports.flow.externals(mention)
                )
                if (
                    test
                    and last_name(test.func) == "isinstance"
                    and is_torchs
                    and not any(within(use.node, test) for use in uses)
                ):
                    raise NotTheSame(
                        f"torch's would match the `isinstance` at {self.project.describe(test)}"
                    )

    def _is_only_apex(self, use: Reference) -> bool:
        values = self.imports.flow.values(use.node)
        imported = isinstance(use.node, ast.Name) and any(
            b in apex_aliases(statement_of(b)) for b in reaching(use.node)
        )
        return imported or all(isinstance(x, v.External) and is_apex(x.name) for x in values)

    def _is_dead(self, use: Reference) -> bool:
        """In a branch for when Apex is missing."""
        return any(
            self.availability.simplify(b.test) is (not truth) for b, truth in branches(use.node)
        )

    def _fall_back(self, use: Reference, reason: str) -> None:
        package = (use.name + ".").split(".")[1]
        known = _symbol(use) in _IN_COMPAT and package in ("", *_COMPAT_PACKAGES)
        editable = self.imports.is_editable(module_of(use.node))
        because = f": {reason}" if reason else ""
        if known and editable and self.options.strategy != "native":
            self.going.compat.append(use)
            self._report_once(
                codes.REPLACED_BY_COMPAT,
                "shim",
                use,
                f"`{_symbol(use)}` now comes from `ampmigrate.compat`{because}",
            )
        elif not (editable and self._use_own_fallback(use)):
            self.going.apex.append(use)
            self.plan.report(
                codes.OTHER_APEX, "manual", use.node, f"`{use.name}` was left as it is{because}"
            )

    def _report_once(self, code: Code, outcome: Outcome, use: Reference, message: str) -> None:
        if (module_of(use.node), message) not in self._reported:
            self._reported.add((module_of(use.node), message))
            self.plan.report(code, outcome, use.node, message)

    def _use_own_fallback(self, use: Reference) -> bool:
        """`try: from apex import X / except: X = ...` already says what to do without Apex."""
        aliases = (
            [b for b in reaching(use.node) if isinstance(b, ast.alias)]
            if isinstance(use.node, ast.Name)
            else []
        )
        attempts = [
            a for alias in aliases for a in local_ancestors(alias) if isinstance(a, ast.Try)
        ]
        if (
            not attempts
            or len(attempts[0].handlers) != 1
            or attempts[0].finalbody
            or not all(map(apex_aliases, attempts[0].body))
        ):
            return False
        fallback, wanted = attempts[0].handlers[0].body, tried_aliases(attempts[0])
        defined = {
            t.id
            for s in fallback
            for t in targets_in(s)
            if isinstance(t, ast.Name) and constant(getattr(s, "value", None)) is not None
        }
        defined |= {getattr(s, "name", "") for s in fallback} | {
            bound_name(a) for a in find(ast.alias, *fallback)
        }
        if attempts[0].handlers[0].name or not defined.issuperset(map(bound_name, wanted)):
            return False
        self.plan.edits.keep_only(attempts[0], fallback)
        self.imports.superseded.update(wanted)
        self.plan.report(
            codes.REPLACED_BY_TORCH,
            "native",
            attempts[0],
            f"`{_symbol(use)}` is now always the project's own fallback",
        )
        return True

    def _apply(self, replacement: Replacement, by_import: bool) -> None:
        use, edits = replacement.use, self.plan.edits
        is_class = replacement.path.rpartition(".")[2][0].isupper()
        imported = isinstance(use.node, ast.Name) and any(
            isinstance(b, ast.alias) for b in reaching(use.node)
        )
        is_alias = isinstance(use.node, ast.Name) and not imported and bool(reaching(use.node))
        # Under Apex's own name a torch optimizer would mislead the reader.
        if (
            by_import
            and imported
            and is_class
            and not last_name(use.node).startswith(("FusedAdam", "FusedSGD"))
        ):
            self.going.torch[use] = replacement.path
        elif not (by_import and is_alias and not replacement.dropped and not replacement.added):
            edits.replace(use.node, replacement.path)
        if use.call and replacement.dropped:
            parts: list[Part] = []
            for position, (name, value) in enumerate(replacement.given.items()):
                if name not in replacement.dropped:
                    positional = (
                        value in use.call.args
                        and position < 2
                        and not set(list(replacement.given)[:position]) & set(replacement.dropped)
                    )
                    parts += [", ", value] if positional else [f", {name}=", value]
            parts += [part for added in replacement.added for part in (", ", *added)]
            first = parts[0].removeprefix(", ") if isinstance(parts[0], str) else ""
            edits.replace(use.call, use.node, f"({first}", *parts[1:], ")")
        elif use.call:
            for added in replacement.added:
                edits.add_argument(use.call, "".join(map(str, added)))
        if use.call:
            self._report_once(
                codes.REPLACED_BY_TORCH,
                "native",
                use,
                f"`{_symbol(use)}` is now `{replacement.path}`",
            )

    def _data_parallel(self, use: Reference) -> Replacement:
        made = Replacement(
            use,
            "torch.nn.parallel.DistributedDataParallel",
            ("module", "message_size", "delay_allreduce"),
        )
        made.must_be_called()
        made.allow(("module",), (*_DDP_TUNING, "delay_allreduce"), gradient_average=True)
        if reason := why_not_torch_ddp(self.project, use, [fate.setup for fate in self.fates]):
            raise NotTheSame(reason)
        made.added.append(("broadcast_buffers=False",))
        # Apex always allowed parameters that never get a gradient. In torch that permission rules
        # out re-entrant checkpointing, so there it is only given where Apex's was asked for.
        delay = made.given.get("delay_allreduce", ast.Constant(False))
        checkpoints = self.project.search("checkpoint", r"utils\.{}|utils import {}")
        if not checkpoints or constant(delay) is not False:
            made.added.append(("find_unused_parameters=True",))
        return made

    def _sync_batch_norm(self, use: Reference) -> Replacement:
        made = Replacement(use, "torch.nn.SyncBatchNorm", _BATCH_NORM)
        made.allow(_BATCH_NORM[:6], channel_last=False, fuse_relu=False)
        return made

    def _convert_sync_batch_norm(self, use: Reference) -> Replacement:
        made = Replacement(
            use,
            "torch.nn.SyncBatchNorm.convert_sync_batchnorm",
            ("module", "process_group", "channel_last"),
        )
        made.allow(("module", "process_group"), channel_last=False)
        stores = [
            t
            for s in scope_of(use.node).body
            for t in targets_in(s)
            if re.match(r"optim(izer)?($|_[dg]$)", last_name(t))
        ]
        if any(start(target) < start(use.node) for target in stores):
            message = (
                "the optimizer is built first, so Apex left the batchnorm weights untrained;"
                " they now train"
            )
            self.plan.note(codes.SYNC_BN_PARAMETERS, use.node, message)
        return made

    def _adam(self, use: Reference) -> Replacement:
        made = Replacement(use, "torch.optim.AdamW", _ADAM)
        if not use.call:
            raise NotTheSame("it is not called here, and torch's has another default weight decay")
        if self.project.search("load_state_dict", r"(?i)opt\w*\]?\.{}"):
            raise NotTheSame("the project restores optimizer state, and torch's cannot read Apex's")
        mode = constant(made.given.get("adam_w_mode", ast.Constant(True)))
        if not isinstance(mode, bool):
            raise NotTheSame("`adam_w_mode` is only known at run time")
        made.allow(
            ("params", "lr", "betas", "eps", "weight_decay"),
            ("adam_w_mode",),
            bias_correction=True,
            amsgrad=False,
            set_grad_none=True,
        )
        if not mode:
            made.path = "torch.optim.Adam"
        elif "weight_decay" not in made.given:
            made.added.append(("weight_decay=0.0",))
        return made

    def _sgd(self, use: Reference) -> Replacement:
        made = Replacement(use, "torch.optim.SGD", _SGD)
        made.allow(_SGD[:6], ("materialize_master_grads", "set_grad_none"), wd_after_momentum=False)
        return made

    def _layer_norm(self, use: Reference) -> Replacement:
        made = Replacement(use, "torch.nn.LayerNorm", _NORM)
        made.allow(_NORM[:3], ("memory_efficient",))
        return made

    def _rms_norm(self, use: Reference) -> Replacement:
        made = Replacement(use, "torch.nn.RMSNorm", _NORM)
        made.must_be_called()
        made.allow(_NORM[:3], ("memory_efficient",))
        made.added += [("eps=1e-5",)] * ("eps" not in made.given)
        return made


def _symbol(use: Reference) -> str:
    return use.name.rpartition(".")[2]
