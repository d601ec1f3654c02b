SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

CREATE TABLE event_feed (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The first start that could write. What happened earlier is history, and raises no event.
    live_since timestamptz,
    -- The position of the newest event, and of the newest that retention has taken out of the feed.
    head bigint NOT NULL DEFAULT 0,
    expired_through bigint NOT NULL DEFAULT 0,
    -- The mark of the event at expired_through.
    expired_mark bigint NOT NULL DEFAULT 0,
    -- Keeps two installations from deriving the same id.
    salt uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO event_feed DEFAULT VALUES;

-- Events that have been raised, until event_publish moves them to the feed. Writers share no row or key.
CREATE TABLE outbox (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL,
    type text NOT NULL,
    user_id text,
    data json NOT NULL,
    created_at timestamptz NOT NULL,
    -- Of all the events with one key, only the first is published.
    key text
);

-- Never deleted, as the fact that raised a keyed event can be seen again after any time.
CREATE TABLE event_keys (key text PRIMARY KEY);

CREATE TABLE events (
    -- Given after the event's commit, under the feed's lock, so none ever appears behind a reader.
    position bigint PRIMARY KEY,
    -- Random. A page token holds it, as a restored database gives the same positions to other events.
    mark bigint NOT NULL DEFAULT floor(random() * 2 ^ 48),
    id text NOT NULL UNIQUE,
    type text NOT NULL,
    user_id text,
    data json NOT NULL,
    created_at timestamptz NOT NULL,
    published_at timestamptz NOT NULL
);
CREATE INDEX events_of_user ON events (user_id, position);

CREATE TABLE event_receivers (
    -- Its host, and a digest of its URL. The URL can hold a secret, and is stored nowhere.
    name text PRIMARY KEY,
    -- It has a delivery for every event up to this position.
    position bigint NOT NULL,
    -- When a replica last had its URL.
    seen_at timestamptz NOT NULL,
    is_removed boolean NOT NULL DEFAULT false,
    delivered_at timestamptz,
    -- Since when every attempt has failed, and how the last one did.
    failing_since timestamptz,
    last_error text
);

CREATE TABLE event_deliveries (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    position bigint NOT NULL REFERENCES events ON DELETE CASCADE,
    receiver text NOT NULL,
    state text NOT NULL DEFAULT 'waiting',
    attempts bigint NOT NULL DEFAULT 0,
    -- When it is due. An attempt moves this on first, so one that a crash cuts short is made again.
    next_at timestamptz,
    attempted_at timestamptz,
    last_error text,
    CONSTRAINT event_deliveries_one_for_each_receiver UNIQUE (position, receiver),
    CONSTRAINT event_deliveries_state CHECK (state IN ('waiting', 'delivered', 'dead', 'discarded')),
    CONSTRAINT event_deliveries_due_while_waiting CHECK ((state = 'waiting') = (next_at IS NOT NULL))
);
CREATE INDEX event_deliveries_due ON event_deliveries (receiver, next_at, position) WHERE state = 'waiting';
CREATE INDEX event_deliveries_dead ON event_deliveries (receiver, id) WHERE state = 'dead';

CREATE FUNCTION event_time(moment timestamptz) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"');
$$;

-- Raises an event, unless it is history. With a key, its id is the same each time, even after a restore.
CREATE FUNCTION event_raise(
    p_type text, p_user_id text, p_data json, p_now timestamptz,
    p_key text DEFAULT NULL, p_happened_at timestamptz DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('paidup.history', true) = 'on' THEN
        RETURN;
    END IF;
    INSERT INTO outbox (id, type, user_id, data, created_at, key)
    SELECT 'evt_' || left(encode(sha256(convert_to(
               salt::text || coalesce(p_key, gen_random_uuid()::text), 'UTF8')), 'hex'), 32),
           p_type, p_user_id, p_data, p_now, p_key
    FROM event_feed
    WHERE live_since <= coalesce(p_happened_at, live_since)
      AND NOT EXISTS (SELECT FROM event_keys WHERE key = p_key);
END $$;

-- Moves committed events to the feed, and returns how many it took. A function, because it must read the
-- outbox in a snapshot taken after the feed's lock. The outbox is mostly empty, and a plan made for that
-- would read a whole backlog for each event.
CREATE FUNCTION event_publish(p_limit bigint, p_now timestamptz) RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    newest bigint;
    event outbox;
    taken bigint := 0;
BEGIN
    PERFORM FROM outbox ORDER BY number LIMIT 1;
    IF NOT FOUND THEN
        RETURN 0;
    END IF;
    SELECT head INTO newest FROM event_feed FOR NO KEY UPDATE;
    FOR event IN SELECT * FROM outbox ORDER BY number LIMIT p_limit LOOP
        taken := taken + 1;
        DELETE FROM outbox WHERE number = event.number;
        IF event.key IS NOT NULL THEN
            INSERT INTO event_keys VALUES (event.key) ON CONFLICT DO NOTHING;
            CONTINUE WHEN NOT FOUND;
        END IF;
        newest := newest + 1;
        INSERT INTO events (position, id, type, user_id, data, created_at, published_at)
        VALUES (newest, event.id, event.type, event.user_id, event.data, event.created_at, p_now);
    END LOOP;
    UPDATE event_feed SET head = newest WHERE head <> newest;
    RETURN taken;
END $$;

-- Triggers, because a finding is often reported by one statement outside any transaction.
CREATE FUNCTION finding_opened() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM event_raise('finding.opened', NEW.user_id, json_build_object(
        'user_id', NEW.user_id, 'number', NEW.id, 'kind', NEW.kind, 'subject', NEW.subject,
        'invoice_id', NEW.invoice_id, 'payment_id', NEW.payment_id, 'amount', NEW.amount,
        'currency_code', NEW.currency), NEW.last_seen_at);
    RETURN NULL;
END $$;
CREATE TRIGGER findings_opened AFTER INSERT ON findings
    FOR EACH ROW WHEN (NEW.state = 'open') EXECUTE FUNCTION finding_opened();
CREATE TRIGGER findings_reopened AFTER UPDATE OF state ON findings
    FOR EACH ROW WHEN (NEW.state = 'open' AND OLD.state <> 'open') EXECUTE FUNCTION finding_opened();

-- monitoring

-- The problems that the chat has been told of, or is about to be. A row goes when its problem does.
CREATE TABLE alerts (
    source text NOT NULL,
    key text NOT NULL,
    -- Problems with one source and cause share a line of the message.
    cause text NOT NULL,
    example text NOT NULL,
    noticed_at timestamptz NOT NULL,
    is_told boolean NOT NULL DEFAULT false,
    PRIMARY KEY (source, key)
);

CREATE TABLE alert_causes (
    source text NOT NULL,
    cause text NOT NULL,
    told_at timestamptz NOT NULL,
    PRIMARY KEY (source, cause)
);
