"""Settings, and provider behaviour that public documents leave open."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from paidup.devtools.sandbox.wire import Json

MAX_SECONDS = 10 * 366 * 86_400

Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Positive = Annotated[int, Meta(ge=1, le=1_000_000)]
Percent = Annotated[float, Meta(ge=0, le=100)]
NumberPrefix = Annotated[str, Meta(max_length=30)]
Secret = Annotated[str, Meta(min_length=1, max_length=1000)]
WebUrl = Annotated[str, Meta(pattern=r"^https?://[^\s/]+\S*$", max_length=2000)]

DEFAULT_WEBHOOK_SECRET = "sandbox-webhook-secret"


class Switches(msgspec.Struct, forbid_unknown_fields=True):
    # Chargebee: subscriptions
    advance_invoice_on_future: Literal["allow", "conflict", "feature_off"] = "conflict"
    advance_invoice_lines: Literal["one_line", "per_term"] = "one_line"
    invoice_future_on_create: bool = False
    early_start: Literal["keep", "redate", "replace", "second_invoice"] = "keep"
    early_start_event: Literal["started", "changed", "both"] = "started"
    start_date_accepts: Literal["both", "zero", "now"] = "both"
    past_start_date: Literal["start_now", "backdate", "refuse"] = "start_now"
    quantity_change: Literal["replace", "difference"] = "replace"
    cancel_unpaid_advance_invoice: Literal["left_due", "adjusted"] = "left_due"
    default_cancel_credit: Literal["none", "prorate", "full"] = "none"
    default_cancel_receivables: Literal["no_action", "write_off"] = "no_action"
    last_cycle_schedules_cancellation: bool = False
    resuming_moves_activated_at: bool = False
    require_cancel_reason: bool = False
    calendar_billing_day: Annotated[int, Meta(ge=1, le=28)] | None = None
    background_delay_seconds: Seconds = 0

    # Chargebee: invoices and money
    tax_percent: Percent = 0
    invoice_number_prefix: NumberPrefix = ""
    credit_note_number_prefix: NumberPrefix = "cn-"
    multicurrency: bool = False
    estimates_apply_credits: bool = True
    paying_paid_invoice: Literal["conflict", "bad_request", "excess"] = "conflict"
    overpayment: Literal["excess", "refuse"] = "excess"
    unique_reference_numbers: bool = False
    limit_payment_dates: bool = False
    undo_payment: Literal["allow", "refuse_removal", "refuse_deletion"] = "allow"
    over_refund_status: Literal[400, 409] = 400
    require_refund_reason: bool = False
    offline_refund_names_payment: bool = False
    void_with_credit_note: bool = False
    credit_note_line_references: bool = True
    line_items_page_size: Positive | None = None

    # Chargebee: events and lists
    event_delay_seconds: Seconds = 0
    drop_events: bool = False
    shuffle_event_ties: bool = True
    event_retention_days: Positive | None = 90
    partial_payment_event: bool = True
    announce_invoice_before_credits: bool = False
    announce_customer_deletion_in_full: bool = False
    announce_subscription_deletion_in_full: bool = False
    announce_move_in_full: bool = False
    backdating_events: Literal["instead", "both"] = "instead"
    merge_events: Literal["none", "subscriptions", "customers", "all"] = "none"
    chargebee_list_lag_seconds: Seconds = 0
    invoice_payments_lag: bool = True
    time_filters_include_boundary: bool = False

    # Chargebee: transport
    chargebee_requests_per_minute: Positive | None = None
    retry_after_format: Literal["seconds", "date", "absent"] = "seconds"
    finds_escaped_slashes: bool = True
    replay_errors: bool = False
    duplicate_in_flight: Literal["conflict", "wait", "execute"] = "conflict"

    # Primer: webhooks
    webhook_url: WebUrl | None = None
    webhook_secret: Secret = DEFAULT_WEBHOOK_SECRET
    previous_webhook_secret: Secret | None = None
    previous_secret_signs_primary: bool = False
    webhook_mode: Literal["deliver", "duplicate", "hold", "drop"] = "deliver"
    webhook_clock_skew_seconds: Annotated[float, Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)] = 0
    sign_retries_afresh: bool = True
    sign_disputes_with_time: bool = False
    sign_test_ping: bool = False
    dispute_opening_events: Literal["status", "opened", "both"] = "status"

    # Primer: API
    primer_requests_per_minute: Positive | None = None
    primer_not_found_status: Literal[400, 404] = 400
    primer_reused_key_status: Literal[400, 409] = 409
    primer_repeated_key_status: Literal[400, 409] | None = None
    primer_repeated_key_names_payment: bool = True
    primer_checks_first: Literal["key", "token"] = "key"
    primer_key_lifetime_seconds: Seconds | None = None
    primer_list_lag_seconds: Seconds = 0
    primer_list_order: Literal["newest_first", "oldest_first"] = "newest_first"
    primer_list_date: Literal["created", "updated"] = "created"
    primer_last_cursor: Literal["absent", "null"] = "absent"
    session_updates: Literal["apply", "ignore"] = "apply"
    first_payment_token: Literal["vaulted", "single_use"] = "vaulted"
    card_saved_again: Literal["new_token", "same_token"] = "new_token"
    minimum_charge: Annotated[int, Meta(ge=0)] = 0
    too_small_charge: Literal["failed", "refused"] = "failed"
    bank_settlement_seconds: Seconds = 3 * 86_400
    cancel_result: Literal["cancelled", "settles_first", "refused", "unchanged"] = "cancelled"
    capture_status: Literal["SETTLED", "SETTLING"] = "SETTLED"
    refund_status: Literal["SETTLED", "PENDING", "FAILED"] = "SETTLED"
    refund_partially_settled: bool = True
    amount_refunded_counts: Literal["settled", "settled_and_pending", "all"] = "settled"
    refund_moves_date_updated: bool = True
    refund_date_is_stable: bool = True

    def as_json(self) -> Json:
        return msgspec.structs.asdict(self)

    def change(self, changes: Json) -> None:
        """Applies all of the changes, or raises `msgspec.ValidationError` and applies none."""
        checked = msgspec.convert(self.as_json() | changes, Switches)
        for name in changes:
            setattr(self, name, getattr(checked, name))
