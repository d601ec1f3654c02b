import pytest

from paidup.doctor.events import check_events
from paidup.doctor.settings import check_settings, read
from tests.support.events import HUSH, OTHER_SECRET, SECRET

# The doctor only reads these. Nothing is sent to them.
URL, PLAIN = f"https://app.example.com/{HUSH}", f"http://app.example.com/{HUSH}"


@pytest.fixture
def checked(providers_only, monkeypatch):
    def check(**variables):
        servers = {"PAIDUP_DATABASE_URL": "postgresql://", "PAIDUP_REDIS_URL": "redis://"}
        for name, value in (
            providers_only | servers | {f"PAIDUP_{n}": v for n, v in variables.items()}
        ).items():
            monkeypatch.setenv(name, value)
        results = [check_settings(configuration := read()), *check_events(configuration)]
        assert HUSH not in repr(results) and SECRET not in repr(results)
        return results

    return check


async def test_each_mistake_is_named_and_no_secret_is_shown(checked):
    good = {"EVENT_URLS": URL, "EVENT_SECRET": SECRET, "ALERT_URL": URL, "CONSOLE_URL": "https://p.example"}
    assert [(it.name, it.verdict) for it in checked()] == [("settings", "ok")]
    assert [it.verdict for it in checked(**good)] == ["ok"] * 3
    for name, value, words in (
        ("EVENT_SECRET", "", "is not set, but PAIDUP_EVENT_URLS is"),
        ("EVENT_SECRET", HUSH * 5, "must be whsec_"),
        ("EVENT_SECRET", "whsec_c2hvcnQ=", "at least 24 bytes"),
        ("EVENT_SECRET", "whsec_" + "A" * 41, "must be whsec_"),
        ("EVENT_URLS", f"{URL},app.example.com/{HUSH}", "must be a URL"),
        ("EVENT_URLS", f"{URL} {URL}", "no spaces"),
        ("EVENT_URLS", f"https://a..example/{HUSH}", "valid host"),
        ("EVENT_URLS", ",".join([URL] * 11), "at most 10"),
        ("ALERT_URL", f"https://{HUSH}:port/", "valid host and port"),
        ("CONSOLE_URL", f"https://on-call:{HUSH}@p.example", "where a browser finds the console"),
    ):
        settings, *others = checked(**good | {name: value})
        [problem] = settings.details
        assert problem.startswith(f"PAIDUP_{name}: ") and words in problem
        assert sorted(it.verdict for it in others) == ["ok", "skipped"]
    for name, value, words in (
        ("EVENT_URLS", PLAIN, "unencrypted"),
        ("EVENT_URLS", "", "no receiver"),
        ("EVENT_SECRET", f"{SECRET},{OTHER_SECRET}", "2 secrets"),
        ("ALERT_URL", PLAIN, "unencrypted"),
        ("CONSOLE_URL", "", "no link"),
    ):
        [note] = [it for it in checked(**good | {name: value}) if it.verdict != "ok"]
        assert note.verdict == "note" and words in note.saw
    assert checked(**good | {"EVENT_URLS": "http://app.railway.internal:3000/hooks"})[1].verdict == "ok"


async def test_the_doctor_runs_these_checks(doctor):
    assert (await doctor(EVENT_SECRET=SECRET))["events"].verdict == "note"
