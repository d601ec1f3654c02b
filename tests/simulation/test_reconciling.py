"""Whatever has happened unheard, the totals tie out, and one repair leaves only what needs a person."""

import random
from contextlib import suppress

import pytest

from paidup.devtools.sandbox import SandboxError
from paidup.reconciliation.model import GapKind, GapState
from tests.support.books import assert_wallets_add_up
from tests.support.reconciling import everything_stored, gaps, provider_writes, reconcile


async def a_history(world, chance, user):
    control = world.control
    invoice_id = (await world.checkout(user))[1] if chance.random() < 0.3 else await world.invoice(user)
    payments = []

    async def pay():
        amount = chance.choice([1000, 1000, 1000, 400, 600, 1500])
        status = chance.choice(["SETTLED"] * 5 + ["DECLINED", "PENDING"])
        payments.append(await world.pay(invoice_id, amount, user, status=status))

    await pay()
    moves = [
        pay,
        lambda: control.refund_payment(chance.choice(payments), chance.choice([None, 300])),
        lambda: control.send_dispute(chance.choice(payments), status=chance.choice(["OPEN", "LOST", "WON"])),
        lambda: world.refund_in_chargebee(invoice_id, chance.choice([300, 1000])),
        lambda: world.pay_by_transfer(invoice_id),
        lambda: world.pay_by_transfer(
            invoice_id, payment_method="other", reference_number=chance.choice(payments)
        ),
        lambda: world.staff(f"/invoices/{invoice_id}/{chance.choice(['void', 'write_off'])}"),
        lambda: world.remove_payment(invoice_id),
        *[world.poll] * 3,
    ]
    for _ in range(chance.randint(0, 5)):
        is_from_before = chance.random() < 0.5
        await control.configure(
            drop_events=is_from_before, webhook_mode="drop" if is_from_before else "deliver"
        )
        with suppress(SandboxError, IndexError):  # Not every move is possible in every state.
            await chance.choice(moves)()
        await control.flush_webhooks()


@pytest.mark.parametrize("seed", range(4))
async def test_any_history_is_explained_and_repaired_at_once(world, seed):
    chance = random.Random(seed)
    for number in range(20):
        await a_history(world, chance, f"user-{number}")

    preview = await reconcile(world, deep=True)
    assert [gap for gap in preview.gaps if gap.kind is GapKind.UNEXPLAINED] == []
    applied = await reconcile(world, deep=True, apply=True)
    assert [gap for gap in applied.gaps if gap.state is GapState.REPAIRABLE] == []

    stored = await everything_stored(world)
    await world.control.clear_requests()
    again = await reconcile(world, deep=True, apply=True)
    assert gaps(again, "kind", "subject") == sorted(gap.key for gap in applied.gaps if gap.remains)
    assert (await everything_stored(world), await provider_writes(world)) == (stored, [])
    await assert_wallets_add_up(world.database)
