"""A quick seed, and that the simulation can meet every fault and can fail."""

import typing

from paidup.devtools.sandbox.switches import Switches
from paidup.providers.chargebee import forms
from tests.simulation.simulating import failures, mix, weather
from tests.simulation.simulating.site import Site


async def test_a_seed_ends_in_a_clean_audit(database_url, redis_url):
    async with Site(seed=1).opened(database_url, redis_url) as site:
        report = await mix.run(site, payments=80)
        assert report.clean, await failures.describe(site, report, "scripts/simulate --payments 80")
    assert report.payments >= 80
    assert report.recorded >= 60
    assert len(site.met.keys() & weather.MISHAPS) >= 3


async def test_a_failure_names_its_seed_and_tells_the_users_story(database_url, redis_url, monkeypatch):
    right = forms.payment
    monkeypatch.setattr(forms, "payment", lambda _, *more: right("another-payment", *more))
    async with Site(seed=3).opened(database_url, redis_url) as site:
        report = await mix.run(site, payments=3)
        text = await failures.describe(site, report, "its command")
    lost = next(complaint for complaint in report.complaints if complaint.kind == "lost")
    assert text.startswith("Seed 3 failed: its command")
    # Which payment is lost is a race, and it may be a saved card's.
    story, payment_id = text.partition(f"History of {lost.user_id}:")[2], lost.subject.split()[1]
    assert f"pays {payment_id}" in story or f"was charged in {payment_id}" in story


def test_every_switch_of_the_sandbox_is_varied():
    varied = weather.lasting_choices().keys() | weather.PASSING.keys()
    assert typing.get_type_hints(Switches).keys() - weather.WIRING == varied
