"""One tax, added on top of each discounted line and rounded there."""

from paidup.devtools.sandbox.chargebee.billing_info import EU_VAT_FORMATS
from paidup.devtools.sandbox.chargebee.lines import (
    DISCOUNT_FIELDS,
    WHOLE,
    net_amount,
    parts,
    percent_of,
    prorate,
)
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

NAME = "Tax"


def with_tax(site: Site, customer_id: str, lines: list[Json]) -> list[Json]:
    """Without a country, a customer is not taxed, and no error says so."""
    own_rate, customer = site.accounts[customer_id].tax_percent, site.get("customer", customer_id)
    rate = site.switches.tax_percent if own_rate is None else own_rate
    country = customer.get("billing_address", {}).get("country")
    if not (rate and country):
        reason = "region_non_taxable" if rate or site.switches.tax_percent else "tax_not_configured"
        return [line | {"tax_exempt_reason": reason} for line in lines]
    crosses_eu_border = len({country, site.switches.site_country} & EU_VAT_FORMATS.keys()) == 2
    if crosses_eu_border and customer.get("vat_number_status") == "valid":
        return [line | {"tax_exempt_reason": "reverse_charge"} for line in lines]
    return [
        line | {"is_taxed": True, "tax_rate": rate, "tax_amount": percent_of(net_amount(line), rate)}
        for line in lines
    ]


def gross(line: Json) -> int:
    """The line's amount after discounts, with tax at the line's rate."""
    return net_amount(line) + percent_of(net_amount(line), line.get("tax_rate", 0))


def split(line: Json, total: int) -> Json:
    """The amount, the discounts and the tax that make up `total` in the line's proportions."""
    net = prorate(total, WHOLE, WHOLE + parts(line.get("tax_rate", 0)))
    fields = {name: prorate(line[name], net, net_amount(line)) for name in DISCOUNT_FIELDS if line.get(name)}
    fields["amount"] = net + fields.get("discount_amount", 0)
    return fields | ({"tax_amount": total - net} if line.get("tax_rate") else {})


def totals(lines: list[Json]) -> Json:
    """The fields that invoices, credit notes and estimates work out from their lines."""
    taxed = [line for line in lines if line.get("tax_rate")]
    sub_total = sum(line["amount"] - line.get("item_level_discount_amount", 0) for line in lines)
    tax = sum(line["tax_amount"] for line in taxed)
    total = sum(map(net_amount, lines)) + tax
    fields: Json = {"price_type": "tax_exclusive", "sub_total": sub_total, "total": total}
    if taxed:
        fields["taxes"] = [{"object": "tax", "name": NAME, "amount": tax}]
        fields["line_item_taxes"] = [
            {
                "object": "line_item_tax",
                "line_item_id": line["id"],
                "tax_name": NAME,
                "tax_rate": line["tax_rate"],
                "taxable_amount": net_amount(line),
                "tax_amount": line["tax_amount"],
            }
            for line in taxed
        ]
    return fields
