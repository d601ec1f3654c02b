SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- checkout

-- Under calendar billing, its plan's first term is to be whole.
ALTER TABLE checkouts ADD COLUMN aligns_later boolean NOT NULL DEFAULT false;
-- The copy of the catalog lacks the key for_sale.
UPDATE jobs SET run_at = least(run_at, now()) WHERE kind = 'copy_catalog' AND state = 'waiting';

-- cutover

-- An old system granted credits until the cut-over. False for a cut-over that an earlier release fixed.
ALTER TABLE poller ADD COLUMN had_an_old_system boolean NOT NULL DEFAULT false;
-- From such a cut-over until an operator says that the opening balances are in.
ALTER TABLE poller ADD COLUMN is_moving_in boolean NOT NULL DEFAULT false;

-- An operator's word on payments that the old system may have credited, though no invoice was paid in time.
CREATE TABLE old_payments (
    payment_id text PRIMARY KEY,
    invoice_id text NOT NULL,
    was_credited boolean NOT NULL,
    decided_at timestamptz NOT NULL
);
CREATE INDEX old_payments_of_invoice ON old_payments (invoice_id);
-- One of those was credited, so it counts as paid at the cut-over.
ALTER TABLE invoices ADD COLUMN was_credited_earlier boolean NOT NULL DEFAULT false;

-- wallet

-- An import that is undone gives up its rows. The ledger keeps both postings.
DROP TRIGGER opening_balances_append_only ON opening_balances;
CREATE TRIGGER opening_balances_never_edited BEFORE UPDATE OR TRUNCATE ON opening_balances
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();
