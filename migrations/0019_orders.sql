SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

ALTER TABLE checkouts
    -- What was asked for, and what was promised. Null for one item price at the amount in `amount`.
    ADD COLUMN request json,
    ADD COLUMN quote json,
    -- The subscription that it changes.
    ADD COLUMN subscription_id text,
    -- A trial or a scheduled change is fulfilled without an invoice.
    ADD COLUMN fulfilled_at timestamptz,
    -- Why an order that costs nothing was given up.
    ADD COLUMN refusal text,
    -- squawk-ignore ban-drop-constraint
    DROP CONSTRAINT checkouts_kind_check,
    ADD CONSTRAINT checkouts_kind CHECK (kind IN ('plan', 'top_up', 'invoice', 'change')) NOT VALID;

ALTER TABLE subscriptions ADD COLUMN had_trial boolean NOT NULL DEFAULT false;
UPDATE subscriptions SET had_trial = true WHERE status = 'in_trial';

-- What a subscription will hold after its scheduled change. Its snapshot says only that it has one.
CREATE TABLE scheduled_changes (
    subscription_id text PRIMARY KEY,
    -- Of the subscription, when this was read.
    version bigint NOT NULL,
    items json NOT NULL
);

-- For the date of a user's next grant.
ALTER TABLE scheduled_grants ADD COLUMN user_id text;
UPDATE scheduled_grants SET user_id = invoices.user_id FROM invoices WHERE invoices.id = invoice_id;
-- squawk-ignore require-concurrent-index-creation
CREATE INDEX scheduled_grants_of_user ON scheduled_grants (user_id, due_at);

-- The mirrored prices lack their trials and pricing models.
UPDATE jobs SET run_at = least(run_at, now()) WHERE kind = 'copy_catalog' AND state = 'waiting';
