"""Checks the settings for events and alerts. It sends nothing: `paidup events test` does."""

import ipaddress

from pydantic import SecretStr
from yarl import URL

from paidup.doctor.results import NOTE, OK, Result, skipped
from paidup.doctor.settings import Configuration
from paidup.events.sending import name_of

_TRY = "`paidup events test` sends a test."


def check_events(configuration: Configuration) -> list[Result]:
    """Return no result for what is not set up."""
    return [*_receivers(configuration), *_alerts(configuration)]


def _receivers(configuration: Configuration) -> list[Result]:
    settings, name = configuration.settings, "events"
    if why := configuration.skip_reason("event_urls", "event_secret"):
        return skipped(why, name)
    if not settings.event_urls:
        saw = "There is a secret, but no receiver"
        return [Result(name, NOTE, saw, "Set PAIDUP_EVENT_URLS.")] if settings.event_secret else []
    if exposed := tuple(name_of(url) for url in settings.event_urls if _is_exposed(url)):
        return [Result(name, NOTE, "Events would cross the internet unencrypted", "Use https.", exposed)]
    names = tuple(map(name_of, settings.event_urls))
    if settings.read_only:
        return [Result(name, NOTE, "None is delivered while paidup is read-only", _TRY, names)]
    if len(settings.event_secret) > 1:
        advice = "Remove the old secret once every receiver has the new one."
        return [Result(name, NOTE, f"Signed with {len(settings.event_secret)} secrets", advice, names)]
    return [Result(name, OK, f"Signed, and sent to {', '.join(names)}. {_TRY}")]


def _alerts(configuration: Configuration) -> list[Result]:
    settings, name = configuration.settings, "alerts"
    if why := configuration.skip_reason("alert_url", "console_url"):
        return skipped(why, name)
    if settings.alert_url is None:
        return []
    if _is_exposed(settings.alert_url):
        return [
            Result(name, NOTE, "The chat's secret URL would cross the internet unencrypted", "Use https.")
        ]
    if settings.console_url is None:
        return [Result(name, NOTE, "Messages have no link to the console", "Set PAIDUP_CONSOLE_URL.")]
    return [Result(name, OK, f"Sent to {name_of(settings.alert_url)}. {_TRY}")]


def _is_exposed(url: SecretStr) -> bool:
    """Whether it is plain HTTP, to a host that does not look private."""
    parsed = URL(url.get_secret_value())
    host = parsed.raw_host or ""
    try:
        is_private = not ipaddress.ip_address(host).is_global
    except ValueError:
        is_private = "." not in host or host.endswith((".internal", ".local", ".localhost", ".svc"))
    return parsed.scheme == "http" and not is_private
