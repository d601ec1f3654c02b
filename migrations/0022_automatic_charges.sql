SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- A charge can now be a checkout's. Its invoice_id is then the checkout's id, which is Primer's orderId.
ALTER TABLE charges ADD COLUMN payment_type text NOT NULL DEFAULT 'SUBSCRIPTION';

-- An automatic top-up made it, and not a call.
ALTER TABLE checkouts ADD COLUMN is_automatic boolean NOT NULL DEFAULT false;

CREATE TABLE auto_top_ups (
    user_id text PRIMARY KEY,
    item_price_id text NOT NULL,
    threshold bigint NOT NULL,
    max_per_month bigint NOT NULL,
    -- What the user agreed to: the list price, and the credits for it.
    price bigint NOT NULL,
    currency text NOT NULL,
    credits bigint NOT NULL,
    set_at timestamptz NOT NULL,
    -- How many disputes the user had by then. One more pauses it.
    known_disputes bigint NOT NULL,
    -- The last decision, and the purchases in its month.
    state text NOT NULL,
    reason text NOT NULL,
    next_at timestamptz,
    bought bigint NOT NULL,
    looked_at timestamptz NOT NULL
);
CREATE INDEX auto_top_ups_due ON auto_top_ups (next_at) WHERE next_at IS NOT NULL;

-- So that a late repeat of SetAutoTopUp does not undo a later call.
CREATE TABLE auto_top_up_requests (
    user_id text NOT NULL,
    idempotency_key text NOT NULL,
    request text NOT NULL,
    PRIMARY KEY (user_id, idempotency_key)
);

-- A spend or an expiry that leaves the balance below this enqueues the user's automatic top-up.
ALTER TABLE wallets ADD COLUMN alert_below bigint;

-- It fires once, so that a burst of spends writes one job. That job sets the level again.
CREATE FUNCTION wallet_alert(p_user_id text, p_now timestamptz) RETURNS void LANGUAGE sql AS $$
    UPDATE wallets SET alert_below = NULL WHERE user_id = p_user_id;
    INSERT INTO jobs (queue, kind, subject, user_id, run_at, created_at)
    VALUES ('renewals', 'auto_top_up', p_user_id, p_user_id, p_now, p_now)
    ON CONFLICT (kind, subject) WHERE state IN ('waiting', 'running') DO UPDATE
    SET run_at = CASE WHEN jobs.attempts > 0 THEN jobs.run_at ELSE least(jobs.run_at, excluded.run_at) END,
        revision = jobs.revision + 1, again = jobs.state = 'running';
$$;
