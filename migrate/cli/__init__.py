"""The `ampmigrate` command. Each subcommand imports its machinery only when it runs."""

import click

from .completion import completion
from .doctor import doctor
from .explain import explain
from .rewrite import rewrite
from .run import run
from .verify import verify


@click.group(
    commands=[rewrite, run, doctor, verify, explain, completion],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="ampmigrate", prog_name="ampmigrate")
def main() -> None:
    """Migrate NVIDIA apex.amp training code to torch.amp."""
