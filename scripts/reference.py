"""Builds the reference pages in docs/ from the code. Run it with scripts/generate-docs."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import typer
from pydantic.fields import FieldInfo

from paidup.cli.main import commands
from paidup.devtools.sandbox.control.api import COMMANDS as SANDBOX_COMMANDS
from paidup.devtools.sandbox.switches import Switches
from paidup.findings.kinds import FindingKind
from paidup.infra.settings import PREFIX, DatabaseSettings, ServeSettings, Settings
from paidup.jobs.kinds import KINDS
from paidup.v1 import billing_pb2, billing_pb2_grpc

DOCS = Path(__file__).parents[1] / "docs"
COMMON_OPTIONS = ("--json", "--reason", "--operator", "--help")


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file's name."""
    return {
        "settings.md": _page("Settings", "service/paidup/infra/settings.py", _settings()),
        "rpcs.md": _page("RPCs", "proto/paidup/v1/billing.proto", _rpcs()),
        "commands.md": _page("Commands", "service/paidup/cli/main.py", _commands()),
        "finding-kinds.md": _page("Finding kinds", "service/paidup/findings/kinds.py", _finding_kinds()),
        "job-kinds.md": _page("Job kinds", "service/paidup/jobs/kinds.py", _job_kinds()),
        "sandbox-controls.md": _page(
            "Sandbox controls", "service/paidup/devtools/sandbox/control/api.py", _sandbox()
        ),
    }


def _page(title: str, source: str, blocks: Iterable[str]) -> str:
    origin = f"Generated from [{Path(source).name}](../{source}) by `scripts/generate-docs`."
    return "\n\n".join([f"# {title}", origin, *blocks]) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _settings() -> Iterator[str]:
    yield (
        f"Each is an environment variable with the prefix `{PREFIX}`. An empty one counts as unset, and "
        "lists are comma-separated."
    )
    listed: set[str] = set()
    for title, model in (
        ("Every command", DatabaseSettings),
        ("Commands that reach the providers", Settings),
        ("Only `paidup serve`", ServeSettings),
    ):
        rows = [_setting(name, field) for name, field in model.model_fields.items() if name not in listed]
        listed.update(model.model_fields)
        yield f"## {title}"
        yield _table(("Variable", "Default", "Range", "Meaning"), rows)


def _setting(name: str, field: FieldInfo) -> tuple[str, str, str, str]:
    aliases = getattr(field.validation_alias, "choices", [])[1:]
    meaning = ". ".join([field.description or "", *(f"Also read as `{alias}`" for alias in aliases)])
    values = field.default if isinstance(field.default, tuple) else [field.default]
    default = ",".join(
        str(it).lower() if isinstance(it, bool) else str(it) for it in values if it is not None
    )
    bounds = ", ".join(
        f"{sign} {getattr(limit, bound):,}"
        for bound, sign in (("gt", ">"), ("ge", "≥"), ("le", "≤"))
        for limit in field.metadata
        if hasattr(limit, bound)
    )
    return f"`{name.upper()}`", "**required**" if field.is_required() else default, bounds, meaning


def _rpcs() -> Iterator[str]:
    # protoc copies the proto's comments into these docstrings, and a test keeps that code current.
    servicer = billing_pb2_grpc.BillingServiceServicer
    yield "The proto also describes each field. [Calling paidup](api.md) has examples and limits."
    yield _proto_comment(servicer)
    for method in billing_pb2.DESCRIPTOR.services_by_name["BillingService"].methods:
        takes, returns = (
            ", ".join(f"`{field.name}`" for field in message.fields)
            for message in (method.input_type, method.output_type)
        )
        yield f"## {method.name}"
        yield f"Takes {takes}. Returns {returns}."
        yield _proto_comment(getattr(servicer, method.name))


def _proto_comment(documented: object) -> str:
    """Return the comment, with each line that starts with a status code as a list item."""
    return re.sub(r"^([A-Z_]+):", r"- `\1`:", inspect.getdoc(documented) or "", flags=re.MULTILINE).strip()


def _commands() -> Iterator[str]:
    yield (
        "Run each as `paidup COMMAND`, or in a checkout as `scripts/paidup COMMAND`. `--help` explains its "
        "options. One that has `--apply` only previews without it, except `findings dismiss N`. "
        "Most take `--json`, and those that act take `--reason` and `--operator` for the audit log."
    )
    yield "Exit status: 0 all is well; 1 something is left to do or look at; 2 refused, or could not run."
    yield _table(("Command", "Does"), _command_rows(typer.main.get_command(commands), []))


def _command_rows(command: Any, path: list[str]) -> Iterator[tuple[str, str]]:
    context = typer.Context(command)
    names = command.list_commands(context) if hasattr(command, "list_commands") else []
    # A group's `list` is what the group does by itself, so only one of the two gets a row.
    if not names or (command.invoke_without_command and "list" not in names):
        usage = ["[list]" if word == "list" else word for word in path]
        usage += [_usage(it) for it in command.params if not (it.opts[0] in COMMON_OPTIONS or it.hidden)]
        yield f"`{' '.join(usage)}`", " ".join(command.help.split("\n\n")[0].split())
    for name in names:
        yield from _command_rows(command.get_command(context, name), [*path, name])


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
    else:
        name = "/".join([*parameter.opts, *parameter.secondary_opts])
    return name if parameter.required or name.startswith("[") else f"[{name}]"


def _finding_kinds() -> Iterator[str]:
    yield "They are grouped by subject. [Support and repair](recovery.md#findings) says how to close one."
    for subject in dict.fromkeys(kind.subject for kind in FindingKind):
        yield f"## {subject.replace('_', ' ').capitalize()}"
        rows = [(f"`{it}`", it.meaning, it.repair) for it in FindingKind if it.subject == subject]
        yield _table(("Kind", "Meaning", "Repair"), rows)


def _job_kinds() -> Iterator[str]:
    defaults, kinds = Settings.model_construct(), KINDS.values()
    yield _table(
        ("Kind", "Queue", "Does"),
        [(f"`{it.name}`", it.queue, it.description) for it in kinds if not it.every_seconds],
    )
    yield "These run periodically, in the background queue:"
    yield _table(
        ("Kind", "Default period, seconds", "Does"),
        [
            (f"`{it.name}`", f"{it.every_seconds(defaults):,g}", it.description)
            for it in kinds
            if it.every_seconds
        ],
    )


def _sandbox() -> Iterator[str]:
    yield "[The sandbox](sandbox.md) says how to use these."
    yield "## Commands"
    rows = []
    for name, command in SANDBOX_COMMANDS.items():
        fields = msgspec.structs.fields(command)
        required = ", ".join(it.name for it in fields if it.required)
        optional = ", ".join(it.name for it in fields if not it.required)
        rows.append((f"`{name}`", required, optional, command.__doc__ or ""))
    yield _table(("Command", "Required", "Optional", "Note"), rows)
    yield "## Switches"
    yield "A comment in [switches.py](../service/paidup/devtools/sandbox/switches.py) says what each decides."
    yield _table(("Switch", "Default", "Choices"), map(_switch, msgspec.structs.fields(Switches)))


def _switch(field: msgspec.structs.FieldInfo) -> tuple[str, str, str]:
    kind = msgspec.inspect.type_info(field.type)
    choices = [value for it in getattr(kind, "types", [kind]) for value in getattr(it, "values", ())]
    return f"`{field.name}`", f"`{json.dumps(field.default)}`", ", ".join(map(str, choices))


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
