"""Places a case's parts in functions, classes and files, and passes their variables along."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from textwrap import indent

from tests.property import library
from tests.property.cases import EPOCHS
from tests.property.parts import STATE, parts

_FUNCTIONS = {
    "setup": "build",
    "initialize": "init_precision",
    "epoch": "train_epoch",
    "batch": "train_batch",
    "compute": "run_model",
    "forward": "predict",
    "loss": "compute_loss",
    "backward": "backprop",
    "update": "update_weights",
    "reader": "process_grads",
    "step": "take_step",
    "evaluate": "evaluate",
    "save": "save_checkpoint",
    "resume": "load_checkpoint",
}


def program(case):
    """The text of each file, by name. The entry point is train.py."""
    return _Layout(case).files()


def command_lines(case):
    """The arguments of each run of train.py. A program that resumes trains one epoch a run."""
    if case.guard.startswith("level"):
        switch = ["--opt-level", case.level if case.on else "O0"]
    elif case.guard == "int_flag":
        switch = ["--fp16", str(int(case.on))]
    else:
        switch = ["--fp16"] if case.on else []
    return [[*switch, "--start", str(start)] for start in range(EPOCHS if case.resumes else 1)]


@dataclass
class _Scope:
    module: str
    holder: str | None = None
    created: set[str] = field(default_factory=set)
    parameters: list[str] = field(default_factory=list)

    def holds(self, name):
        return self.holder is not None and name in STATE

    def spell(self, name):
        if self.holds(name):
            return f"{self.holder}.{name}"
        if name not in self.created and name not in self.parameters:
            self.parameters.append(name)
        return name


def _define(name, parameters, body):
    return f"def {name}({', '.join(parameters)}):\n{indent(body, '    ')}"


def _class(header, methods):
    return f"class {header}:\n" + indent("\n".join(methods), "    ")


class _Layout:
    def __init__(self, case):
        self.case = case
        self.parts = parts(case)
        self.places = dict(case.places)
        self.blocks = defaultdict(list)
        self.imports = defaultdict(list)
        self.methods = []
        self.overrides = []

    def files(self):
        main = self._options() + self._main()
        if self.case.host != "script":
            main = _define("main", [], main) + '\n\nif __name__ == "__main__":\n    main()\n'
        self.blocks["train"].append(main)
        modules = {module: self._module(module) for module in self.blocks}
        text = "".join(modules.values())
        modules |= {name: code for name, code in library.FILES.items() if f"from {name} " in text}
        return {f"{module}.py": code for module, code in modules.items()}

    def _options(self):
        flag = "type=int, default=0" if self.case.guard == "int_flag" else 'action="store_true"'
        parsed = "parser.parse_args()"
        return (
            "parser = argparse.ArgumentParser()\n"
            f'parser.add_argument("--fp16", {flag})\n'
            'parser.add_argument("--opt-level", default="O1")\n'
            'parser.add_argument("--start", type=int, default=0)\n'
            f"args = {f'vars({parsed})' if self.case.config == 'dict' else parsed}\n"
        )

    def _main(self):
        if self.case.host == "namespace":
            body = self._expand("@setup\n@fit\n", _Scope("train", "state"))
            return "state = SimpleNamespace(args=args)\n" + body
        if self.case.host != "class":
            return self._expand("@setup\n@fit\n", _Scope("train"))
        setup = self._expand("$args = args\n@setup\n", _Scope("trainer", "self"))
        fit = self._expand("@fit\n", _Scope("trainer", "self"))
        methods = [_define("__init__", ["self", "args"], setup), _define("fit", ["self"], fit)]
        self.blocks["trainer"].append(_class("Trainer", methods + self.methods))
        self.imports["train"].append("from trainer import Trainer")
        if not self.overrides:
            return "Trainer(args).fit()\n"
        self.blocks["train"].append(_class("TaskTrainer(Trainer)", self.overrides))
        return "trainer = TaskTrainer(args)\ntrainer.fit()\n"

    def _expand(self, text, scope):
        lines = []
        for line in text.splitlines(keepends=True):
            if nested := re.fullmatch(r"( *)@(\w+)\n", line):
                lines.append(indent(self._place(nested[2], scope), nested[1]))
            else:
                lines.append(re.sub(r"\$(\w+)", lambda match: scope.spell(match[1]), line))
        return "".join(lines)

    def _place(self, name, caller):
        """The code that stands for the part in its caller: the part itself, or a call."""
        part, place = self.parts[name], self.places.get(name)
        if place is None or not part.text:
            caller.created.update(part.creates)
            return self._expand(part.text, caller)
        if place in ("method", "override") and caller.holder != "self":
            place = "holder" if place == "method" else "file"
        if place == "holder" and caller.holder is None:
            place = "function"

        function = _FUNCTIONS[name]
        modules = {"file": f"{name}_utils", "method": "trainer", "override": "train"}
        holders = {"method": "self", "override": "self", "holder": "state"}
        scope = _Scope(modules.get(place, caller.module), holders.get(place), set(part.creates))
        body = self._expand(part.text, scope)
        results = [each for each in part.returns if not scope.holds(each)]
        if results:
            body += f"return {', '.join(results)}\n"
        parameters = ([scope.holder] if scope.holder else []) + scope.parameters
        definition = _define(function, parameters, body)

        arguments = [caller.spell(each) for each in scope.parameters]
        if place == "method":
            self.methods.append(definition)
        elif place == "override":
            self.methods.append(_define(function, parameters, "raise NotImplementedError\n"))
            self.overrides.append(definition)
        else:
            self.blocks[scope.module].append(definition)
        if place == "holder":
            arguments.insert(0, caller.holder)
        elif place == "file":
            self.imports[caller.module].append(f"from {scope.module} import {function}")
        call = f"{'self.' if scope.holder == 'self' else ''}{function}({', '.join(arguments)})\n"
        caller.created.update(set(results) - set(scope.parameters))
        return f"{', '.join(map(caller.spell, results))} = {call}" if results else call

    def _module(self, module):
        body = "\n\n".join(self.blocks[module])
        names = set(re.findall(r'(?<![\w."])\w+', body))
        imports = [line for name, line in library.IMPORTS.items() if name in names]
        imports += self.imports[module]
        if names & {"amp", "HAS_APEX"}:
            optional = self.case.guard.startswith("available")
            imports.append(library.OPTIONAL_APEX if optional else "from apex import amp")
        return "\n".join(imports) + "\n\n\n" + body if imports else body
