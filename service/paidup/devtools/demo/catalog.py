"""What the demo sells."""

from typing import Any

from paidup.devtools.sandbox import SandboxControl

COUPON = "WELCOME20"
TAX_PERCENT = 20
_EXPIRING = {"credits_expire": "period_end"}
_MONTH_BY_MONTH = _EXPIRING | {"credits_interval": "month"}
# The item price, its name, its price in cents, its metadata, and what else `create_price` needs.
_PRICES: list[tuple[str, str, int, dict[str, Any], dict[str, Any]]] = [
    ("free-USD", "Free", 0, {"credits": 20} | _EXPIRING, {"pricing_model": "flat_fee"}),
    ("starter-USD", "Starter", 1000, {"credits": 100, "trial_credits": 30}, {"trial_days": 14}),
    ("pro-USD", "Pro", 2500, {"credits": 300}, {}),
    ("pro-annual-USD", "Pro annual", 25_000, {"credits": 300} | _MONTH_BY_MONTH, {"period_unit": "year"}),
    ("boost-USD", "Boost", 400, {"credits": 50}, {"item_type": "addon"}),
    ("topup-USD", "Small pack", 1000, {"credits": 100}, {"item_type": "charge"}),
    ("bulk-USD", "Large pack", 4000, {"credits": 500, "credits_expire": 365}, {"item_type": "charge"}),
]


async def stock(control: SandboxControl) -> None:
    for price_id, name, cents, metadata, more in _PRICES:
        await control.create_price(price_id, cents, metadata=metadata, **more)
        await control.patch("item_price", price_id, {"external_name": name})
    await control.create_coupon(COUPON, percent=20, duration="one_time")
