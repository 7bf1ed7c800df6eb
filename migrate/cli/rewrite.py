"""The `rewrite` command's flags and help."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import get_args

import click

from ..options import Device, Dtype, Options, Strategy


@click.command()
@click.argument(
    "paths",
    metavar="PATH...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option(
    "--diff", is_flag=True, help="Write nothing; print a patch, with the report on stderr."
)
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if a file would change.")
@click.option(
    "--format",
    "report_format",
    type=click.Choice(["text", "json", "markdown", "github", "sarif"]),
    default="text",
    show_default=True,
    help="How to report findings.",
)
@click.option(
    "--device",
    type=click.Choice(get_args(Device)),
    default=Options.device,
    show_default=True,
    help="The device type written into the code; auto picks it at run time.",
)
@click.option(
    "--dtype",
    type=click.Choice(get_args(Dtype)),
    default=Options.dtype,
    show_default=True,
    help="The type that autocast computes in.",
)
@click.option(
    "--strategy",
    type=click.Choice(get_args(Strategy)),
    default=Options.strategy,
    show_default=True,
    help="auto falls back to ampmigrate.compat where torch alone will not do; native leaves such"
    " code as it is; shim keeps every call of Apex's API.",
)
@click.option(
    "--extensions",
    is_flag=True,
    help="Also point imports of maskrcnn-benchmark's _C and DCNv2's _ext and dcn_v2 at stand-ins"
    " that need no build.",
)
def rewrite(
    paths: tuple[Path, ...],
    diff: bool,
    check: bool,
    report_format: str,
    device: Device,
    dtype: Dtype,
    strategy: Strategy,
    extensions: bool,
) -> None:
    """Rewrite apex.amp code to torch.amp, in place.

    Each PATH is a file or a folder. The whole project around it is read, but only files under
    the given paths change.

    \b
    Exit status:
      0  nothing is left to do by hand
      1  manual findings remain, or --check found changes to make
      2  wrong usage or a failure; nothing was written
    """
    from .rewriting import run_rewrite

    options = Options(device=device, dtype=dtype, strategy=strategy, extensions=extensions)
    sys.exit(run_rewrite(paths, options, diff=diff, check=check, report_format=report_format))
