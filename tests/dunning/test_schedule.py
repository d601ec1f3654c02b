"""Whatever is declined and however, following the schedule ends, and stays within every limit."""

from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from paidup.dunning.retry_schedule import Attempt, Failure, Method, next_step
from paidup.payments.declines import Bar, Decline

DUE = datetime(2027, 1, 1, tzinfo=UTC)
DECLINES = st.builds(
    Decline, st.just("no"), st.sampled_from([Bar.NOTHING] * 8 + list(Bar)), st.sampled_from([0, 0, 0, 1, 240])
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    cards=st.lists(st.sampled_from("ABC"), min_size=1, max_size=4),
    waits=st.lists(st.sampled_from([timedelta(minutes=5), timedelta(days=2)]), min_size=1, max_size=14),
    invoices=st.integers(1, 3),
    data=st.data(),
)
def test_the_schedule_keeps_every_rule(cards, waits, invoices, data):
    methods = [Method(f"token-{at}", card, DUE - timedelta(days=1)) for at, card in enumerate(cards)]
    failures, now = [], DUE
    while True:
        steps = {
            f"invoice-{n}": next_step(f"invoice-{n}", DUE, None, methods, failures, waits)
            for n in range(invoices)
        }
        due = {invoice_id: step for invoice_id, step in steps.items() if isinstance(step, Attempt)}
        if not due:
            break
        invoice_id = min(due, key=lambda it: due[it].at)
        method, now = due[invoice_id].method, max(now, due[invoice_id].at)

        of_card = [it for it in failures if it.card == method.card]
        own = [it for it in of_card if it.invoice_id == invoice_id]
        assert all(it.decline.bars in (Bar.NOTHING, Bar.INVOICE) for it in of_card)
        assert all(it.decline.bars is Bar.NOTHING for it in own)
        assert all(now >= it.at + timedelta(hours=it.decline.wait_hours) for it in of_card)
        assert sum(it.at > now - timedelta(days=1) for it in of_card) < 10
        assert sum(it.at > now - timedelta(days=30) for it in of_card) < 15
        assert len(own) <= len(waits)
        assert not own or now >= own[-1].at + waits[len(own) - 1]
        failures.append(Failure(invoice_id, method.token, method.card, now, data.draw(DECLINES)))

    for card in set(cards):
        of_card = [it for it in failures if it.card == card]
        if all(it.decline.bars is Bar.NOTHING for it in of_card):
            assert len(of_card) == invoices * (len(waits) + 1)
