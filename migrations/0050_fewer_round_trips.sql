SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- A worker claims only what it starts at once, so the claim marks the start.
CREATE OR REPLACE FUNCTION jobs_claim(p_queue text, p_limit bigint, p_now timestamptz, p_until timestamptz)
RETURNS SETOF jobs LANGUAGE plpgsql AS $$
DECLARE
    room bigint;
BEGIN
    -- So that an idle queue locks and writes nothing. The order keeps Postgres to the index: with a
    -- backlog in any queue it would expect an early match, and read the whole table for each idle one.
    PERFORM FROM jobs WHERE queue = p_queue AND state = 'waiting' AND run_at <= p_now ORDER BY run_at LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT max_workers INTO room FROM queues WHERE name = p_queue AND NOT paused FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    -- The jobs of one batch share a claim token, and count as one worker.
    SELECT greatest(0, room - count(DISTINCT claim_token)) INTO room
    FROM jobs WHERE queue = p_queue AND state = 'running';
    RETURN QUERY
        UPDATE jobs
        SET state = 'running', claim_token = gen_random_uuid(), claimed_until = p_until, started_at = p_now
        WHERE id = ANY(ARRAY(
            SELECT id FROM jobs WHERE queue = p_queue AND state = 'waiting' AND run_at <= p_now
            ORDER BY run_at LIMIT least(room, p_limit) FOR UPDATE SKIP LOCKED))
        RETURNING jobs.*;
END $$;

-- Undoes a statement of several parts, if the guarded write at p_place has changed no row.
CREATE FUNCTION require_a_row(p_has_one boolean, p_place bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT p_has_one THEN
        RAISE no_data_found USING MESSAGE = 'another writer came first', DETAIL = p_place::text;
    END IF;
    RETURN true;
END $$;

-- Locks wallets in the order given, and returns when each last moved to another, if it ever did.
-- A function, because it must read the moves in a snapshot taken after the locks.
CREATE FUNCTION wallets_lock_and_read_moves(p_user_ids text[])
RETURNS TABLE (moved_user_id text, moved_at timestamptz) LANGUAGE plpgsql AS $$
BEGIN
    -- DO UPDATE locks an existing row even if its condition is false.
    INSERT INTO wallets (user_id) SELECT unnest(p_user_ids)
    ON CONFLICT (user_id) DO UPDATE SET balance = wallets.balance WHERE false;
    RETURN QUERY
        SELECT from_user_id, max(created_at) FROM wallet_transfers
        WHERE from_user_id = ANY(p_user_ids) GROUP BY 1;
END $$;
