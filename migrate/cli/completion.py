"""The `completion` command, and the completion of finding codes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that makes your shell complete ampmigrate's arguments.

    \b
    Add to ~/.bashrc or ~/.zshrc:  eval "$(ampmigrate completion bash)"
    Add to fish's config.fish:     ampmigrate completion fish | source
    """
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "ampmigrate", "_AMPMIGRATE_COMPLETE").source())


def complete_code(context: object, parameter: object, typed: str) -> list[CompletionItem]:
    from click.shell_completion import CompletionItem

    from ..codes import CODES

    by_id = [code for code in CODES.values() if code.id.startswith(typed.upper())]
    by_name = [code for code in CODES.values() if typed and code.name.startswith(typed)]
    return [
        *(CompletionItem(code.id, help=code.name) for code in by_id),
        *(CompletionItem(code.name, help=code.id) for code in by_name),
    ]
