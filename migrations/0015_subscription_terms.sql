SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- Where each term last ended. News of a moved end can come after the snapshot of a later term.
CREATE TABLE subscription_terms (
    subscription_id text NOT NULL,
    -- Both in Chargebee's seconds.
    starts_at bigint NOT NULL,
    ends_at bigint NOT NULL,
    -- Of the snapshot that said so.
    version bigint NOT NULL,
    PRIMARY KEY (subscription_id, starts_at)
);
