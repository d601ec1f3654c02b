"""`paidup backfill`."""

import typer

from paidup.app import App
from paidup.cli.exits import ALL_WELL, LEFT_TO_LOOK_AT
from paidup.cli.options import Apply, Json, OperatorName, Reason, operator_of
from paidup.cli.output import Bars
from paidup.cli.runner import print_json, with_app
from paidup.infra import audit
from paidup.infra.errors import PaidupError
from paidup.invoices import backfill as invoice_backfill
from paidup.invoices.backfill import Copied, ListState
from paidup.providers.budget import background_share
from paidup.providers.chargebee.client import PAGE_SIZE


def backfill(
    apply: Apply = False, as_json: Json = False, reason: Reason = "backfill", operator: OperatorName = None
) -> None:
    by = operator_of(operator, reason)

    async def work(app: App) -> tuple[list[ListState], Copied, str]:
        before = await invoice_backfill.states(app)
        if not apply:
            return before, Copied(problems=await invoice_backfill.left_out(app)), _what_it_would_do(app)
        try:
            with Bars() as bars:
                copied = await invoice_backfill.run(app, bars.advance)
        except PaidupError as error:
            raise PaidupError(f"{error}. What was copied is kept; run it again to carry on.") from None
        after = await invoice_backfill.states(app)
        await audit.record(app.database, by, "backfill", "chargebee", None, before, after, app.clock.now())
        return after, copied, "The rest was copied." if copied.problems else "Everything was copied."

    states, copied, ending = with_app(work, writes=apply, only_mirrors=True)
    if as_json:
        print_json({"applied": apply, "lists": states, "read": copied.counts, "problems": copied.problems})
    else:
        lines = [f"{state.name:<14} {state.mirrored:>9,} in the mirror  {state.state}" for state in states]
        print(*lines, *(f"Left out: {problem}" for problem in copied.problems), ending, sep="\n")
    is_done = not copied.problems and all(state.state == "copied" for state in states)
    raise typer.Exit(ALL_WELL if is_done else LEFT_TO_LOOK_AT)


def _what_it_would_do(app: App) -> str:
    rows = background_share(app.settings.chargebee_requests_per_minute) * PAGE_SIZE
    return f"Nothing was changed. --apply copies these lists, at up to {rows:,} rows a minute."
