"""`paidup customers`."""

from typing import Annotated

import typer

from paidup.admin import customers as customer_admin
from paidup.admin.customers import WalletChange
from paidup.cli.exits import ALL_WELL, LEFT_TO_LOOK_AT
from paidup.cli.options import Apply, Json, OperatorName, Why, checked_id, operator_of
from paidup.cli.runner import print_json, with_app
from paidup.infra.errors import printable

customers = typer.Typer(no_args_is_help=True)


@customers.command()
def reopen(
    user: Annotated[str, typer.Argument(help="The deleted customer's id.")],
    reason: Why = "",
    operator: OperatorName = None,
    apply: Apply = False,
    as_json: Json = False,
) -> None:
    """Give back the credits, or the debt, that deleting the customer took."""
    user_id, by = checked_id(user), operator_of(operator, reason if apply else "a preview")
    changes = with_app(
        lambda app: customer_admin.reopen(app.database, app.clock, user_id, by, apply=apply), writes=apply
    )
    _finish(changes, apply, as_json)


@customers.command()
def merge(
    user: Annotated[str, typer.Argument(help="The customer whose wallet moves.")],
    into: Annotated[str, typer.Option("--into", help="The customer that survives.")],
    reason: Why = "",
    operator: OperatorName = None,
    apply: Apply = False,
    as_json: Json = False,
) -> None:
    """Move a whole wallet to another customer, after a merge in Chargebee that paidup could not tell."""
    user_id, into = checked_id(user), checked_id(into)
    by = operator_of(operator, reason if apply else "a preview")
    changes = with_app(
        lambda app: customer_admin.merge(
            app.database, app.chargebee, app.clock, user_id, into, by, apply=apply
        ),
        writes=apply,
    )
    _finish(changes, apply, as_json)


def _finish(changes: list[WalletChange], applied: bool, as_json: bool) -> None:
    if as_json:
        print_json({"applied": applied, "wallets": changes})
    else:
        for it in changes:
            print(printable(f"user {it.user_id}: balance {it.balance_before:,} -> {it.balance_after:,}"))
        print("Done." if applied else "Nothing was changed. To do it, add --apply and --reason.")
    raise typer.Exit(ALL_WELL if applied else LEFT_TO_LOOK_AT)
