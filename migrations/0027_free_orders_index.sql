-- paidup: no-transaction
-- squawk-ignore-file ban-concurrent-index-creation-in-transaction, require-timeout-settings, require-lock-timeout, require-statement-timeout
CREATE INDEX CONCURRENTLY IF NOT EXISTS checkouts_free_and_unfulfilled ON checkouts (id)
WHERE amount = 0 AND invoice_id IS NULL AND fulfilled_at IS NULL AND refusal IS NULL;
