"""`mltgan config`."""

from typing import Any

import click

import mltgan
from mltgan.cli.common import echo_json, json_option, set_option

COMMENT_COLUMN = 44


@click.command("config")
@click.option("--preset", metavar="NAME|FILE", help="A preset, a YAML file or a run's config.yaml.  [default: paper]")
@click.option("--task", metavar="T", help="Show only the keys of `vl train`, with this task's values.")
@click.option("--model", metavar="M", help="With --task: albef (default) or mcb.")
@set_option
@json_option
def show_config(as_json: bool, **options: Any) -> None:
    """Print every config key with its value and meaning.

    The output is valid as a preset file.
    """
    from mltgan.config.stored import format_yaml_value  # It imports pydantic, which is too slow for --help.

    entries = mltgan.describe_config(**options)
    if as_json:
        echo_json(entries)
        return
    previous_section = ""
    for key, entry in entries.items():
        section = key.rpartition(".")[0]
        if section != previous_section:
            click.echo()
        previous_section = section
        assignment = f"{key}: {format_yaml_value(entry['value'])}"
        click.echo(f"{assignment:<{COMMENT_COLUMN}} # {entry['description']}")
