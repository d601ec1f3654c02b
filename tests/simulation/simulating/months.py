"""Every month's report explains all its money, and starts from Chargebee's own figures."""

from datetime import UTC, datetime

from dateutil.relativedelta import relativedelta

from paidup.devtools.sandbox import SandboxControl
from paidup.infra.clock import Clock
from paidup.reports.bridge import UNEXPLAINED
from paidup.reports.revenue import monthly_report
from tests.simulation.auditing.report import Complaint
from tests.support.months import Rows, chargebees_figures, reported_figures
from tests.support.world import database_settings


class StoppedClock(Clock):
    def __init__(self, seconds):
        self._now = datetime.fromtimestamp(seconds, UTC)

    def now(self):
        return self._now


async def check_months(database_url, sandbox_url):
    async with SandboxControl(sandbox_url) as control:
        invoices, notes = await control.books("invoice"), await control.books("credit_note")
        clock = StoppedClock(await control.now())
    first = datetime.fromtimestamp(min([clock.now().timestamp(), *(it["date"] for it in invoices)]), UTC)
    start, complaints = datetime(first.year, first.month, 1, tzinfo=UTC), []
    while start <= clock.now():
        rows = Rows()
        report = await monthly_report(database_settings(database_url), clock, start, rows)
        complaints += [Complaint("month_unexplained", None, report.month, it) for it in report.problems]
        for row in rows.by_invoice.values():
            if any(step in row.steps for step in UNEXPLAINED):
                steps = ", ".join(f"{step} {it.total} (tax {it.tax})" for step, it in row.steps.items())
                complaints.append(Complaint("month_unexplained", row.customer_id, row.invoice_id, steps))
        ours, theirs = reported_figures(report), chargebees_figures(invoices, notes, start)
        if ours != theirs:
            complaints.append(Complaint("month_differs", None, report.month, f"{ours}, not {theirs}"))
            complaints += _invoices_that_differ(rows, invoices, start)
        start += relativedelta(months=1)
    return complaints


def _invoices_that_differ(rows, invoices, start):
    """Naming their customers puts those histories in the failure's story."""
    for invoice in invoices:
        row = rows.by_invoice.get(invoice["id"])
        ours = row.steps["invoiced"].total if row and "invoiced" in row.steps else 0
        theirs = chargebees_figures([invoice], [], start).get(("invoiced", invoice["currency_code"]), 0)
        if ours != theirs:
            yield Complaint("month_differs", invoice["customer_id"], invoice["id"], f"{ours}, not {theirs}")
