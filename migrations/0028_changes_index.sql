-- paidup: no-transaction
-- squawk-ignore-file ban-concurrent-index-creation-in-transaction, require-timeout-settings, require-lock-timeout, require-statement-timeout
CREATE INDEX CONCURRENTLY IF NOT EXISTS checkouts_of_subscription ON checkouts (subscription_id)
WHERE subscription_id IS NOT NULL;
