SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- What other packages may read of the invoices table, which belongs to `paidup.invoices`.
CREATE VIEW invoice_view AS
SELECT id, user_id, version, snapshot, revision, standing AS credit_status, terms, paid_before_start,
       funded_subscription_ids, unpriced_price_id
FROM invoices;
