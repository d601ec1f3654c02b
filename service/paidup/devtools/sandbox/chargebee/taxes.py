"""One tax, added on top of each line and rounded there."""

from paidup.devtools.sandbox.chargebee.lines import prorate
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

NAME = "Tax"
WHOLE = 1_000_000  # A hundred percent. Rates have up to four decimals.


def with_tax(site: Site, customer_id: str | None, lines: list[Json]) -> list[Json]:
    """Without a country, a customer is not taxed, and no error says so."""
    account, customer = site.accounts.get(customer_id or ""), site.find("customer", customer_id) or {}
    rate = (
        site.switches.tax_percent if account is None or account.tax_percent is None else account.tax_percent
    )
    if not (rate and customer.get("billing_address", {}).get("country")):
        reason = "region_non_taxable" if rate or site.switches.tax_percent else "tax_not_configured"
        return [line | {"tax_exempt_reason": reason} for line in lines]
    return [
        line | {"is_taxed": True, "tax_rate": rate, "tax_amount": _tax_on(line["amount"], rate)}
        for line in lines
    ]


def gross(line: Json) -> int:
    """The line's amount, with tax at the line's rate."""
    amount: int = line.get("amount", 0)
    return amount + _tax_on(amount, line.get("tax_rate", 0))


def split(line: Json, total: int) -> Json:
    """The amount and the tax that make up `total` at the line's rate."""
    if not line.get("tax_rate"):
        return {"amount": total}
    amount = prorate(total, WHOLE, WHOLE + _parts(line["tax_rate"]))
    return {"amount": amount, "tax_amount": total - amount}


def totals(lines: list[Json]) -> Json:
    """The fields that invoices, credit notes and estimates work out from their lines."""
    taxed = [line for line in lines if line.get("tax_rate")]
    sub_total, tax = sum(line["amount"] for line in lines), sum(line["tax_amount"] for line in taxed)
    fields: Json = {"price_type": "tax_exclusive", "sub_total": sub_total, "total": sub_total + tax}
    if taxed:
        fields["taxes"] = [{"object": "tax", "name": NAME, "amount": tax}]
        fields["line_item_taxes"] = [
            {
                "object": "line_item_tax",
                "line_item_id": line["id"],
                "tax_name": NAME,
                "tax_rate": line["tax_rate"],
                "taxable_amount": line["amount"],
                "tax_amount": line["tax_amount"],
            }
            for line in taxed
        ]
    return fields


def _tax_on(amount: int, rate: float) -> int:
    return prorate(amount, _parts(rate), WHOLE)


def _parts(rate: float) -> int:
    return round(rate * WHOLE / 100)
