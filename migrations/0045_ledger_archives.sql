-- Adds the function behind `paidup migrate --archive-ledger-above`. Until then, the ledger stays one table.
SET LOCAL lock_timeout = '10s';
SET LOCAL statement_timeout = '5min';

-- Renames the ledger's table to ledger_archive_N, and puts an empty one in its place, from which all archives inherit.
-- So a statement on ledger_entries reads every entry and inserts into the new table. No entry is read or moved.
-- Declarative partitions would need a scan to prove a range, and would route every insert.
--
-- A unique index covers one table. Across them, a key is unique because each writer looks for it under the wallet's
-- lock, and no archive gains a key after this commits.
--
-- It returns the archive's name, or null if the table is empty or no larger than p_above_bytes. Spends queue behind
-- its locks, so it raises lock_not_available rather than wait long for one.
CREATE FUNCTION ledger_archive(p_above_bytes bigint) RETURNS text LANGUAGE plpgsql SET lock_timeout = '10s' AS $$
DECLARE
    old pg_class;
    archive text;
    obstacles text;
    next_id bigint;
    rebuilding text[];
    granting text[];
    step text;
BEGIN
    -- This stops no spend, and waits long enough for autovacuum to give way.
    LOCK TABLE ledger_entries IN SHARE UPDATE EXCLUSIVE MODE;
    IF pg_total_relation_size('ledger_entries') <= p_above_bytes OR NOT EXISTS (SELECT FROM ONLY ledger_entries) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO old FROM pg_class WHERE oid = 'ledger_entries'::regclass;
    SELECT 'ledger_archive_' || count(*) + 1 INTO archive FROM pg_inherits WHERE inhparent = old.oid;

    -- These would follow the renamed table, and silently miss new entries.
    SELECT string_agg(DISTINCT pg_describe_object(classid, objid, 0), ', ') INTO obstacles FROM pg_depend
    WHERE refclassid = 'pg_class'::regclass AND refobjid = old.oid AND classid <> 'pg_class'::regclass
      AND (deptype = 'n' OR classid IN ('pg_publication_rel'::regclass, 'pg_policy'::regclass));
    IF obstacles IS NOT NULL THEN
        RAISE EXCEPTION 'drop what depends on ledger_entries, and create it again afterwards: %', obstacles;
    END IF;

    -- Written out before the renaming, so that they name the new table.
    rebuilding := ARRAY[format('ALTER TABLE ledger_entries OWNER TO %s', old.relowner::regrole)]
        || ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index
                 WHERE indrelid = old.oid AND indisvalid AND NOT indisprimary ORDER BY indexrelid)
        || ARRAY(SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = old.oid)
        || pg_get_functiondef(to_regprocedure('erased(ledger_entries)'))
        || format('ALTER FUNCTION erased(ledger_entries) OWNER TO %s', old.relowner::regrole)
        || ARRAY(SELECT format('ALTER TABLE %s NO INHERIT %I, INHERIT ledger_entries', inhrelid::regclass, archive)
                 FROM pg_inherits WHERE inhparent = old.oid);
    granting := ARRAY(SELECT format('GRANT %s TO %s%s', privilege, grantee, grant_option) FROM ledger_grants());

    SET LOCAL lock_timeout = '100ms';
    LOCK TABLE ledger_entries IN ACCESS EXCLUSIVE MODE;
    -- It changes nothing, but locks the sequence, which LOCK cannot.
    ALTER TABLE ledger_entries ALTER id SET NO CYCLE;
    next_id := nextval(pg_get_serial_sequence('ledger_entries', 'id'));
    ALTER TABLE ledger_entries ALTER id DROP IDENTITY;
    DROP FUNCTION erased(ledger_entries);
    FOR step IN
        SELECT format('ALTER INDEX %s RENAME TO %I', indexrelid::regclass,
                      archive || '_' || replace(relname, 'ledger_entries_', ''))
        FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = old.oid
    LOOP
        EXECUTE step;
    END LOOP;
    EXECUTE format('ALTER TABLE ledger_entries RENAME TO %I', archive);

    EXECUTE format('CREATE TABLE ledger_entries (LIKE %I INCLUDING ALL EXCLUDING INDEXES)
                    WITH (vacuum_truncate = false)', archive);
    -- The planner expects a new table to grow, unless it has children. Replicas would keep plans that read all of
    -- it for each spend. Rows that are rolled back leave it enough pages to be worth an index.
    BEGIN
        INSERT INTO ledger_entries (id, user_id, kind, credits, balance_after, spent_after, moved_lot_ids,
                                    moved_credits, description, created_at)
        SELECT 0, '', '', 0, 0, 0, '{}', '{}', repeat(' ', 1800), now() FROM generate_series(1, 400);
        RAISE EXCEPTION 'roll back';
    EXCEPTION WHEN raise_exception THEN
    END;
    EXECUTE format('ALTER TABLE ledger_entries ADD PRIMARY KEY (id),
                    ALTER id ADD GENERATED ALWAYS AS IDENTITY (START WITH %s)', next_id);
    FOREACH step IN ARRAY rebuilding LOOP
        EXECUTE step;
    END LOOP;
    -- Default privileges may have given the new objects to roles that did not have the old ones.
    FOREACH step IN ARRAY ARRAY(SELECT format('REVOKE %s FROM %s', privilege, grantee) FROM ledger_grants()) || granting
    LOOP
        EXECUTE step;
    END LOOP;
    EXECUTE format('ALTER TABLE %I INHERIT ledger_entries', archive);
    EXECUTE format('CREATE TRIGGER ledger_archive_closed BEFORE INSERT ON %I
                    FOR EACH STATEMENT EXECUTE FUNCTION refuse_new_entries()', archive);
    RETURN archive;
END $$;

-- What others than the owner may do with the objects that archiving replaces, in the words of GRANT.
CREATE FUNCTION ledger_grants() RETURNS TABLE (privilege text, grantee text, grant_option text) LANGUAGE sql AS $$
    SELECT privilege_type || target, CASE WHEN given.grantee = 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END,
           CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END
    FROM (
        SELECT ' ON ledger_entries', relacl, relowner FROM pg_class WHERE oid = to_regclass('ledger_entries')
        UNION ALL SELECT format(' (%I) ON ledger_entries', attname), attacl, NULL FROM pg_attribute
                  WHERE attrelid = to_regclass('ledger_entries') AND NOT attisdropped
        UNION ALL SELECT ' ON SEQUENCE ' || oid::regclass, relacl, relowner FROM pg_class
                  WHERE oid = pg_get_serial_sequence('ledger_entries', 'id')::regclass
        UNION ALL SELECT ' ON FUNCTION erased(ledger_entries)', coalesce(proacl, acldefault('f', proowner)), proowner
                  FROM pg_proc WHERE oid = to_regprocedure('erased(ledger_entries)')
    ) AS objects (target, acl, owner), aclexplode(acl) AS given
    WHERE given.grantee IS DISTINCT FROM owner
$$;

CREATE FUNCTION refuse_new_entries() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% takes no new entries', TG_TABLE_NAME;
END $$;
