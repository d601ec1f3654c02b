"""The jobs of this package."""

from paidup.jobs.store import Kind, Queue

ADVANCE_PAYMENT = Kind("advance_payment", Queue.PAYMENTS)
COLLECT_INVOICE = Kind("collect_invoice", Queue.PAYMENTS)
ACTIVATE_SUBSCRIPTION = Kind("activate_subscription", Queue.PAYMENTS)
CLOSE_CHECKOUT = Kind("close_checkout", Queue.PAYMENTS)
# Only ever a dead letter: a webhook that names no payment.
READ_WEBHOOK = Kind("read_webhook", Queue.PAYMENTS)

SWEEP = Kind("sweep", Queue.BACKGROUND)
WATCHDOG = Kind("watchdog", Queue.BACKGROUND)
SURVEY_PARKED = Kind("survey_parked", Queue.BACKGROUND)
