"""Which tests get the marker `long`, besides those that carry it themselves."""

from collections import defaultdict
from fnmatch import fnmatchcase

# Patterns of test ids, from `tests/` on. KEPT_QUICK names the exceptions to LONG.
KEPT_QUICK = (
    "simulation/simulating/test_simulation.py::*",
    "simulation/crashing/*::test_a_stop_just_after_*[[]purchase]",
    "simulation/crashing/*::test_only_what_writes_*",
    "simulation/test_any_order.py::*[[]0]",
    "simulation/test_reconciling.py::*[[]0]",
    "lifecycle/test_renewing_after_a_merge.py::test_a_moved_subscription_*",
    "e2e/test_replicas.py::test_webhook_poller_and_calls_race_*",
    "e2e/test_replicas.py::test_sigterm_*",
    "e2e/test_demo.py::test_the_demo_notices_*",
    "test_worked_examples.py::*",
    "doctor/test_probe.py::test_a_live_address_*",
    "doctor/test_probe.py::test_the_usual_*",
    "e2e/test_benchmarks.py::test_a_sender_*",
    "e2e/test_benchmarks.py::test_the_sides_*",
    "e2e/test_benchmarks.py::test_percentiles_*",
    "e2e/test_examples.py::test_the_lock_file_*",
)
LONG = (
    # Simulations, chaos and crash points
    "simulation/simulating/*",
    "simulation/chaos/*",
    "simulation/crashing/*",
    "simulation/test_any_order.py::*",
    "simulation/test_reconciling.py::*",
    "simulation/auditing/*",
    "reconciliation/test_planted_gaps.py::*",
    # Stories that combine several changes, or last for months
    "lifecycle/test_combined_stories.py::*",
    "lifecycle/test_coming_back.py::*",
    "lifecycle/test_renewing_after_a_merge.py::*",
    "lifecycle/test_staff_changes.py::*",
    "events/test_types.py::test_a_subscription_is_followed_*",
    "events/test_types.py::test_a_renewal_is_past_due_once_*",
    "reconciliation/test_restored_backup.py::*",
    "doctor/test_probe.py::*",
    "reconciliation/test_way_back.py::*",
    "admin/test_erasure_stories.py::*",
    "reports/test_bridge_stories.py::*",
    "reports/test_bridge.py::test_a_closed_month_*",
    "checkout/test_safe_defaults.py::test_forty_buyers_*",
    # Drills, benchmarks, examples and the browser, with real processes
    "e2e/*",
    "console/test_browser.py::*",
    "console/test_every_page.py::*",
    "console/test_figures.py::*_from_*_finding*",
    "console/test_figures.py::*_button*",
    "console/test_search.py::test_the_customer_page_*",
    "cli/test_output.py::test_a_large_report_*",
    # Fuzzing through the whole service
    "fuzzing/test_damaged_traffic.py::*_hold_anything",
    "console/test_pages.py::test_bad_input_gets_a_reason_on_every_page_*",
    # Generated input, by the hundred
    "fuzzing/test_damaged_records.py::test_any_damage[[]*",
    "fuzzing/test_damaged_files.py::test_any_*",
    # Servers that are killed or frozen, and timeouts that have to run out
    "devtools/test_servers.py::test_nothing_is_left_*",
    "api/test_calls.py::test_without_postgres_*[[]freeze*",
    "api/test_health.py::test_a_server_that_hangs_*",
    "payments/test_outages.py::test_a_long_outage_*",
)
# They install the image's contents, or packages from npm.
LONG_FIXTURES = {"image", "railway_folder"}
_QUICK_CASES = 2


def long_tests(items):
    return [*filter(_is_long, items), *_further_cases(items)]


def _further_cases(items):
    """Of a test that takes a replica through many cases, two stay quick. Lost replies come first."""
    cases = defaultdict(list)
    for item in items:
        if "make_world" in item.fixturenames and not _is_kept_quick(item):
            cases[item.function].append(item)
    for each in cases.values():
        yield from sorted(each, key=lambda item: "lost_reply" not in item.name)[_QUICK_CASES:]


def _is_kept_quick(item):
    return any(fnmatchcase(item.nodeid.removeprefix("tests/"), pattern) for pattern in KEPT_QUICK)


def _is_long(item):
    if _is_kept_quick(item):
        return False
    name = item.nodeid.removeprefix("tests/")
    return any(fnmatchcase(name, pattern) for pattern in LONG) or bool(LONG_FIXTURES & {*item.fixturenames})
