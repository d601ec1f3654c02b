SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- What the wallet's own user reads of a goodwill grant, whose description is staff's reason.
ALTER TABLE ledger_entries ADD COLUMN user_description text;

-- squawk-ignore ban-drop-function
DROP FUNCTION wallet_spend;

-- A whole spend in one round trip, so that a busy wallet's row is never locked across the network.
-- One that would draw on more than p_max_lots lots spends nothing, and answers 'too_large'.
CREATE FUNCTION wallet_spend(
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
    outcome := 'spent';
    new_balance := wallet.balance;
END $$;
