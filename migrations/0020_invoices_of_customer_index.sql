-- paidup: no-transaction
-- squawk-ignore-file ban-concurrent-index-creation-in-transaction, require-timeout-settings, require-lock-timeout, require-statement-timeout
CREATE INDEX CONCURRENTLY IF NOT EXISTS invoices_of_customer ON invoices (
    (snapshot ->> 'customer_id'), (coalesce((snapshot ->> 'date')::bigint, 0)), (length(id)), id);
