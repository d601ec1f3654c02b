import pytest
from typer.main import get_command
from typer.testing import CliRunner

from paidup.cli.main import commands

GROUPS = [it for it in get_command(commands).commands.values() if hasattr(it, "commands")]


def test_the_groups_are_found():
    assert {"jobs", "customers"} <= {group.name for group in GROUPS}


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.name)
def test_an_option_before_a_subcommand_is_refused(group):
    name = list(group.commands)[-1]
    result = CliRunner().invoke(commands, [group.name, "--json", name])
    # A group with no options of its own is refused by the parser.
    refusal = f"options go after `{name}`" if group.callback else "No such option: --json"
    assert (result.exit_code, refusal in result.output) == (2, True), result.output


def options_of(command):
    yield from command.params
    for subcommand in getattr(command, "commands", {}).values():
        yield from options_of(subcommand)


def test_no_flag_looks_as_if_it_took_a_value():
    flags = [option for option in options_of(get_command(commands)) if getattr(option, "is_flag", False)]
    assert {option.metavar for option in flags} == {""}
    rows = CliRunner().invoke(commands, ["disputes", "settle", "--help"]).output.splitlines()
    assert ["<bool>" in row for row in rows if "--apply" in row] == [False]
