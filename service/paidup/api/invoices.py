"""The RPCs of a user's billing history."""

import structlog

from paidup.api import fields
from paidup.api.messages import of_time
from paidup.api.service import Call, Service
from paidup.providers.chargebee.records import Line
from paidup.reports import invoices
from paidup.reports.invoices import ListedInvoice
from paidup.v1 import billing_pb2 as api


async def list_invoices(
    service: Service, request: api.ListInvoicesRequest, _: Call
) -> api.ListInvoicesResponse:
    user_id = fields.id_of("user_id", request.user_id)
    size = fields.page_size(request.page_size)
    page, token = await invoices.read_page(service.ctx, user_id, size, request.page_token)
    return api.ListInvoicesResponse(invoices=map(_of_invoice, page), next_page_token=token)


async def get_invoice_pdf(
    service: Service, request: api.GetInvoicePdfRequest, call: Call
) -> api.GetInvoicePdfResponse:
    user_id = fields.id_of("user_id", request.user_id)
    invoice_id = fields.id_of("invoice_id", request.invoice_id)
    await invoices.check_is_listed(service.ctx.database, user_id, invoice_id)
    await service.limit_of(call).admit(user_id)
    await service.pdf_limit.admit(user_id)
    with structlog.contextvars.bound_contextvars(user_id=user_id, invoice_id=invoice_id):
        download = await invoices.fetch_pdf(service.ctx, user_id, invoice_id)
    return api.GetInvoicePdfResponse(url=download.download_url, expires_at=of_time(download.valid_till))


def _of_invoice(listed: ListedInvoice) -> api.Invoice:
    invoice = listed.invoice
    return api.Invoice(
        id=invoice.id,
        status=api.InvoiceStatus.Value(f"INVOICE_STATUS_{listed.status.upper()}"),
        date=of_time(invoice.date),
        due_at=of_time(invoice.due_date or invoice.date),
        currency_code=invoice.currency_code,
        total=invoice.total or 0,
        tax=sum(line.tax_amount for line in invoice.line_items),
        amount_due=(invoice.amount_due or 0) if invoice.is_payable else 0,
        amount_refunded=listed.amount_refunded,
        billing_reason=listed.billing_reason,
        subscription_id=invoice.subscription_id or min(invoice.recurring_subscription_ids, default=""),
        lines=[_of_line(line, name) for line, name in listed.lines],
        line_count=len(invoice.line_items),
        credits=listed.credits,
        credits_kept=listed.credits_kept,
        is_payable=listed.unpayable_reason is None,
        unpayable_reason=listed.unpayable_reason or "",
    )


def _of_line(line: Line, name: str) -> api.InvoiceLine:
    quantity = 1 if line.quantity is None else line.quantity
    is_listed = line.is_recurring or line.entity_type == "charge_item_price"
    return api.InvoiceLine(
        item_price_id=(line.entity_id or "") if is_listed else "",
        name=name if is_listed else "",
        quantity=quantity,
        amount=line.unit_amount * quantity if line.amount is None else line.amount,
        period_start=of_time(line.date_from) if line.is_recurring else None,
        period_end=of_time(line.date_to) if line.is_recurring else None,
    )
