SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- The card that a user has chosen. Primer's own flag cannot tell a choice from the first card saved.
CREATE TABLE default_payment_methods (
    user_id text PRIMARY KEY,
    -- The id that the API shows: a digest, which cannot be charged.
    method_id text NOT NULL,
    chosen_at timestamptz NOT NULL
);

-- Each step of adding a card: a session that was opened, or a token that was sent to be saved.
CREATE TABLE card_setups (
    user_id text NOT NULL,
    step text NOT NULL CHECK (step IN ('session', 'save')),
    -- The caller's idempotency key for a session, and the digest of the token for a save.
    request text NOT NULL,
    -- The session's client token, or the saved method's id. Null until Primer has given it.
    result text,
    created_at timestamptz NOT NULL,
    PRIMARY KEY (user_id, step, request)
);
