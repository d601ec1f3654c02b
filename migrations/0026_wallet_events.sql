SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

CREATE TABLE low_balance (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- PAIDUP_LOW_BALANCE, as the last replica to start had it.
    threshold bigint NOT NULL,
    -- Every wallet's warn_below follows from it.
    is_applied boolean NOT NULL DEFAULT false
);
INSERT INTO low_balance (threshold) VALUES (10);

-- alert_below becomes the higher of these two, so a spend still makes one comparison and nothing else.
ALTER TABLE wallets
    -- A fall of balance + held below this enqueues the user's automatic top-up.
    ADD COLUMN top_up_below bigint,
    -- A fall below this raises balance.low, balance.exhausted or both.
    ADD COLUMN warn_below bigint;
UPDATE wallets SET top_up_below = alert_below WHERE alert_below IS NOT NULL;

-- The warn_below of a wallet that has this much.
CREATE FUNCTION wallet_next_warning(level bigint, threshold bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN level >= greatest(threshold, 1) THEN greatest(threshold, 1) WHEN level >= 1 THEN 1 END;
$$;

-- Raises the events of a locked wallet's fall, unless p_is_quiet, and sets the level of its next one.
CREATE FUNCTION wallet_warn(p_user_id text, p_now timestamptz, p_is_quiet boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    wallet record;
BEGIN
    SELECT balance, held, warn_below, wallet_next_warning(balance + held, threshold) AS next_warning
    INTO wallet FROM wallets, low_balance WHERE user_id = p_user_id;
    IF wallet.balance + wallet.held < wallet.warn_below AND NOT p_is_quiet THEN
        IF wallet.warn_below > 1 THEN
            PERFORM event_raise('balance.low', p_user_id, json_build_object(
                'user_id', p_user_id, 'balance', wallet.balance, 'held', wallet.held,
                'threshold', wallet.warn_below), p_now);
        END IF;
        IF wallet.balance + wallet.held < 1 THEN
            PERFORM event_raise('balance.exhausted', p_user_id, json_build_object(
                'user_id', p_user_id, 'balance', wallet.balance, 'held', wallet.held, 'threshold', 1), p_now);
        END IF;
    END IF;
    IF wallet.next_warning IS DISTINCT FROM wallet.warn_below THEN
        UPDATE wallets
        SET warn_below = wallet.next_warning, alert_below = greatest(wallet.next_warning, top_up_below)
        WHERE user_id = p_user_id;
    END IF;
END $$;

-- Raises the event of each of these ledger entries.
CREATE FUNCTION wallet_announce(p_entry_ids bigint[], p_now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    entry_id bigint;
BEGIN
    FOREACH entry_id IN ARRAY p_entry_ids LOOP
        PERFORM event_raise(
            CASE WHEN kind = 'expiry' THEN 'credits.expired'
                 WHEN credits > 0 THEN 'credits.granted' ELSE 'credits.revoked' END,
            entry.user_id,
            json_build_object(
                'user_id', entry.user_id, 'credits', abs(credits), 'balance', balance_after, 'reason', kind,
                'entry_id', entry.id::text, 'invoice_id', CASE WHEN source_kind = 'invoice' THEN source_id END,
                'payment_id', payment_id, 'expires_at', event_time(expires_at)),
            p_now)
        FROM ledger_entries AS entry LEFT JOIN lots ON lots.id = lot_id
        WHERE entry.id = entry_id;
    END LOOP;
END $$;

-- Called once a locked wallet's row shows it below alert_below. Each level fires once.
CREATE OR REPLACE FUNCTION wallet_alert(p_user_id text, p_now timestamptz) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- So a burst of spends writes one job. That job sets the level again.
    UPDATE wallets SET top_up_below = NULL, alert_below = warn_below
    WHERE user_id = p_user_id AND balance + held < top_up_below;
    IF FOUND THEN
        INSERT INTO jobs (queue, kind, subject, user_id, run_at, created_at)
        VALUES ('renewals', 'auto_top_up', p_user_id, p_user_id, p_now, p_now)
        ON CONFLICT (kind, subject) WHERE state IN ('waiting', 'running') DO UPDATE
        SET run_at = CASE WHEN jobs.attempts > 0 THEN jobs.run_at ELSE least(jobs.run_at, excluded.run_at) END,
            revision = jobs.revision + 1, again = jobs.state = 'running';
    END IF;
    PERFORM wallet_warn(p_user_id, p_now);
END $$;

-- Locks a wallet, posts the expiries that are due, and returns it; all null if there is none.
CREATE OR REPLACE FUNCTION wallet_lock(p_user_id text, p_now timestamptz)
RETURNS wallets LANGUAGE plpgsql AS $$
DECLARE
    wallet wallets;
    lot record;
    entry_id bigint;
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
                    ARRAY[lot.id], ARRAY[-lot.remaining], 'Expired unspent', wallet.last_entry_at)
            RETURNING id INTO entry_id;
            PERFORM wallet_announce(ARRAY[entry_id], p_now);
        END LOOP;
        UPDATE wallets
        SET balance = wallet.balance,
            last_entry_at = wallet.last_entry_at,
            next_expiry_at = (SELECT min(expires_at) FROM lots WHERE user_id = p_user_id AND has_credits)
        WHERE user_id = p_user_id
        RETURNING * INTO wallet;
        IF entry_id IS NOT NULL AND wallet.balance + wallet.held < wallet.alert_below THEN
            PERFORM wallet_alert(p_user_id, p_now);
            SELECT * INTO wallet FROM wallets WHERE user_id = p_user_id;
        END IF;
    END IF;
    RETURN wallet;
END $$;
