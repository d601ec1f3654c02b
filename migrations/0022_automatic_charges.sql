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

-- The next two differ from their earlier versions only in calling wallet_alert.

CREATE OR REPLACE FUNCTION wallet_lock(p_user_id text, p_now timestamptz)
RETURNS wallets LANGUAGE plpgsql AS $$
DECLARE
    wallet wallets;
    lot record;
BEGIN
    SELECT * INTO wallet FROM wallets WHERE user_id = p_user_id FOR NO KEY UPDATE;
    IF wallet.next_expiry_at <= p_now THEN
        wallet.last_entry_at := greatest(wallet.last_entry_at, p_now);
        FOR lot IN
            SELECT id, remaining FROM lots
            WHERE user_id = p_user_id AND has_credits AND expires_at <= p_now
            ORDER BY expires_at, id
        LOOP
            wallet.balance := wallet.balance - lot.remaining;
            UPDATE lots SET expired = expired + remaining, remaining = 0 WHERE id = lot.id;
            INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, lot_id,
                                        moved_lot_ids, moved_credits, description, created_at)
            VALUES (p_user_id, 'expiry', -lot.remaining, wallet.balance, wallet.spent, lot.id,
                    ARRAY[lot.id], ARRAY[-lot.remaining], 'Expired unspent', wallet.last_entry_at);
        END LOOP;
        IF FOUND AND wallet.balance < wallet.alert_below THEN
            PERFORM wallet_alert(p_user_id, p_now);
        END IF;
        UPDATE wallets
        SET balance = wallet.balance,
            last_entry_at = wallet.last_entry_at,
            next_expiry_at = (SELECT min(expires_at) FROM lots WHERE user_id = p_user_id AND has_credits)
        WHERE user_id = p_user_id
        RETURNING * INTO wallet;
    END IF;
    RETURN wallet;
END $$;

CREATE OR REPLACE FUNCTION wallet_spend(
    p_user_id text, p_credits bigint, p_key text, p_description text, p_allow_debt boolean, p_now timestamptz,
    p_max_lots bigint DEFAULT NULL,
    OUT outcome text, OUT new_balance bigint, OUT entry_id bigint
) LANGUAGE plpgsql AS $$
DECLARE
    wallet wallets;
    earlier record;
    first_lot record;
    -- A cursor is planned to start fast, so it reads no more lots than are drawn on.
    in_spending_order NO SCROLL CURSOR FOR
        SELECT id, remaining FROM lots WHERE user_id = p_user_id AND has_credits ORDER BY expires_at, id;
    wanted bigint;
    lot_ids bigint[] := '{}';
    lot_credits bigint[] := '{}';
BEGIN
    IF p_allow_debt THEN
        INSERT INTO wallets (user_id) VALUES (p_user_id) ON CONFLICT DO NOTHING;
    END IF;
    wallet := wallet_lock(p_user_id, p_now);

    SELECT id, credits, description, balance_after INTO earlier FROM ledger_entries
    WHERE user_id = p_user_id AND kind = 'spend' AND idempotency_key = p_key;
    IF FOUND THEN
        new_balance := earlier.balance_after;
        entry_id := earlier.id;
        IF earlier.credits <> -p_credits OR earlier.description <> p_description THEN
            outcome := 'key_reused';
        -- After a merge, the reversal is in the wallet that this one moved into.
        ELSIF EXISTS (
            WITH RECURSIVE holders (user_id) AS (
                SELECT p_user_id
                UNION SELECT to_user_id FROM wallet_transfers JOIN holders ON from_user_id = holders.user_id)
            SELECT FROM ledger_entries
            WHERE user_id = ANY(ARRAY(SELECT user_id FROM holders))
              AND kind = 'reversal' AND idempotency_key = earlier.id::text
        ) THEN
            outcome := 'reversed';
        ELSE
            outcome := 'spent';
        END IF;
        RETURN;
    END IF;

    new_balance := coalesce(wallet.balance, 0);
    IF new_balance < p_credits AND NOT p_allow_debt THEN
        outcome := 'too_few';
        RETURN;
    END IF;

    wanted := least(p_credits, new_balance);
    IF wanted > 0 THEN
        SELECT id, remaining INTO STRICT first_lot FROM lots
        WHERE user_id = p_user_id AND has_credits ORDER BY expires_at, id LIMIT 1;
        IF first_lot.remaining >= wanted THEN -- Most spends, which need no cursor.
            UPDATE lots SET remaining = remaining - wanted WHERE id = first_lot.id;
            lot_ids := ARRAY[first_lot.id];
            lot_credits := ARRAY[-wanted];
        ELSE
            FOR lot IN in_spending_order LOOP
                IF cardinality(lot_ids) = p_max_lots THEN
                    outcome := 'too_large';
                    EXIT;
                END IF;
                lot_ids := array_append(lot_ids, lot.id);
                lot_credits := array_append(lot_credits, -least(wanted, lot.remaining));
                wanted := wanted - least(wanted, lot.remaining);
                EXIT WHEN wanted = 0;
            END LOOP;
            IF outcome = 'too_large' THEN
                RETURN;
            ELSIF wanted > 0 THEN
                RAISE EXCEPTION 'a wallet''s lots hold less than its balance';
            END IF;
            FOR place IN 1..cardinality(lot_ids) LOOP
                UPDATE lots SET remaining = remaining + lot_credits[place] WHERE id = lot_ids[place];
            END LOOP;
        END IF;
    END IF;

    UPDATE wallets
    SET balance = balance - p_credits, spent = spent + p_credits,
        last_entry_at = greatest(last_entry_at, p_now)
    WHERE user_id = p_user_id
    RETURNING * INTO wallet;
    INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, moved_lot_ids,
                                moved_credits, idempotency_key, description, created_at)
    VALUES (p_user_id, 'spend', -p_credits, wallet.balance, wallet.spent, lot_ids,
            lot_credits, p_key, p_description, wallet.last_entry_at)
    RETURNING id INTO entry_id;
    IF wallet.balance < wallet.alert_below THEN
        PERFORM wallet_alert(p_user_id, p_now);
    END IF;
    outcome := 'spent';
    new_balance := wallet.balance;
END $$;
