SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

ALTER TABLE wallets
    -- What open holds have set aside. It is in neither the balance nor the lots' remainders.
    ADD COLUMN held bigint NOT NULL DEFAULT 0,
    ADD COLUMN open_holds bigint NOT NULL DEFAULT 0,
    -- No open hold expires before this.
    ADD COLUMN next_hold_expiry_at timestamptz;

ALTER TABLE ledger_entries
    -- The caller's label for a spend or a hold. A capture and a reversal inherit it.
    ADD COLUMN feature text,
    -- The hold that a release or a capture's spend ended.
    ADD COLUMN hold_id bigint;

-- How each hold stands. Its credits and lots are in its ledger entry. A row changes under its wallet's lock.
CREATE TABLE holds (
    -- Its ledger entry.
    id bigint PRIMARY KEY,
    -- The wallet that it is in, and those that it was in before a merge.
    user_id text NOT NULL,
    former_user_ids text[] NOT NULL DEFAULT '{}',
    expires_at timestamptz NOT NULL,
    -- open, captured, released, expired, or closed with its wallet.
    state text NOT NULL DEFAULT 'open',
    -- The time of its release's entry.
    ended_at timestamptz,
    -- Its capture's entry, and the balance once any of the rest that was past its expiry had expired.
    spend_id bigint,
    final_balance bigint
);
CREATE INDEX holds_open ON holds (user_id, expires_at) WHERE state = 'open';

-- The reversals that a caller gave a key of their own, which a partial one needs.
CREATE TABLE spend_reversals (
    spend_id bigint NOT NULL,
    reversal_key text NOT NULL,
    credits bigint NOT NULL,
    entry_id bigint NOT NULL,
    PRIMARY KEY (spend_id, reversal_key)
);
CREATE TRIGGER spend_reversals_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON spend_reversals
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

-- Net spend by UTC day, of labelled spends only. The entries' spent_after gives each day's total.
CREATE TABLE feature_usage (
    user_id text NOT NULL,
    day date NOT NULL,
    feature text NOT NULL,
    credits bigint NOT NULL,
    PRIMARY KEY (user_id, day, feature)
) WITH (fillfactor = 80);

-- The caller holds the wallet's lock. A day's 51st feature is not counted, so that a history stays small.
CREATE FUNCTION wallet_count_usage(p_user_id text, p_at timestamptz, p_feature text, p_credits bigint)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off -- Or a plan made while the table was small would read all of it.
AS $$
DECLARE
    p_day date := (p_at AT TIME ZONE 'UTC')::date;
BEGIN
    UPDATE feature_usage SET credits = credits + p_credits
    WHERE user_id = p_user_id AND day = p_day AND feature = p_feature;
    IF NOT FOUND THEN
        INSERT INTO feature_usage (user_id, day, feature, credits)
        SELECT p_user_id, p_day, p_feature, p_credits
        WHERE (SELECT count(*) FROM feature_usage WHERE user_id = p_user_id AND day = p_day) < 50;
    END IF;
END $$;

-- A whole spend, or with p_hold_seconds a hold, in one round trip, so that a busy wallet's row is never locked
-- across the network. Unless the outcome is 'drawn', it has taken nothing. It answers 'too_large' if it would
-- draw on more than p_max_lots lots, and 'holds_due' if the caller must first end the holds that have expired.
CREATE FUNCTION wallet_draw(
    p_user_id text, p_credits bigint, p_key text, p_description text, p_allow_debt boolean, p_feature text,
    p_hold_seconds bigint, p_now timestamptz, p_max_lots bigint,
    OUT outcome text, OUT new_balance bigint, OUT entry_id bigint, OUT held_until timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    entry_kind text := CASE WHEN p_hold_seconds IS NULL THEN 'spend' ELSE 'hold' END;
    wallet wallets;
    earlier record;
    first_lot_id bigint;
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
    SELECT * INTO wallet FROM wallets WHERE user_id = p_user_id FOR NO KEY UPDATE;
    IF wallet.next_expiry_at <= p_now THEN
        wallet := wallet_lock(p_user_id, p_now);
    END IF;
    IF wallet.next_hold_expiry_at <= p_now THEN
        outcome := 'holds_due';
        RETURN;
    END IF;

    SELECT id INTO entry_id FROM ledger_entries
    WHERE user_id = p_user_id AND kind = entry_kind AND idempotency_key = p_key;
    IF FOUND THEN
        SELECT * INTO earlier FROM ledger_entries WHERE id = entry_id;
        new_balance := earlier.balance_after;
        IF (earlier.credits, earlier.description, earlier.feature)
            IS DISTINCT FROM (-p_credits, p_description, p_feature)
        THEN
            outcome := 'key_reused';
        ELSIF entry_kind = 'hold' THEN
            SELECT CASE WHEN state IN ('open', 'captured') THEN 'repeated' ELSE state END, expires_at
            INTO STRICT outcome, held_until FROM holds WHERE id = earlier.id;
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
            outcome := 'repeated';
        END IF;
        RETURN;
    END IF;

    new_balance := coalesce(wallet.balance, 0);
    IF new_balance < p_credits AND NOT p_allow_debt THEN
        outcome := 'too_few';
        RETURN;
    -- A merge or a closure handles all of a wallet's holds in one transaction.
    ELSIF entry_kind = 'hold' AND wallet.open_holds >= 10000 THEN
        outcome := 'too_many_holds';
        RETURN;
    END IF;

    wanted := least(p_credits, new_balance);
    IF wanted > 0 THEN
        UPDATE lots SET remaining = remaining - wanted
        WHERE remaining >= wanted
          AND id = (SELECT id FROM lots WHERE user_id = p_user_id AND has_credits
                    ORDER BY expires_at, id LIMIT 1)
        RETURNING id INTO first_lot_id;
        IF FOUND THEN -- Most draws, which need no cursor.
            lot_ids := ARRAY[first_lot_id];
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

    -- Worked out here, as an expression in a statement is prepared again on each call.
    wallet.balance := wallet.balance - p_credits;
    wallet.last_entry_at := greatest(wallet.last_entry_at, p_now);
    IF entry_kind = 'spend' THEN
        wallet.spent := wallet.spent + p_credits;
        UPDATE wallets SET balance = wallet.balance, spent = wallet.spent, last_entry_at = wallet.last_entry_at
        WHERE user_id = p_user_id;
    ELSE
        held_until := p_now + p_hold_seconds * interval '1 second';
        UPDATE wallets
        SET balance = wallet.balance, held = held + p_credits, open_holds = open_holds + 1,
            next_hold_expiry_at = least(next_hold_expiry_at, held_until), last_entry_at = wallet.last_entry_at
        WHERE user_id = p_user_id;
    END IF;
    INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, moved_lot_ids,
                                moved_credits, idempotency_key, description, feature, created_at)
    VALUES (p_user_id, entry_kind, -p_credits, wallet.balance, wallet.spent, lot_ids,
            lot_credits, p_key, p_description, p_feature, wallet.last_entry_at)
    RETURNING id INTO entry_id;
    IF entry_kind = 'hold' THEN
        INSERT INTO holds (id, user_id, expires_at) VALUES (entry_id, p_user_id, held_until);
    ELSE
        IF p_feature IS NOT NULL THEN
            PERFORM wallet_count_usage(p_user_id, wallet.last_entry_at, p_feature, p_credits);
        END IF;
        IF wallet.balance + wallet.held < wallet.alert_below THEN
            PERFORM wallet_alert(p_user_id, p_now);
        END IF;
    END IF;
    outcome := 'drawn';
    new_balance := wallet.balance;
END $$;

-- What replicas of the previous release call during a rolling upgrade.
CREATE OR REPLACE FUNCTION wallet_spend(
    p_user_id text, p_credits bigint, p_key text, p_description text, p_allow_debt boolean, p_now timestamptz,
    p_max_lots bigint DEFAULT NULL,
    OUT outcome text, OUT new_balance bigint, OUT entry_id bigint
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO outcome, new_balance, entry_id
    FROM wallet_draw(p_user_id, p_credits, p_key, p_description, p_allow_debt, NULL, NULL, p_now, p_max_lots);
    IF outcome = 'holds_due' THEN
        RAISE EXCEPTION 'the wallet has holds that have expired';
    END IF;
END $$;

-- Captures p_credits of an open hold and releases the rest, in one round trip. It handles only the usual case,
-- in which nothing is due to expire, and the rest goes back to one lot that owes nothing. Otherwise it returns nulls
-- and leaves the hold to wallet/holds.py, which handles every case.
CREATE FUNCTION wallet_end_hold(
    p_user_id text, p_hold_id bigint, p_credits bigint, p_now timestamptz,
    OUT new_balance bigint, OUT entry_id bigint
) LANGUAGE plpgsql
SET enable_seqscan = off -- Or a plan made while `holds` was small would read all of it.
AS $$
DECLARE
    wallet wallets;
    hold record;
    rest bigint;
    last int;
    lot_expires_at timestamptz;
    returned bigint[] := '{}';
    moved bigint;
BEGIN
    SELECT * INTO wallet FROM wallets WHERE user_id = p_user_id FOR NO KEY UPDATE;
    SELECT -credits AS credits, moved_lot_ids AS lot_ids, moved_credits AS moves, description, feature
    INTO hold FROM holds JOIN ledger_entries USING (id)
    WHERE id = p_hold_id AND holds.user_id = p_user_id AND ended_at IS NULL;
    rest := hold.credits - p_credits;
    last := cardinality(hold.lot_ids);
    IF NOT FOUND OR rest NOT BETWEEN 0 AND -hold.moves[last]
        OR wallet.balance < 0 OR least(wallet.next_expiry_at, wallet.next_hold_expiry_at) <= p_now
    THEN
        RETURN;
    END IF;
    IF rest > 0 THEN
        UPDATE lots SET remaining = remaining + rest
        WHERE id = hold.lot_ids[last] AND coalesce(expires_at > p_now, true)
          AND (takings = '[]' OR NOT jsonb_path_exists(
                  takings, '$[*] ? (!(@.lot_id == $own))', jsonb_build_object('own', id)))
        RETURNING expires_at INTO lot_expires_at;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;

    wallet.balance := wallet.balance + rest;
    wallet.held := wallet.held - hold.credits;
    wallet.spent := wallet.spent + p_credits;
    wallet.last_entry_at := greatest(wallet.last_entry_at, p_now);
    UPDATE wallets
    SET balance = wallet.balance, held = wallet.held, spent = wallet.spent, open_holds = open_holds - 1,
        next_hold_expiry_at = CASE WHEN open_holds > 1 THEN next_hold_expiry_at END,
        next_expiry_at = least(next_expiry_at, lot_expires_at), last_entry_at = wallet.last_entry_at
    WHERE user_id = p_user_id;
    new_balance := wallet.balance;

    FOREACH moved IN ARRAY hold.moves LOOP
        returned := array_append(returned, -moved);
    END LOOP;
    hold.moves[last] := hold.moves[last] + rest;
    last := last - (hold.moves[last] = 0)::int;
    -- One statement, as starting one costs more than a row does.
    WITH posted AS (
        INSERT INTO ledger_entries (user_id, hold_id, created_at, kind, credits, balance_after, spent_after,
                                    moved_lot_ids, moved_credits, description, feature)
        SELECT p_user_id, p_hold_id, wallet.last_entry_at, * FROM (VALUES
            ('release', hold.credits, wallet.balance + p_credits, wallet.spent - p_credits, hold.lot_ids,
             returned, CASE WHEN p_credits > 0 THEN 'Hold captured' ELSE 'Hold released' END, NULL),
            ('spend', -p_credits, wallet.balance, wallet.spent, hold.lot_ids[:last],
             hold.moves[:last], hold.description, hold.feature)) AS entry (kind, credits)
        WHERE credits <> 0
        RETURNING id, kind)
    UPDATE holds
    SET state = CASE WHEN p_credits > 0 THEN 'captured' ELSE 'released' END, ended_at = wallet.last_entry_at,
        spend_id = (SELECT id FROM posted WHERE kind = 'spend'), final_balance = new_balance
    WHERE id = p_hold_id
    RETURNING spend_id INTO entry_id;
    IF p_credits > 0 AND hold.feature IS NOT NULL THEN
        PERFORM wallet_count_usage(p_user_id, wallet.last_entry_at, hold.feature, p_credits);
    END IF;
    IF p_credits > 0 AND wallet.balance + wallet.held < wallet.alert_below THEN
        PERFORM wallet_alert(p_user_id, p_now);
    END IF;
END $$;
