CREATE SCHEMA durable;
CREATE FUNCTION durable.check_message(payload text, dedupe_key text, meta jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $_$
    BEGIN
        PERFORM "durable".require(coalesce(octet_length(payload), 0) <= 16777216,
            'the payload is over the limit of 16 MiB: keep it elsewhere and pass a reference');
        PERFORM "durable".require(coalesce(length(dedupe_key), 1) BETWEEN 1 AND 255,
            'dedupe_key must have 1 to 255 characters');
        PERFORM "durable".require(meta IS NULL OR jsonb_typeof(meta) = 'object'
            AND octet_length(CAST(meta AS text)) <= 65536 AND NOT meta @? 'strict $.**{100}',
            'meta must be a JSON object of up to 64 KiB, and under 100 levels deep');
    END $_$;
CREATE FUNCTION durable.emit(name text, payload json, recipient uuid DEFAULT NULL::uuid, dedupe_key text DEFAULT NULL::text, meta jsonb DEFAULT NULL::jsonb) RETURNS uuid
    LANGUAGE sql
    AS $$ SELECT "durable".emit(name, CAST(payload AS text), recipient, dedupe_key, meta) $$;
CREATE FUNCTION durable.emit(name text, payload jsonb, recipient uuid DEFAULT NULL::uuid, dedupe_key text DEFAULT NULL::text, meta jsonb DEFAULT NULL::jsonb) RETURNS uuid
    LANGUAGE sql
    AS $$ SELECT "durable".emit(name, CAST(payload AS text), recipient, dedupe_key, meta) $$;
CREATE FUNCTION durable.emit(name text, payload text DEFAULT NULL::text, recipient uuid DEFAULT NULL::uuid, dedupe_key text DEFAULT NULL::text, meta jsonb DEFAULT NULL::jsonb) RETURNS uuid
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    #variable_conflict use_variable
    DECLARE
        now timestamptz := statement_timestamp() + (SELECT clock_offset FROM "durable".settings);
        found_id uuid;
        may_read boolean;
    BEGIN
        PERFORM "durable".require(length(name) BETWEEN 1 AND 255,
            'name must have 1 to 255 characters');
        PERFORM "durable".check_message(payload, dedupe_key, meta);
        LOOP
            SELECT v.id INTO found_id FROM "durable".events v
            WHERE v.name = name AND v.dedupe_key = dedupe_key
                AND (v.recipient_id = recipient OR v.recipient_id IS NULL AND recipient IS NULL);
            EXIT WHEN FOUND;
            SELECT e.status <> 'completed' INTO may_read FROM "durable".executions e
            WHERE e.id = recipient;
            PERFORM "durable".require(recipient IS NULL OR may_read,
                'the recipient is no execution, or has completed, and would never read it');
            -- With no tags, and out of delivery's sight, until a worker has indexed it.
            INSERT INTO "durable".events AS v (
                id, name, payload, size, recipient_id, dedupe_key, meta, delivered, emitted_at)
            VALUES (
                "durable".new_id(), name, CAST(coalesce(payload, 'null') AS json),
                coalesce(length(payload), 4), recipient, dedupe_key, meta, true, now)
            ON CONFLICT DO NOTHING RETURNING v.id INTO found_id;
            EXIT WHEN FOUND;
        END LOOP;
        RETURN found_id;
    END $$;
CREATE FUNCTION durable.invoke(task text, payload json, queue text DEFAULT NULL::text, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, dedupe_key text DEFAULT NULL::text, entity_id text DEFAULT NULL::text, meta jsonb DEFAULT NULL::jsonb) RETURNS uuid
    LANGUAGE sql
    AS $$ SELECT "durable".invoke(task, CAST(payload AS text), queue, run_at, dedupe_key, entity_id, meta) $$;
CREATE FUNCTION durable.invoke(task text, payload jsonb, queue text DEFAULT NULL::text, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, dedupe_key text DEFAULT NULL::text, entity_id text DEFAULT NULL::text, meta jsonb DEFAULT NULL::jsonb) RETURNS uuid
    LANGUAGE sql
    AS $$ SELECT "durable".invoke(task, CAST(payload AS text), queue, run_at, dedupe_key, entity_id, meta) $$;
CREATE FUNCTION durable.invoke(task text, payload text DEFAULT NULL::text, queue text DEFAULT NULL::text, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, dedupe_key text DEFAULT NULL::text, entity_id text DEFAULT NULL::text, meta jsonb DEFAULT NULL::jsonb) RETURNS uuid
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    #variable_conflict use_variable
    DECLARE
        now timestamptz := statement_timestamp() + (SELECT clock_offset FROM "durable".settings);
        found_id uuid;
    BEGIN
        task := btrim(task);
        queue := btrim(queue);
        PERFORM "durable".require(length(task) BETWEEN 1 AND 255,
            'task must have 1 to 255 characters');
        PERFORM "durable".require(coalesce(length(queue), 1) BETWEEN 1 AND 255,
            'queue must have 1 to 255 characters');
        PERFORM "durable".require(coalesce(run_at, now) BETWEEN '0002-01-01' AND '9998-01-01',
            'run_at must be a real time');
        PERFORM "durable".require(entity_id IS NULL OR btrim(entity_id) <> ''
            AND octet_length(entity_id) <= 255, 'entity_id must have 1 to 255 bytes');
        PERFORM "durable".require(entity_id IS NULL OR strpos(task, '.') > 1,
            'entity_id is only for the tasks of an entity, which are named <entity>.<task>');
        PERFORM "durable".check_message(payload, dedupe_key, meta);
        LOOP
            -- Read first: ON CONFLICT would wait for whoever has updated the holder.
            SELECT e.id INTO found_id FROM "durable".executions e
            WHERE e.dedupe_key = dedupe_key AND e.task = task AND e.holds_key
                AND coalesce(e.entity_id, '') = coalesce(entity_id, '');
            EXIT WHEN FOUND;
            IF queue IS NULL THEN
                SELECT t.queue INTO queue FROM "durable".tasks t WHERE t.name = task;
            END IF;
            -- As a timer, which a worker makes ready or puts in its entity's line.
            INSERT INTO "durable".executions AS e (
                id, task, queue, payload, meta, dedupe_key, holds_key, entity, entity_id, line_at,
                run_at, created_at, events_since)
            VALUES (
                "durable".new_id(), task, queue,
                CAST(payload AS json), meta, dedupe_key, nullif(dedupe_key IS NOT NULL, false),
                CASE WHEN entity_id IS NOT NULL THEN split_part(task, '.', 1) END, entity_id,
                CASE WHEN entity_id IS NOT NULL THEN greatest(run_at, now) END,
                coalesce(run_at, now), now,
                now - (statement_timestamp() - transaction_timestamp()))
            ON CONFLICT DO NOTHING RETURNING e.id INTO found_id;
            EXIT WHEN FOUND;
        END LOOP;
        RETURN found_id;
    END $$;
CREATE FUNCTION durable.new_id() RETURNS uuid
    LANGUAGE sql
    AS $$
        SELECT CAST(
            lpad(to_hex(micros / 1000), 12, '0') || '7'
            || lpad(to_hex(mod(micros, 1000) * 4), 3, '0')
            || right(replace(CAST(gen_random_uuid() AS text), '-', ''), 16) AS uuid)
        FROM CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint) AS micros
    $$;
CREATE FUNCTION durable.require(holds boolean, problem text) RETURNS void
    LANGUAGE plpgsql
    AS $$
    BEGIN
        IF holds IS NOT TRUE THEN
            RAISE invalid_parameter_value USING MESSAGE = problem;
        END IF;
    END $$;
CREATE TABLE durable.bookmarks (
    execution_id uuid NOT NULL,
    source_id uuid NOT NULL,
    since timestamp with time zone NOT NULL,
    event text NOT NULL COLLATE pg_catalog."C",
    shape text NOT NULL COLLATE pg_catalog."C",
    read_at timestamp with time zone NOT NULL,
    read_id uuid NOT NULL,
    ahead_at timestamp with time zone NOT NULL,
    ahead_id uuid NOT NULL,
    moved_at timestamp with time zone NOT NULL
);
CREATE TABLE durable.declarations (
    task text NOT NULL COLLATE pg_catalog."C",
    what text NOT NULL COLLATE pg_catalog."C",
    siblings text[] NOT NULL,
    lease_name text NOT NULL COLLATE pg_catalog."C",
    seen_at timestamp with time zone NOT NULL,
    dropped_at timestamp with time zone
);
CREATE TABLE durable.durable_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE durable.entities (
    name text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    state json NOT NULL,
    version uuid NOT NULL,
    updated_at timestamp with time zone NOT NULL
);
CREATE TABLE durable.event_retentions (
    seconds double precision NOT NULL,
    seen_at timestamp with time zone NOT NULL
);
CREATE TABLE durable.event_terms (
    term bytea NOT NULL,
    emitted_at timestamp with time zone NOT NULL,
    event_id uuid NOT NULL
);
CREATE TABLE durable.events (
    id uuid NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    payload json,
    tags jsonb,
    recipient_id uuid,
    dedupe_key text COLLATE pg_catalog."C",
    meta jsonb,
    origin jsonb,
    emitted_at timestamp with time zone NOT NULL,
    delivered boolean DEFAULT false NOT NULL,
    size integer DEFAULT 0 NOT NULL,
    offered_at timestamp with time zone,
    tried_at timestamp with time zone
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate=off);
CREATE TABLE durable.executions (
    id uuid NOT NULL,
    task text NOT NULL COLLATE pg_catalog."C",
    queue text COLLATE pg_catalog."C",
    status text DEFAULT 'pending'::text NOT NULL,
    priority integer DEFAULT 0 NOT NULL,
    "group" text COLLATE pg_catalog."C",
    payload json,
    payload_checked boolean DEFAULT false NOT NULL,
    meta jsonb,
    origin jsonb,
    dedupe_key text COLLATE pg_catalog."C",
    holds_key boolean,
    created_at timestamp with time zone NOT NULL,
    events_since timestamp with time zone NOT NULL,
    run_at timestamp with time zone,
    started_at timestamp with time zone,
    ended_at timestamp with time zone,
    remove_at timestamp with time zone,
    ready boolean DEFAULT false NOT NULL,
    resuming boolean DEFAULT false NOT NULL,
    worker_id uuid,
    claim_token bigint,
    runs integer DEFAULT 0 NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    losses integer DEFAULT 0 NOT NULL,
    step_key text COLLATE pg_catalog."C",
    awaiting integer,
    blocked_reason text,
    parent_id uuid,
    role text,
    after_id uuid,
    has_dependents boolean DEFAULT false NOT NULL,
    stop_status text,
    stop_cause text,
    result json,
    error text,
    error_type text,
    traceback text,
    discarded boolean DEFAULT false NOT NULL,
    reruns integer DEFAULT 0 NOT NULL,
    last_try boolean DEFAULT false NOT NULL,
    cancelled_children uuid[],
    last_error text,
    backoff_key text COLLATE pg_catalog."C",
    blocked_by text,
    entity text COLLATE pg_catalog."C",
    entity_id text COLLATE pg_catalog."C",
    line_at timestamp with time zone,
    state_seen uuid,
    generation integer DEFAULT 1 NOT NULL,
    continued_at timestamp with time zone,
    needs_children_since timestamp with time zone,
    progress json,
    progress_mark integer[],
    stream_length bigint,
    stream_mark integer[],
    turn_key bigint,
    deadline timestamp with time zone,
    redos integer DEFAULT 0 NOT NULL,
    CONSTRAINT claim_has_an_owner CHECK (((worker_id IS NOT NULL) = (claim_token IS NOT NULL))),
    CONSTRAINT claimed_while_running CHECK (((status = 'running'::text) = (claim_token IS NOT NULL))),
    CONSTRAINT flagged_only_while_running CHECK (((stop_status IS NULL) OR (claim_token IS NOT NULL) OR last_try)),
    CONSTRAINT ready_only_if_due CHECK (((NOT ready) OR ((status = 'pending'::text) AND (run_at IS NOT NULL) AND (after_id IS NULL)))),
    CONSTRAINT ready_only_in_turn CHECK (((NOT ready) OR (line_at IS NULL))),
    CONSTRAINT result_only_if_completed CHECK (((result IS NULL) OR (status = 'completed'::text))),
    CONSTRAINT stamped_once_ended CHECK (((status = ANY (ARRAY['completed'::text, 'failed'::text, 'cancelled'::text])) = (ended_at IS NOT NULL))),
    CONSTRAINT status_is_known CHECK ((status = ANY (ARRAY['pending'::text, 'running'::text, 'waiting'::text, 'completed'::text, 'failed'::text, 'cancelled'::text])))
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate=off);
CREATE TABLE durable.firings (
    task text NOT NULL COLLATE pg_catalog."C",
    event_id uuid NOT NULL,
    fingerprints uuid[] NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate=off);
CREATE TABLE durable.lease_counters (
    id integer NOT NULL,
    last_token bigint NOT NULL
);
CREATE TABLE durable.leases (
    name text NOT NULL COLLATE pg_catalog."C",
    token bigint NOT NULL,
    holder uuid NOT NULL,
    ttl interval NOT NULL,
    expires_at timestamp with time zone NOT NULL
);
CREATE TABLE durable.limit_starts (
    limit_id uuid NOT NULL,
    counts_until timestamp with time zone NOT NULL,
    count integer NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0');
CREATE TABLE durable.limits (
    id uuid NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C",
    concurrency integer,
    rate_count integer,
    rate_period interval,
    check_at timestamp with time zone NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0');
CREATE TABLE durable.lost_workers (
    id uuid NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    tasks text[] NOT NULL,
    concurrency integer NOT NULL,
    started_at timestamp with time zone NOT NULL,
    seen_at timestamp with time zone,
    lost_at timestamp with time zone NOT NULL
);
CREATE TABLE durable.map_items (
    execution_id uuid NOT NULL,
    wait_key text NOT NULL COLLATE pg_catalog."C",
    rest integer NOT NULL,
    child_id uuid NOT NULL,
    concurrency integer NOT NULL,
    invocation text NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0');
CREATE TABLE durable.open_turns (
    id bigint NOT NULL,
    entity text NOT NULL COLLATE pg_catalog."C",
    entity_id text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0');
ALTER TABLE durable.open_turns ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME durable.open_turns_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE durable.permits (
    id bigint NOT NULL,
    limit_id uuid NOT NULL,
    execution_id uuid NOT NULL,
    step_key text NOT NULL COLLATE pg_catalog."C",
    wait_key text NOT NULL COLLATE pg_catalog."C",
    offered_at timestamp with time zone,
    claim_token bigint,
    try_id uuid
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0');
ALTER TABLE durable.permits ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME durable.permits_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE durable.queues (
    name text NOT NULL COLLATE pg_catalog."C",
    paused boolean DEFAULT false NOT NULL
);
CREATE TABLE durable.receipts (
    execution_id uuid NOT NULL,
    event_id uuid NOT NULL,
    key text COLLATE pg_catalog."C"
);
CREATE TABLE durable.retention_changes (
    task text NOT NULL COLLATE pg_catalog."C",
    after_id uuid NOT NULL
);
CREATE TABLE durable.schedules (
    name text NOT NULL COLLATE pg_catalog."C",
    declared boolean NOT NULL,
    task text NOT NULL COLLATE pg_catalog."C",
    queue text COLLATE pg_catalog."C",
    payload json,
    cron text NOT NULL,
    timezone text NOT NULL,
    catch_up text NOT NULL,
    defined_at timestamp with time zone NOT NULL,
    fired_through timestamp with time zone NOT NULL,
    next_at timestamp with time zone NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    blocked_reason text,
    paused boolean DEFAULT false NOT NULL,
    last_run_id uuid
);
CREATE TABLE durable.settings (
    id integer NOT NULL,
    clock_offset interval NOT NULL,
    oldest_supported text NOT NULL,
    CONSTRAINT only_one_row CHECK ((id = 1))
);
CREATE TABLE durable.starts (
    task text NOT NULL COLLATE pg_catalog."C",
    started_at timestamp with time zone NOT NULL,
    count integer NOT NULL
);
CREATE TABLE durable.step_progress (
    execution_id uuid NOT NULL,
    step_key text NOT NULL COLLATE pg_catalog."C",
    value json NOT NULL
);
CREATE TABLE durable.steps (
    execution_id uuid NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    "position" integer NOT NULL,
    kind text NOT NULL,
    result json,
    compensate text,
    started_at timestamp with time zone NOT NULL,
    ended_at timestamp with time zone,
    deadline timestamp with time zone,
    status text NOT NULL,
    detail jsonb,
    binding boolean DEFAULT true NOT NULL,
    CONSTRAINT step_stamped_once_decided CHECK (((status <> ALL (ARRAY['started'::text, 'waiting'::text])) = (ended_at IS NOT NULL))),
    CONSTRAINT step_status_is_known CHECK ((status = ANY (ARRAY['started'::text, 'waiting'::text, 'completed'::text, 'failed'::text, 'cancelled'::text, 'timed_out'::text])))
);
CREATE TABLE durable.stream_items (
    execution_id uuid NOT NULL,
    number bigint NOT NULL,
    generation integer NOT NULL,
    step_key text COLLATE pg_catalog."C",
    value json,
    replaces bigint
);
CREATE TABLE durable.subscriptions (
    execution_id uuid NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    source_id uuid NOT NULL,
    wait_key text COLLATE pg_catalog."C",
    event text COLLATE pg_catalog."C",
    match json,
    tags jsonb,
    shape text COLLATE pg_catalog."C",
    since timestamp with time zone,
    task text,
    status text,
    outcome json,
    ended_at timestamp with time zone,
    armed_at timestamp with time zone,
    CONSTRAINT only_events_look_back CHECK (((event IS NOT NULL) = (since IS NOT NULL))),
    CONSTRAINT only_results_are_copied CHECK (((event IS NULL) OR (status IS NULL))),
    CONSTRAINT outcome_is_stamped CHECK (((status IS NOT NULL) = (ended_at IS NOT NULL)))
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate=off);
CREATE TABLE durable.tasks (
    name text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    remove_on_complete interval,
    remove_on_fail interval,
    dead_letter text,
    concurrency integer,
    group_concurrency integer,
    rate_count integer,
    rate_period interval,
    window_opens time without time zone,
    window_closes time without time zone,
    window_timezone text,
    batch_size integer,
    batch_wait interval
);
CREATE TABLE durable.throttles (
    task text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    execution_id uuid NOT NULL,
    until timestamp with time zone NOT NULL
);
CREATE TABLE durable.triggers (
    fingerprint uuid NOT NULL,
    task text NOT NULL COLLATE pg_catalog."C",
    event text NOT NULL COLLATE pg_catalog."C",
    tags jsonb NOT NULL,
    seen_at timestamp with time zone NOT NULL
);
CREATE TABLE durable.worker_retentions (
    worker_id uuid NOT NULL,
    task text NOT NULL COLLATE pg_catalog."C",
    remove_on_complete interval,
    remove_on_fail interval
);
CREATE TABLE durable.workers (
    id uuid NOT NULL,
    lease_name text NOT NULL COLLATE pg_catalog."C",
    host text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    tasks text[] NOT NULL,
    concurrency integer NOT NULL,
    started_at timestamp with time zone NOT NULL,
    stuck_at text[]
);
INSERT INTO durable.declarations (task, what, siblings, lease_name, seen_at, dropped_at) VALUES ('nightly', 'cron', '{account.pay,blocked,branches,collecting,item,limited,mapping,order,parent,redone,refund,report,secretive,streaming,tally,welcome}', 'durable:worker:35f9cded-6d5f-4ea2-b438-15be4ac3ab10', '2026-01-02 00:01:02.029225+00', NULL);
INSERT INTO durable.declarations (task, what, siblings, lease_name, seen_at, dropped_at) VALUES ('welcome', '1cbfcabf-ae2d-5715-cf9f-4f2a03792389', '{account.pay,blocked,branches,collecting,item,limited,mapping,nightly,order,parent,redone,refund,report,secretive,streaming,tally}', 'durable:worker:35f9cded-6d5f-4ea2-b438-15be4ac3ab10', '2026-01-02 00:01:02.029225+00', NULL);
INSERT INTO durable.durable_version (version_num) VALUES ('0007');
INSERT INTO durable.entities (name, id, state, version, updated_at) VALUES ('account', 'ada', '{"paid":["first: pay"],"token":{"$durable":"SecretStr","value":"durable-secret:gAAAAABrNrX0f0xese2i0PgXZPNglpxTPxghhFGQVdAH9ixVN43t8qEzY_rCNpRSU1jYIOv-nv6xGyMTzm6D56Xjb1-nbuD_fQ=="},"$durable":{"stored_as":{"is":"object","of":"tests.upgrade.billing:Account","types":{"token":"secret"}}}}', '01a2cdb6-bfd7-75b4-9333-c4fcf8dcf3da', '2026-01-02 00:01:01.371375+00');
INSERT INTO durable.event_retentions (seconds, seen_at) VALUES ('Infinity', '2026-01-01 23:50:00.310663+00');
INSERT INTO durable.event_terms (term, emitted_at, event_id) VALUES ('\x5e8567f13c71c3e5', '2026-01-02 00:01:00.615695+00', '01a2cdb6-bfd9-7185-9f77-e923a996a9fa');
INSERT INTO durable.event_terms (term, emitted_at, event_id) VALUES ('\x5e8567f13c71c3e5', '2026-01-02 00:01:00.617672+00', '01a2cdb6-bfe0-760f-a969-012bbdef60eb');
INSERT INTO durable.event_terms (term, emitted_at, event_id) VALUES ('\x5e8567f13c71c3e5', '2026-01-02 00:01:00.620759+00', '01a2cdb6-bfe1-75ee-b5b5-769deb3e6dad');
INSERT INTO durable.event_terms (term, emitted_at, event_id) VALUES ('\x6690e83c41426cfc', '2026-01-02 00:01:00.624485+00', '01a2cdb6-bfe4-77d5-9540-09ccd3e9b27b');
INSERT INTO durable.event_terms (term, emitted_at, event_id) VALUES ('\x6690e83c41426cfc', '2026-01-02 00:01:02.466484+00', '01a2cdb6-c717-7262-928d-4b86a8e6a0b3');
INSERT INTO durable.event_terms (term, emitted_at, event_id) VALUES ('\x6690e83c41426cfc', '2026-01-02 00:01:02.503906+00', '01a2cdb6-c73d-711c-b105-4f0a3b11b9d0');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-bfd9-7185-9f77-e923a996a9fa', 'sale', '5', '{}', '01a2cdb6-bfca-7222-9d8c-60c17b485718', NULL, NULL, NULL, '2026-01-02 00:01:00.615695+00', true, 1, '2026-12-31 20:07:16.00163+00', '2026-12-31 20:07:16.00163+00');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-bfe0-760f-a969-012bbdef60eb', 'sale', '7', '{}', '01a2cdb6-bfca-7222-9d8c-60c17b485718', NULL, NULL, NULL, '2026-01-02 00:01:00.617672+00', true, 1, '2026-12-31 20:07:16.00163+00', '2026-12-31 20:07:16.00163+00');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-bfe1-75ee-b5b5-769deb3e6dad', 'sale', '9', '{}', '01a2cdb6-bfca-7222-9d8c-60c17b485718', NULL, NULL, NULL, '2026-01-02 00:01:00.620759+00', true, 1, '2026-12-31 20:07:16.00163+00', '2026-12-31 20:07:16.00163+00');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-bfe4-77d5-9540-09ccd3e9b27b', 'signed up', '"ada"', '{}', NULL, NULL, NULL, NULL, '2026-01-02 00:01:00.624485+00', true, 5, '2026-12-31 20:07:16.00163+00', '2026-12-31 20:07:16.00163+00');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-c717-7262-928d-4b86a8e6a0b3', 'signed up', '"bob"', '{}', NULL, NULL, NULL, NULL, '2026-01-02 00:01:02.466484+00', true, 5, '2026-12-31 20:07:17.555364+00', '2026-12-31 20:07:17.555364+00');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-c73d-711c-b105-4f0a3b11b9d0', 'signed up', '"eve"', '{}', NULL, NULL, NULL, NULL, '2026-01-02 00:01:02.503906+00', false, 5, NULL, NULL);
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, delivered, size, offered_at, tried_at) VALUES ('01a2cdb6-c74c-71f8-82e3-84203cc4c828', 'signed up', '"sam"', NULL, NULL, NULL, NULL, NULL, '2026-01-02 00:01:02.513222+00', true, 5, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd9-7185-9f77-e92232c5eeba', 'account.pay', 'default', 'pending', 0, NULL, NULL, true, '{"name": "timer"}', NULL, NULL, NULL, '2026-01-02 00:01:00.609929+00', '2026-01-02 00:01:00.609921+00', '2026-01-02 01:31:00.609929+00', NULL, NULL, NULL, false, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, 'account', 'ada', '2026-01-02 01:31:00.609929+00', NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd8-70bb-ab38-4f2e95d6371b', 'account.pay', 'default', 'pending', 0, NULL, 'null', true, '{"name": "in line"}', NULL, NULL, NULL, '2026-01-02 00:01:00.609454+00', '2026-01-02 00:01:00.609445+00', NULL, NULL, NULL, NULL, false, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, 'account', 'ada', '2026-01-02 00:01:00.609454+00', NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfcf-741e-b0f9-b3c9f3b5553e', 'streaming', 'default', 'pending', 0, NULL, NULL, true, '{"name": "streaming"}', NULL, NULL, NULL, '2026-01-02 00:01:00.601293+00', '2026-01-02 00:01:00.601277+00', '2026-01-02 00:49:09.587705+00', '2026-01-02 00:01:01.001263+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'second', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: streaming: second', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 116, in write
    return provider.send(ctx, f"streaming: {word}", trouble)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: streaming: second
', false, 0, false, NULL, NULL, 'second', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, '1', NULL, 2, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd7-75b4-9333-c4fcf8dcf3da', 'account.pay', 'default', 'completed', 0, NULL, 'null', true, '{"name": "first"}', NULL, NULL, NULL, '2026-01-02 00:01:00.608354+00', '2026-01-02 00:01:00.608344+00', '2026-01-02 00:01:00.738592+00', '2026-01-02 00:01:01.21145+00', '2026-01-02 00:01:01.359761+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, '1', NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, 'account', 'ada', NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd5-77e4-8eb7-78ebfd2c5c51', 'parent', 'default', 'waiting', 0, NULL, '"times out"', true, '{"name": "child in backoff"}', NULL, NULL, NULL, '2026-01-02 00:01:00.606367+00', '2026-01-02 00:01:00.606359+00', NULL, '2026-01-02 00:01:01.201326+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'child', 1, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c14d-7364-9325-3a63c96a445e', 'item', 'default', 'completed', 0, NULL, '0', true, '{"name": "mapping"}', '{"map": ["items", 2]}', NULL, NULL, '2026-01-02 00:01:01.13672+00', '2026-01-02 00:01:01.058308+00', '2026-01-02 00:01:01.13672+00', '2026-01-02 00:01:01.257131+00', '2026-01-02 00:01:01.359761+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'linked', NULL, true, NULL, NULL, '0', NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd5-77e4-8eb7-78eca217da7a', 'secretive', 'default', 'waiting', 0, NULL, '{"user":"ada","token":{"$durable":"SecretStr","value":"durable-secret:gAAAAABrNrXzW0c19AAjmgnPu_ktc_ncp_UuL-VAUfrc8DOsKNug3lAKdEgJAJ1ifChe2_S0484WVTZ0FvKKK1x3eLWO0gUDWw=="},"$durable":{"stored_as":{"is":"object","types":{"token":"secret"}}}}', true, '{"name": "secret"}', NULL, NULL, NULL, '2026-01-02 00:01:00.607826+00', '2026-01-02 00:01:00.607812+00', '2026-01-02 01:01:01.272837+00', '2026-01-02 00:01:01.21145+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'nap', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'mapping', 'default', 'waiting', 0, NULL, NULL, true, '{"name": "mapping"}', NULL, NULL, NULL, '2026-01-02 00:01:00.598156+00', '2026-01-02 00:01:00.597885+00', NULL, '2026-01-02 00:01:00.91857+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'items/results', 4, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c22c-72bd-8018-a7d3ada572f8', 'order', 'default', 'pending', 0, NULL, '"times out"', true, '{"name": "child in backoff"}', NULL, NULL, NULL, '2026-01-02 00:01:01.222922+00', '2026-01-02 00:01:01.207367+00', '2026-01-02 00:54:51.611717+00', '2026-01-02 00:01:01.270708+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'charge', NULL, NULL, '01a2cdb6-bfd5-77e4-8eb7-78ebfd2c5c51', 'linked', NULL, true, NULL, NULL, NULL, 'TimeoutError: child in backoff: charge', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: child in backoff: charge
', false, 0, false, NULL, NULL, 'charge', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfca-7222-9d8c-60c17b485718', 'tally', 'default', 'pending', 0, NULL, '5', true, '{"name": "tally"}', NULL, NULL, NULL, '2026-01-02 00:01:00.596312+00', '2026-01-02 00:01:00.596026+00', '2026-01-02 00:47:30.000393+00', '2026-01-02 00:01:00.756757+00', NULL, NULL, false, false, NULL, NULL, 3, 1, 0, 'book 7', NULL, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, 'TimeoutError: tally: book 7', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: tally: book 7
', false, 0, false, NULL, NULL, 'book 7', NULL, NULL, NULL, NULL, NULL, 2, '2026-01-02 00:01:01.258391+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'collecting', 'default', 'waiting', 0, NULL, NULL, true, '{"name": "collecting"}', NULL, NULL, NULL, '2026-01-02 00:01:00.599153+00', '2026-01-02 00:01:00.598891+00', NULL, '2026-01-02 00:01:00.991244+00', NULL, NULL, false, true, NULL, NULL, 2, 0, 0, 'each', 1, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfb1-7451-bbb7-4002fecc059c', 'order', 'default', 'cancelled', 0, NULL, NULL, true, '{"name": "owed"}', NULL, NULL, NULL, '2026-01-02 00:01:00.584808+00', '2026-01-02 00:01:00.583437+00', '2026-01-02 01:01:00.887784+00', '2026-01-02 00:01:00.756757+00', '2026-01-02 00:01:01.534181+00', NULL, false, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'Cancelled by user', NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfc1-776e-9f82-91471f61c4bb', 'order', 'default', 'cancelled', 0, NULL, NULL, true, '{"name": "dismissed"}', NULL, NULL, NULL, '2026-01-02 00:01:00.593748+00', '2026-01-02 00:01:00.593203+00', '2026-01-02 01:01:00.887784+00', '2026-01-02 00:01:00.756757+00', '2026-01-02 00:01:01.554129+00', NULL, false, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'Cancelled by user', NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfc9-7525-9eca-3f5410c6bfa3', 'redone', 'default', 'failed', 0, NULL, NULL, true, '{"name": "redone"}', NULL, NULL, NULL, '2026-01-02 00:01:00.595185+00', '2026-01-02 00:01:00.59488+00', '2026-01-02 00:01:01.564944+00', '2026-01-02 00:01:00.756757+00', '2026-01-02 00:01:01.782094+00', NULL, false, false, NULL, NULL, 2, 1, 0, 'book', NULL, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, 'PermanentError: redone: book', 'durable.errors.PermanentError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
durable.errors.PermanentError: redone: book
The above exception was the direct cause of the following exception:
Traceback (most recent call last):
  File "./durable/runtime/replay/executor.py", line 58, in execute
    result = call_handler(run)
             ^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/executor.py", line 71, in call_handler
    return _on_this_thread(run, handler, ctx, *arguments)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/executor.py", line 76, in _on_this_thread
    return call_unforked(handler, *arguments)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 72, in redone
    return send(ctx, "book", "refuses")
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./tests/upgrade/billing.py", line 56, in send
    return ctx.step(key, provider.send, ctx, what, trouble, **options)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/context.py", line 68, in call
    result = method(self, *args, **kwargs)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/context.py", line 242, in step
    return steps.step(self._run, key, Call(fn, *args, **options), steps.plain)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 27, in step
    return try_once(Attempt(run, key, call, codec, run.position_reached), perform)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 43, in try_once
    return perform(attempt)
           ^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 73, in plain
    attempt.fail(error)
  File "./durable/runtime/replay/attempt.py", line 216, in fail
    raise _failure(run, self.key, text, attempts) from error
durable.errors.PermanentError: redone: book
', false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfcc-7519-b663-d8b705658e3b', 'order', 'default', 'cancelled', 0, NULL, NULL, true, '{"name": "refund due"}', NULL, NULL, NULL, '2026-01-02 00:01:00.597281+00', '2026-01-02 00:01:00.597006+00', '2026-01-02 01:01:01.052142+00', '2026-01-02 00:01:00.91857+00', '2026-01-02 00:01:01.911987+00', NULL, false, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'Cancelled by user', NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4ef-72ce-93e2-ec6e1d5b7a7c', 'refund', 'refunds', 'pending', 0, NULL, '"refund due: charge"', true, '{"name": "refund due"}', '{"order": 0, "compensates": "charge"}', NULL, NULL, '2026-01-02 00:01:01.913223+00', '2026-01-02 00:01:01.906674+00', '2026-01-02 00:01:01.913223+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, '01a2cdb6-bfcc-7519-b663-d8b705658e3b', 'compensation', NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4f1-719e-a7ff-a004b792db4e', 'order', 'default', 'running', 0, NULL, '"hangs"', true, '{"name": "in doubt"}', NULL, NULL, NULL, '2026-01-02 00:01:01.915733+00', '2026-01-02 00:01:01.914374+00', '2026-01-02 00:01:01.915733+00', '2026-01-02 00:01:02.044571+00', NULL, NULL, false, false, '0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 7865891081808676707, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4f3-7603-bef8-ae3635d2550a', 'order', 'default', 'running', 0, NULL, '"hangs"', true, '{"name": "flagged in doubt"}', NULL, NULL, NULL, '2026-01-02 00:01:01.917206+00', '2026-01-02 00:01:01.916863+00', '2026-01-02 00:01:01.917206+00', '2026-01-02 00:01:02.044571+00', NULL, NULL, false, false, '0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 7865891081808676707, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, 'cancelled', NULL, NULL, 'Cancelled by user', NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c0aa-7252-b324-6b45a29250bb', 'nightly', 'default', 'pending', 0, NULL, NULL, false, NULL, '{"scheduled_for": "2026-01-02T00:00:00Z"}', 'cron:nightly', NULL, '2026-01-02 00:01:00.842863+00', '2026-01-02 00:01:00.790071+00', '2026-01-02 00:51:53.806375+00', '2026-01-02 00:01:00.88881+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'run', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: nightly: 00:00', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: nightly: 00:00
', false, 0, false, NULL, NULL, 'run', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c06a-7013-b679-282e0b46f4fa', 'report', 'default', 'pending', 0, NULL, '"report"', false, NULL, '{"scheduled_for": "2026-01-02T00:00:00Z"}', 'schedule:report', NULL, '2026-01-02 00:01:00.763101+00', '2026-01-02 00:01:00.727896+00', '2026-01-02 00:57:15.560438+00', '2026-01-02 00:01:00.88881+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'run', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: report: 00:00', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: report: 00:00
', false, 0, false, NULL, NULL, 'run', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c160-72e7-b9a5-9b99959e3c4f', 'item', 'default', 'pending', 0, NULL, '1', true, '{"name": "collecting"}', NULL, NULL, NULL, '2026-01-02 00:01:01.028649+00', '2026-01-02 00:01:01.015282+00', '2026-01-02 00:47:59.840147+00', '2026-01-02 00:01:01.21145+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'item 1', NULL, NULL, '01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'linked', NULL, true, NULL, NULL, NULL, 'TimeoutError: collecting: item 1', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: collecting: item 1
', false, 0, false, NULL, NULL, 'item 1', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c14d-7364-9325-3a64d31fc207', 'item', 'default', 'pending', 0, NULL, '1', true, '{"name": "mapping"}', '{"map": ["items", 2]}', NULL, NULL, '2026-01-02 00:01:01.13672+00', '2026-01-02 00:01:01.058308+00', '2026-01-02 00:47:12.783677+00', '2026-01-02 00:01:01.270708+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'item 1', NULL, NULL, '01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'linked', NULL, true, NULL, NULL, NULL, 'TimeoutError: mapping: item 1', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: mapping: item 1
', false, 0, false, NULL, NULL, 'item 1', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd4-74f7-b94e-454cb416c574', 'branches', 'default', 'pending', 0, NULL, '[null,"times out"]', true, '{"name": "branch in backoff"}', NULL, NULL, NULL, '2026-01-02 00:01:00.605963+00', '2026-01-02 00:01:00.60595+00', '2026-01-02 00:54:27.694183+00', '2026-01-02 00:01:01.201326+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'legs/1', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: branch in backoff: 1', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: branch in backoff: 1
', false, 0, false, NULL, NULL, 'legs/1', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd2-7013-aba1-cd6f71d362a5', 'order', 'default', 'pending', 0, NULL, '"times out"', true, '{"name": "backoff"}', NULL, NULL, NULL, '2026-01-02 00:01:00.6043+00', '2026-01-02 00:01:00.604284+00', '2026-01-02 00:57:14.207959+00', '2026-01-02 00:01:01.201326+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'charge', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: backoff: charge', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: backoff: charge
', false, 0, false, NULL, NULL, 'charge', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd3-74de-b8d5-c2455e189331', 'order', 'default', 'pending', 0, NULL, '"times out"', true, '{"name": "cancelled in backoff"}', NULL, NULL, NULL, '2026-01-02 00:01:00.604895+00', '2026-01-02 00:01:00.604883+00', '2026-01-02 00:46:02.763876+00', '2026-01-02 00:01:01.201326+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'charge', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: cancelled in backoff: charge', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: cancelled in backoff: charge
', false, 0, false, NULL, NULL, 'charge', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c160-72e7-b9a5-9b9aa465d82a', 'item', 'default', 'completed', 0, NULL, '0', true, '{"name": "collecting"}', NULL, NULL, NULL, '2026-01-02 00:01:01.028649+00', '2026-01-02 00:01:01.015282+00', '2026-01-02 00:01:01.028649+00', '2026-01-02 00:01:01.257131+00', '2026-01-02 00:01:01.359761+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'linked', NULL, true, NULL, NULL, '0', NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4f4-7303-9f73-2c0af04459b6', 'parent', 'default', 'waiting', 0, NULL, '"hangs"', true, '{"name": "child in doubt"}', NULL, NULL, NULL, '2026-01-02 00:01:01.92032+00', '2026-01-02 00:01:01.920039+00', NULL, '2026-01-02 00:01:02.044571+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'child', 1, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4f9-77e1-9d97-d250a6b83448', 'order', 'lost', 'pending', 0, NULL, '"hangs"', true, '{"name": "last try"}', NULL, NULL, NULL, '2026-01-02 00:01:01.925674+00', '2026-01-02 00:01:01.925377+00', '2026-01-02 00:01:02.452701+00', '2026-01-02 00:01:02.180312+00', NULL, NULL, true, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, 'cancelled', NULL, NULL, 'Cancelled by user', NULL, NULL, false, 0, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c15b-7316-acf4-e0a7983bb9ab', 'welcome', 'default', 'pending', 0, NULL, '"ada"', false, NULL, '{"event": "01a2cdb6-bfe4-77d5-9540-09ccd3e9b27b"}', NULL, NULL, '2026-01-02 00:01:00.996955+00', '2026-01-02 00:01:00.970664+00', '2026-01-02 00:56:16.018646+00', '2026-01-02 00:01:01.21145+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'greet', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: welcome: ada', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: welcome: ada
', false, 0, false, NULL, NULL, 'greet', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c14d-7364-9325-3a65b8a7da0e', 'item', 'default', 'pending', 0, NULL, '2', true, '{"name": "mapping"}', '{"map": ["items", 2]}', NULL, NULL, '2026-01-02 00:01:01.36423+00', '2026-01-02 00:01:01.332977+00', '2026-01-02 00:57:10.929447+00', '2026-01-02 00:01:01.372682+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'item 2', NULL, NULL, '01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'linked', NULL, true, NULL, NULL, NULL, 'TimeoutError: mapping: item 2', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: mapping: item 2
', false, 0, false, NULL, NULL, 'item 2', NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd8-70bb-ab38-4f2de4a9b72a', 'account.pay', 'default', 'pending', 0, NULL, '"times out"', true, '{"name": "turn"}', NULL, NULL, NULL, '2026-01-02 00:01:00.609005+00', '2026-01-02 00:01:00.608995+00', '2026-01-02 00:50:39.917529+00', '2026-01-02 00:01:01.390652+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'pay', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'TimeoutError: turn: pay', 'TimeoutError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 65, in plain
    result = _call_in_the_host(attempt, attempt.guarding_state())
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 83, in _call_in_the_host
    return attempt.call()
           ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
TimeoutError: turn: pay
', false, 0, false, NULL, NULL, 'pay', NULL, 'account', 'ada', NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c376-751c-9124-674024c76d56', 'refund', 'refunds', 'failed', 0, NULL, '"owed: charge"', true, '{"name": "owed"}', '{"order": 0, "compensates": "charge"}', NULL, NULL, '2026-01-02 00:01:01.538599+00', '2026-01-02 00:01:01.524371+00', '2026-01-02 00:01:01.538599+00', '2026-01-02 00:01:01.699159+00', '2026-01-02 00:01:01.770534+00', NULL, false, false, NULL, NULL, 1, 1, 0, 'refund', NULL, NULL, '01a2cdb6-bfb1-7451-bbb7-4002fecc059c', 'compensation', NULL, true, NULL, NULL, NULL, 'PermanentError: refund of owed: charge', 'durable.errors.PermanentError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
durable.errors.PermanentError: refund of owed: charge
The above exception was the direct cause of the following exception:
Traceback (most recent call last):
  File "./durable/runtime/replay/executor.py", line 58, in execute
    result = call_handler(run)
             ^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/executor.py", line 71, in call_handler
    return _on_this_thread(run, handler, ctx, *arguments)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/executor.py", line 76, in _on_this_thread
    return call_unforked(handler, *arguments)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 61, in refund
    ctx.step("refund", provider.send, ctx, f"refund of {charge}", trouble)
  File "./durable/runtime/replay/context.py", line 68, in call
    result = method(self, *args, **kwargs)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/context.py", line 242, in step
    return steps.step(self._run, key, Call(fn, *args, **options), steps.plain)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 27, in step
    return try_once(Attempt(run, key, call, codec, run.position_reached), perform)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 43, in try_once
    return perform(attempt)
           ^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 73, in plain
    attempt.fail(error)
  File "./durable/runtime/replay/attempt.py", line 216, in fail
    raise _failure(run, self.key, text, attempts) from error
durable.errors.PermanentError: refund of owed: charge
', false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c389-758a-8cdc-11e5a6c36c99', 'refund', 'refunds', 'failed', 0, NULL, '"dismissed: charge"', true, '{"name": "dismissed"}', '{"order": 0, "dismissed": 1, "compensates": "charge"}', NULL, NULL, '2026-01-02 00:01:01.555415+00', '2026-01-02 00:01:01.544246+00', '2026-01-02 00:01:01.555415+00', '2026-01-02 00:01:01.699159+00', '2026-01-02 00:01:01.770534+00', NULL, false, false, NULL, NULL, 1, 1, 0, 'refund', NULL, NULL, '01a2cdb6-bfc1-776e-9f82-91471f61c4bb', 'compensation', NULL, true, NULL, NULL, NULL, 'PermanentError: refund of dismissed: charge', 'durable.errors.PermanentError', 'Traceback (most recent call last):
  File "./durable/runtime/replay/steps.py", line 67, in plain
    result = attempt.call()
             ^^^^^^^^^^^^^^
  File "./durable/runtime/replay/attempt.py", line 164, in call
    result = call_unforked(self._call.fn, *first, *self._call.args)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 46, in send
    raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)
durable.errors.PermanentError: refund of dismissed: charge
The above exception was the direct cause of the following exception:
Traceback (most recent call last):
  File "./durable/runtime/replay/executor.py", line 58, in execute
    result = call_handler(run)
             ^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/executor.py", line 71, in call_handler
    return _on_this_thread(run, handler, ctx, *arguments)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/executor.py", line 76, in _on_this_thread
    return call_unforked(handler, *arguments)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/forks.py", line 26, in call_unforked
    result = fn(*args)
             ^^^^^^^^^
  File "./tests/upgrade/billing.py", line 61, in refund
    ctx.step("refund", provider.send, ctx, f"refund of {charge}", trouble)
  File "./durable/runtime/replay/context.py", line 68, in call
    result = method(self, *args, **kwargs)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/context.py", line 242, in step
    return steps.step(self._run, key, Call(fn, *args, **options), steps.plain)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 27, in step
    return try_once(Attempt(run, key, call, codec, run.position_reached), perform)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 43, in try_once
    return perform(attempt)
           ^^^^^^^^^^^^^^^^
  File "./durable/runtime/replay/steps.py", line 73, in plain
    attempt.fail(error)
  File "./durable/runtime/replay/attempt.py", line 216, in fail
    raise _failure(run, self.key, text, attempts) from error
durable.errors.PermanentError: refund of dismissed: charge
', false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4f8-742d-bfd0-9cdd42d0ed7e', 'branches', 'default', 'running', 0, NULL, '[null,"hangs"]', true, '{"name": "branch in doubt"}', NULL, NULL, NULL, '2026-01-02 00:01:01.921141+00', '2026-01-02 00:01:01.920884+00', '2026-01-02 00:01:01.921141+00', '2026-01-02 00:01:02.044571+00', NULL, NULL, false, false, '0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 7865891081808676707, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c4f8-742d-bfd0-9cde8cb876f9', 'limited', 'default', 'running', 0, NULL, '"hangs"', true, '{"name": "holds a permit"}', NULL, NULL, NULL, '2026-01-02 00:01:01.92178+00', '2026-01-02 00:01:01.921535+00', '2026-01-02 00:01:01.92178+00', '2026-01-02 00:01:02.044571+00', NULL, NULL, false, false, '0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 7865891081808676707, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-bfd1-71b1-b109-c13a4dcc6356', 'blocked', 'default', 'pending', 0, NULL, NULL, true, '{"name": "blocked"}', NULL, NULL, NULL, '2026-01-02 00:01:00.601914+00', '2026-01-02 00:01:00.601901+00', '2026-01-02 00:02:02.128397+00', '2026-01-02 00:01:01.011725+00', NULL, NULL, false, true, NULL, NULL, 3, 0, 0, NULL, NULL, 'the deployed code has a mistake: InvalidDuration: duration=1 needs a unit: write "1s" for seconds, or "1ms" for milliseconds', NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, 'misuse', NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c58f-70fc-bcb3-227e436a2d24', 'order', 'default', 'running', 0, NULL, '"hangs"', true, '{"name": "child in doubt"}', NULL, NULL, NULL, '2026-01-02 00:01:02.08547+00', '2026-01-02 00:01:02.074287+00', '2026-01-02 00:01:02.08547+00', '2026-01-02 00:01:02.144017+00', NULL, NULL, false, false, '0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 6330619061650737123, 1, 0, 0, NULL, NULL, NULL, '01a2cdb6-c4f4-7303-9f73-2c0af04459b6', 'linked', NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c608-7029-b3ab-8ef037e38792', 'limited', 'default', 'waiting', 0, NULL, NULL, true, '{"name": "awaits a permit 1"}', NULL, NULL, NULL, '2026-01-02 00:01:02.194022+00', '2026-01-02 00:01:02.193575+00', NULL, '2026-01-02 00:01:02.196629+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'call', 1, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c60e-71ef-bf60-734c99afff4e', 'limited', 'default', 'waiting', 0, NULL, NULL, true, '{"name": "awaits a permit 2"}', NULL, NULL, NULL, '2026-01-02 00:01:02.199104+00', '2026-01-02 00:01:02.199069+00', NULL, '2026-01-02 00:01:02.217384+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'call', 1, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c721-7036-8026-a76eb7ff8895', 'report', 'default', 'pending', 0, NULL, '"report"', false, NULL, '{"scheduled_for": "2026-01-02T00:01:02.469018Z"}', 'schedule:report', NULL, '2026-01-02 00:01:02.475126+00', '2026-01-02 00:01:02.467967+00', '2026-01-02 00:01:02.469018+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c729-7664-8510-029b1b2ec117', 'order', 'default', 'pending', 0, NULL, NULL, true, '{"name": "pending"}', NULL, NULL, NULL, '2026-01-02 00:01:02.482509+00', '2026-01-02 00:01:02.481973+00', '2026-01-02 00:01:02.482509+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c736-7785-a069-e4b3ea0008d4', 'welcome', 'default', 'pending', 0, NULL, '"bob"', false, NULL, '{"event": "01a2cdb6-c717-7262-928d-4b86a8e6a0b3"}', NULL, NULL, '2026-01-02 00:01:02.497205+00', '2026-01-02 00:01:02.494839+00', '2026-01-02 00:01:02.497205+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, blocked_reason, parent_id, role, after_id, has_dependents, stop_status, stop_cause, result, error, error_type, traceback, discarded, reruns, last_try, cancelled_children, last_error, backoff_key, blocked_by, entity, entity_id, line_at, state_seen, generation, continued_at, needs_children_since, progress, progress_mark, stream_length, stream_mark, turn_key, deadline, redos) VALUES ('01a2cdb6-c73f-71dc-b1be-a2e45ee7f557', 'account.pay', 'default', 'cancelled', 0, NULL, NULL, true, '{"name": "withdrawn"}', NULL, NULL, NULL, '2026-01-02 00:01:02.505353+00', '2026-01-02 00:01:02.505012+00', '2026-01-02 00:01:02.505353+00', NULL, '2026-01-02 00:01:02.509801+00', NULL, false, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'Cancelled by user', NULL, NULL, false, 0, false, NULL, NULL, NULL, NULL, 'account', 'bob', '2026-01-02 00:01:02.505353+00', NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0);
INSERT INTO durable.lease_counters (id, last_token) VALUES (31, 1);
INSERT INTO durable.lease_counters (id, last_token) VALUES (52, 1);
INSERT INTO durable.lease_counters (id, last_token) VALUES (94, 1);
INSERT INTO durable.lease_counters (id, last_token) VALUES (8, 1);
INSERT INTO durable.lease_counters (id, last_token) VALUES (84, 1);
INSERT INTO durable.leases (name, token, holder, ttl, expires_at) VALUES ('durable:worker:0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 1, '46c537e9-7381-48e3-8817-47c44cb0a51e', '00:00:02', '2026-12-31 20:07:19.541465+00');
INSERT INTO durable.limits (id, name, key, concurrency, rate_count, rate_period, check_at) VALUES ('3e1fd30c-98ff-5958-9bd7-21b28de0a0a0', 'gateway', NULL, 1, NULL, NULL, '2026-01-02 00:01:03.264693+00');
INSERT INTO durable.lost_workers (id, host, pid, queues, tasks, concurrency, started_at, seen_at, lost_at) VALUES ('35f9cded-6d5f-4ea2-b438-15be4ac3ab10', 'localhost', 23125, '{lost}', '{account.pay,blocked,branches,collecting,item,limited,mapping,nightly,order,parent,redone,refund,report,secretive,streaming,tally,welcome}', 16, '2026-12-31 20:07:17.131628+00', '2026-12-31 20:07:17.12767+00', '2026-01-02 00:01:02.400386+00');
INSERT INTO durable.map_items (execution_id, wait_key, rest, child_id, concurrency, invocation) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items/results', 2, '01a2cdb6-c14d-7364-9325-3a668cda4238', 2, '{"task":"item","parent_id":"01a2cdb6-bfcc-7519-b663-d8b88af8fd62","role":"linked","meta":{"name":"mapping"},"queue":"default","checked":true,"id":"01a2cdb6-c14d-7364-9325-3a668cda4238","payload":"3","origin":{"map":["items",2]}}');
INSERT INTO durable.map_items (execution_id, wait_key, rest, child_id, concurrency, invocation) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items/results', 1, '01a2cdb6-c14d-7364-9325-3a6711514f09', 2, '{"task":"item","parent_id":"01a2cdb6-bfcc-7519-b663-d8b88af8fd62","role":"linked","meta":{"name":"mapping"},"queue":"default","checked":true,"id":"01a2cdb6-c14d-7364-9325-3a6711514f09","payload":"4","origin":{"map":["items",2]}}');
INSERT INTO durable.permits (id, limit_id, execution_id, step_key, wait_key, offered_at, claim_token, try_id) VALUES (1, '3e1fd30c-98ff-5958-9bd7-21b28de0a0a0', '01a2cdb6-c4f8-742d-bfd0-9cde8cb876f9', 'call', 'call', '2026-01-02 00:01:02.161672+00', 7865891081808676707, '01a2cdb6-c592-701f-b87b-937cd64c4d81');
INSERT INTO durable.permits (id, limit_id, execution_id, step_key, wait_key, offered_at, claim_token, try_id) VALUES (2, '3e1fd30c-98ff-5958-9bd7-21b28de0a0a0', '01a2cdb6-c608-7029-b3ab-8ef037e38792', 'call', 'call', NULL, NULL, NULL);
INSERT INTO durable.permits (id, limit_id, execution_id, step_key, wait_key, offered_at, claim_token, try_id) VALUES (3, '3e1fd30c-98ff-5958-9bd7-21b28de0a0a0', '01a2cdb6-c60e-71ef-bf60-734c99afff4e', 'call', 'call', NULL, NULL, NULL);
INSERT INTO durable.queues (name, paused) VALUES ('refunds', false);
INSERT INTO durable.queues (name, paused) VALUES ('lost', true);
INSERT INTO durable.queues (name, paused) VALUES ('default', true);
INSERT INTO durable.receipts (execution_id, event_id, key) VALUES ('01a2cdb6-bfca-7222-9d8c-60c17b485718', '01a2cdb6-bfd9-7185-9f77-e923a996a9fa', '');
INSERT INTO durable.receipts (execution_id, event_id, key) VALUES ('01a2cdb6-bfca-7222-9d8c-60c17b485718', '01a2cdb6-bfe0-760f-a969-012bbdef60eb', 'next');
INSERT INTO durable.schedules (name, declared, task, queue, payload, cron, timezone, catch_up, defined_at, fired_through, next_at, seen_at, blocked_reason, paused, last_run_id) VALUES ('paused', false, 'report', 'default', '"paused"', '0 0 * * *', 'UTC', 'latest', '2026-01-01 23:50:00.016024+00', '2026-01-02 00:01:00.73855+00', '2026-01-03 00:00:00+00', '2026-01-01 23:50:00.016024+00', NULL, true, NULL);
INSERT INTO durable.schedules (name, declared, task, queue, payload, cron, timezone, catch_up, defined_at, fired_through, next_at, seen_at, blocked_reason, paused, last_run_id) VALUES ('nightly', true, 'nightly', 'default', NULL, '0 0 * * *', 'UTC', 'latest', '2026-01-01 23:50:00.216287+00', '2026-01-02 00:01:00.805683+00', '2026-01-03 00:00:00+00', '2026-01-02 00:01:02.034359+00', NULL, false, '01a2cdb6-c0aa-7252-b324-6b45a29250bb');
INSERT INTO durable.schedules (name, declared, task, queue, payload, cron, timezone, catch_up, defined_at, fired_through, next_at, seen_at, blocked_reason, paused, last_run_id) VALUES ('report', false, 'report', 'default', '"report"', '0 0 * * *', 'UTC', 'latest', '2026-01-01 23:50:00.006045+00', '2026-01-02 00:01:00.73855+00', '2026-01-03 00:00:00+00', '2026-01-01 23:50:00.006045+00', NULL, false, '01a2cdb6-c721-7036-8026-a76eb7ff8895');
INSERT INTO durable.settings (id, clock_offset, oldest_supported) VALUES (1, '-8732:06:15.063318', '0007');
INSERT INTO durable.step_progress (execution_id, step_key, value) VALUES ('01a2cdb6-bfcf-741e-b0f9-b3c9f3b5553e', 'first', '1');
INSERT INTO durable.step_progress (execution_id, step_key, value) VALUES ('01a2cdb6-bfcf-741e-b0f9-b3c9f3b5553e', 'second', '1');
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfb1-7451-bbb7-4002fecc059c', 'charge', 0, 'step', '"owed: charge"', 'refund', '2026-01-02 00:01:00.793479+00', '2026-01-02 00:01:00.867575+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfc1-776e-9f82-91471f61c4bb', 'charge', 0, 'step', '"dismissed: charge"', 'refund', '2026-01-02 00:01:00.822618+00', '2026-01-02 00:01:00.867575+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfb1-7451-bbb7-4002fecc059c', 'nap', 1, 'sleep', NULL, NULL, '2026-01-02 00:01:00.887784+00', '2026-01-02 00:01:00.887784+00', '2026-01-02 01:01:00.887784+00', 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfc1-776e-9f82-91471f61c4bb', 'nap', 1, 'sleep', NULL, NULL, '2026-01-02 00:01:00.887784+00', '2026-01-02 00:01:00.887784+00', '2026-01-02 01:01:00.887784+00', 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcc-7519-b663-d8b705658e3b', 'charge', 0, 'step', '"refund due: charge"', 'refund', '2026-01-02 00:01:00.979822+00', '2026-01-02 00:01:01.00358+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'items', 0, 'invoke_many', '[["01a2cdb6-c160-72e7-b9a5-9b99959e3c4f", true], ["01a2cdb6-c160-72e7-b9a5-9b9aa465d82a", true]]', NULL, '2026-01-02 00:01:01.023266+00', '2026-01-02 00:01:01.023266+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items', 0, 'map', '[["01a2cdb6-c14d-7364-9325-3a63c96a445e", true], ["01a2cdb6-c14d-7364-9325-3a64d31fc207", true], ["01a2cdb6-c14d-7364-9325-3a65b8a7da0e", true], ["01a2cdb6-c14d-7364-9325-3a668cda4238", true], ["01a2cdb6-c14d-7364-9325-3a6711514f09", true]]', NULL, '2026-01-02 00:01:01.013145+00', '2026-01-02 00:01:01.013145+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcc-7519-b663-d8b705658e3b', 'nap', 1, 'sleep', NULL, NULL, '2026-01-02 00:01:01.052142+00', '2026-01-02 00:01:01.052142+00', '2026-01-02 01:01:01.052142+00', 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'each', 1, 'as_completed', NULL, NULL, '2026-01-02 00:01:01.053818+00', '2026-01-02 00:01:01.053818+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd1-71b1-b109-c13a4dcc6356', 'charge', 0, 'step', '"blocked: charge"', 'refund', '2026-01-02 00:01:01.03786+00', '2026-01-02 00:01:01.055279+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items/results', 1, 'wait_for_all', NULL, NULL, '2026-01-02 00:01:01.058489+00', NULL, NULL, 'waiting', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcf-741e-b0f9-b3c9f3b5553e', 'first', 0, 'step', '"streaming: first"', NULL, '2026-01-02 00:01:01.027881+00', '2026-01-02 00:01:01.115912+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd4-74f7-b94e-454cb416c574', 'legs', 0, 'parallel', NULL, NULL, '2026-01-02 00:01:01.209971+00', '2026-01-02 00:01:01.209971+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd5-77e4-8eb7-78ebfd2c5c51', 'child', 0, 'invoke_and_wait', NULL, NULL, '2026-01-02 00:01:01.213135+00', NULL, NULL, 'waiting', '{"task": "order", "linked": true, "execution": "01a2cdb6-c22c-72bd-8018-a7d3ada572f8"}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd4-74f7-b94e-454cb416c574', 'legs/0', 1, 'step', '"branch in backoff: 0"', 'refund', '2026-01-02 00:01:01.213865+00', '2026-01-02 00:01:01.217932+00', NULL, 'completed', '{"redos": 0, "attempts": 0, "branch_of": "legs"}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd4-74f7-b94e-454cb416c574', 'legs/1', 2, 'step', '{"error": "TimeoutError: branch in backoff: 1", "error_type": "TimeoutError", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/replay/steps.py\", line 67, in plain\n    result = attempt.call()\n             ^^^^^^^^^^^^^^\n  File \"./durable/runtime/replay/attempt.py\", line 164, in call\n    result = call_unforked(self._call.fn, *first, *self._call.args)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/forks.py\", line 26, in call_unforked\n    result = fn(*args)\n             ^^^^^^^^^\n  File \"./tests/upgrade/billing.py\", line 46, in send\n    raise {\"times out\": TimeoutError, \"refuses\": PermanentError}[trouble](what)\nTimeoutError: branch in backoff: 1\n"}', NULL, '2026-01-02 00:01:01.217715+00', NULL, '2026-01-02 00:54:27.644275+00', 'started', '{"redos": 0, "attempts": 1, "is_clean": true, "branch_of": "legs"}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd5-77e4-8eb7-78eca217da7a', 'log in', 0, 'step', '{"value":{"$durable":"SecretStr","value":"durable-secret:gAAAAABrNrX0bf6b3rfyvLbl78koupfa3jU-zM7Dq-XQAMS5UwTRTAYu8DmlI_7sDwjy4tEa-PP1RMrNNKmeV0XLWqMDyWpBrA=="},"$durable":{"stored_as":"secret","wrapped":true}}', NULL, '2026-01-02 00:01:01.232255+00', '2026-01-02 00:01:01.240275+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd5-77e4-8eb7-78eca217da7a', 'nap', 1, 'sleep', NULL, NULL, '2026-01-02 00:01:01.272837+00', '2026-01-02 00:01:01.272837+00', '2026-01-02 01:01:01.272837+00', 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd7-75b4-9333-c4fcf8dcf3da', '(state)', -1, 'state', '{"paid":[],"token":null,"$durable":{"stored_as":{"is":"object","of":"tests.upgrade.billing:Account"}}}', NULL, '2026-01-02 00:01:01.2743+00', '2026-01-02 00:01:01.2743+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c160-72e7-b9a5-9b9aa465d82a', 'item 0', 0, 'step', '"collecting: item 0"', NULL, '2026-01-02 00:01:01.263709+00', '2026-01-02 00:01:01.278264+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c14d-7364-9325-3a63c96a445e', 'item 0', 0, 'step', '"mapping: item 0"', NULL, '2026-01-02 00:01:01.266259+00', '2026-01-02 00:01:01.278264+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfd7-75b4-9333-c4fcf8dcf3da', 'pay', 0, 'step', '"first: pay"', NULL, '2026-01-02 00:01:01.277934+00', '2026-01-02 00:01:01.278264+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfca-7222-9d8c-60c17b485718', 'next', 0, 'wait_for_event', '7', NULL, '2026-01-02 00:01:01.288396+00', '2026-01-02 00:01:01.359692+00', NULL, 'completed', '{"event": "01a2cdb6-bfe0-760f-a969-012bbdef60eb", "branch": "sale", "events": ["sale"]}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'each/1', 2, 'as_completed', '{"01a2cdb6-c160-72e7-b9a5-9b9aa465d82a":{"status":"completed","result":0,"task":"item"}}', NULL, '2026-01-02 00:01:01.414917+00', '2026-01-02 00:01:01.414917+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'got 0', 3, 'step', '"collecting: got 0"', NULL, '2026-01-02 00:01:01.423194+00', '2026-01-02 00:01:01.424172+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c376-751c-9124-674024c76d56', 'refund', 0, 'step', '{"error": "PermanentError: refund of owed: charge", "error_type": "durable.errors.PermanentError", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/replay/steps.py\", line 67, in plain\n    result = attempt.call()\n             ^^^^^^^^^^^^^^\n  File \"./durable/runtime/replay/attempt.py\", line 164, in call\n    result = call_unforked(self._call.fn, *first, *self._call.args)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/forks.py\", line 26, in call_unforked\n    result = fn(*args)\n             ^^^^^^^^^\n  File \"./tests/upgrade/billing.py\", line 46, in send\n    raise {\"times out\": TimeoutError, \"refuses\": PermanentError}[trouble](what)\ndurable.errors.PermanentError: refund of owed: charge\n", "class": "durable.errors:PermanentError", "args": [{"json": "\"refund of owed: charge\""}], "attributes": {}}', NULL, '2026-01-02 00:01:01.726762+00', '2026-01-02 00:01:01.732976+00', NULL, 'failed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c389-758a-8cdc-11e5a6c36c99', 'refund', 0, 'step', '{"error": "PermanentError: refund of dismissed: charge", "error_type": "durable.errors.PermanentError", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/replay/steps.py\", line 67, in plain\n    result = attempt.call()\n             ^^^^^^^^^^^^^^\n  File \"./durable/runtime/replay/attempt.py\", line 164, in call\n    result = call_unforked(self._call.fn, *first, *self._call.args)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/forks.py\", line 26, in call_unforked\n    result = fn(*args)\n             ^^^^^^^^^\n  File \"./tests/upgrade/billing.py\", line 46, in send\n    raise {\"times out\": TimeoutError, \"refuses\": PermanentError}[trouble](what)\ndurable.errors.PermanentError: refund of dismissed: charge\n", "class": "durable.errors:PermanentError", "args": [{"json": "\"refund of dismissed: charge\""}], "attributes": {}}', NULL, '2026-01-02 00:01:01.7242+00', '2026-01-02 00:01:01.732976+00', NULL, 'failed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfc9-7525-9eca-3f5410c6bfa3', 'quote', 0, 'step', '"redone: quote"', NULL, '2026-01-02 00:01:01.722869+00', '2026-01-02 00:01:01.732976+00', NULL, 'completed', '{"redos": 1}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-bfc9-7525-9eca-3f5410c6bfa3', 'book', 1, 'step', '{"error": "PermanentError: redone: book", "error_type": "durable.errors.PermanentError", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/replay/steps.py\", line 67, in plain\n    result = attempt.call()\n             ^^^^^^^^^^^^^^\n  File \"./durable/runtime/replay/attempt.py\", line 164, in call\n    result = call_unforked(self._call.fn, *first, *self._call.args)\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/forks.py\", line 26, in call_unforked\n    result = fn(*args)\n             ^^^^^^^^^\n  File \"./tests/upgrade/billing.py\", line 46, in send\n    raise {\"times out\": TimeoutError, \"refuses\": PermanentError}[trouble](what)\ndurable.errors.PermanentError: redone: book\n", "class": "durable.errors:PermanentError", "args": [{"json": "\"redone: book\""}], "attributes": {}}', NULL, '2026-01-02 00:01:01.748413+00', '2026-01-02 00:01:01.74893+00', NULL, 'failed', '{"redos": 1}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f1-719e-a7ff-a004b792db4e', 'charge', 0, 'step', NULL, 'refund', '2026-01-02 00:01:02.071105+00', NULL, NULL, 'started', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f3-7603-bef8-ae3635d2550a', 'charge', 0, 'step', NULL, 'refund', '2026-01-02 00:01:02.075537+00', NULL, NULL, 'started', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f4-7303-9f73-2c0af04459b6', 'child', 0, 'invoke_and_wait', NULL, NULL, '2026-01-02 00:01:02.078636+00', NULL, NULL, 'waiting', '{"task": "order", "linked": true, "execution": "01a2cdb6-c58f-70fc-bcb3-227e436a2d24"}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f8-742d-bfd0-9cdd42d0ed7e', 'legs', 0, 'parallel', NULL, NULL, '2026-01-02 00:01:02.080067+00', '2026-01-02 00:01:02.080067+00', NULL, 'completed', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f8-742d-bfd0-9cdd42d0ed7e', 'legs/1', 2, 'step', NULL, 'refund', '2026-01-02 00:01:02.091623+00', NULL, NULL, 'started', '{"redos": 0, "attempts": 0, "branch_of": "legs"}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f8-742d-bfd0-9cdd42d0ed7e', 'legs/0', 1, 'step', '"branch in doubt: 0"', 'refund', '2026-01-02 00:01:02.086632+00', '2026-01-02 00:01:02.101316+00', NULL, 'completed', '{"redos": 0, "attempts": 0, "branch_of": "legs"}', true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c58f-70fc-bcb3-227e436a2d24', 'charge', 0, 'step', NULL, 'refund', '2026-01-02 00:01:02.162683+00', NULL, NULL, 'started', NULL, true);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail, binding) VALUES ('01a2cdb6-c4f9-77e1-9d97-d250a6b83448', 'charge', 0, 'step', NULL, 'refund', '2026-01-02 00:01:02.188928+00', NULL, NULL, 'started', NULL, true);
INSERT INTO durable.stream_items (execution_id, number, generation, step_key, value, replaces) VALUES ('01a2cdb6-bfcf-741e-b0f9-b3c9f3b5553e', 1, 1, 'first', '"first from 0"', NULL);
INSERT INTO durable.stream_items (execution_id, number, generation, step_key, value, replaces) VALUES ('01a2cdb6-bfcf-741e-b0f9-b3c9f3b5553e', 2, 1, 'second', '"second from 0"', NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at, armed_at) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items/results', '01a2cdb6-c14d-7364-9325-3a64d31fc207', 'items/results', NULL, NULL, NULL, NULL, NULL, 'item', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at, armed_at) VALUES ('01a2cdb6-bfcd-720a-b8ac-350ac2c39016', 'each', '01a2cdb6-c160-72e7-b9a5-9b99959e3c4f', 'each', NULL, NULL, NULL, NULL, NULL, 'item', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at, armed_at) VALUES ('01a2cdb6-bfd5-77e4-8eb7-78ebfd2c5c51', 'child', '01a2cdb6-c22c-72bd-8018-a7d3ada572f8', 'child', NULL, NULL, NULL, NULL, NULL, 'order', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at, armed_at) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items/results', '01a2cdb6-c14d-7364-9325-3a63c96a445e', 'items/results', NULL, NULL, NULL, NULL, NULL, 'item', 'completed', '0', '2026-01-02 00:01:01.359761+00', NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at, armed_at) VALUES ('01a2cdb6-bfcc-7519-b663-d8b88af8fd62', 'items/results', '01a2cdb6-c14d-7364-9325-3a65b8a7da0e', 'items/results', NULL, NULL, NULL, NULL, NULL, 'item', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at, armed_at) VALUES ('01a2cdb6-c4f4-7303-9f73-2c0af04459b6', 'child', '01a2cdb6-c58f-70fc-bcb3-227e436a2d24', 'child', NULL, NULL, NULL, NULL, NULL, 'order', NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('account.pay', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('blocked', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('branches', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('collecting', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('item', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('limited', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('mapping', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('nightly', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('order', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('parent', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('redone', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('refund', 'refunds', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('report', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('secretive', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('streaming', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('tally', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('welcome', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.triggers (fingerprint, task, event, tags, seen_at) VALUES ('1cbfcabf-ae2d-5715-cf9f-4f2a03792389', 'welcome', 'signed up', '{}', '2026-01-02 00:01:02.021825+00');
INSERT INTO durable.workers (id, lease_name, host, pid, queues, tasks, concurrency, started_at, stuck_at) VALUES ('0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 'durable:worker:0a3b8fe0-8fa9-4ddf-9b4c-a2d05bdf1355', 'localhost', 23125, '{default}', '{account.pay,blocked,branches,collecting,item,limited,mapping,nightly,order,parent,redone,refund,report,secretive,streaming,tally,welcome}', 8, '2026-12-31 20:07:17.037032+00', NULL);
SELECT pg_catalog.setval('durable.open_turns_id_seq', 2, true);
SELECT pg_catalog.setval('durable.permits_id_seq', 3, true);
ALTER TABLE ONLY durable.bookmarks
    ADD CONSTRAINT bookmarks_pkey PRIMARY KEY (execution_id, source_id, since);
ALTER TABLE ONLY durable.declarations
    ADD CONSTRAINT declarations_pkey PRIMARY KEY (task, what);
ALTER TABLE ONLY durable.durable_version
    ADD CONSTRAINT durable_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY durable.entities
    ADD CONSTRAINT entities_pkey PRIMARY KEY (name, id);
ALTER TABLE ONLY durable.event_retentions
    ADD CONSTRAINT event_retentions_pkey PRIMARY KEY (seconds);
ALTER TABLE ONLY durable.event_terms
    ADD CONSTRAINT event_terms_pkey PRIMARY KEY (term, emitted_at, event_id);
ALTER TABLE ONLY durable.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.executions
    ADD CONSTRAINT executions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.firings
    ADD CONSTRAINT firings_pkey PRIMARY KEY (task, event_id);
ALTER TABLE ONLY durable.lease_counters
    ADD CONSTRAINT lease_counters_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (name);
ALTER TABLE ONLY durable.limit_starts
    ADD CONSTRAINT limit_starts_pkey PRIMARY KEY (limit_id, counts_until);
ALTER TABLE ONLY durable.limits
    ADD CONSTRAINT limits_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.lost_workers
    ADD CONSTRAINT lost_workers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.map_items
    ADD CONSTRAINT map_items_pkey PRIMARY KEY (execution_id, wait_key, rest);
ALTER TABLE ONLY durable.open_turns
    ADD CONSTRAINT open_turns_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.permits
    ADD CONSTRAINT permits_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.queues
    ADD CONSTRAINT queues_pkey PRIMARY KEY (name);
ALTER TABLE ONLY durable.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (execution_id, event_id);
ALTER TABLE ONLY durable.retention_changes
    ADD CONSTRAINT retention_changes_pkey PRIMARY KEY (task);
ALTER TABLE ONLY durable.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (name, declared);
ALTER TABLE ONLY durable.settings
    ADD CONSTRAINT settings_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.starts
    ADD CONSTRAINT starts_pkey PRIMARY KEY (task, started_at);
ALTER TABLE ONLY durable.step_progress
    ADD CONSTRAINT step_progress_pkey PRIMARY KEY (execution_id, step_key);
ALTER TABLE ONLY durable.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (execution_id, key);
ALTER TABLE ONLY durable.stream_items
    ADD CONSTRAINT stream_items_pkey PRIMARY KEY (execution_id, number);
ALTER TABLE ONLY durable.subscriptions
    ADD CONSTRAINT subscriptions_pkey PRIMARY KEY (execution_id, key, source_id);
ALTER TABLE ONLY durable.tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY durable.throttles
    ADD CONSTRAINT throttles_pkey PRIMARY KEY (task, key);
ALTER TABLE ONLY durable.triggers
    ADD CONSTRAINT triggers_pkey PRIMARY KEY (fingerprint, task);
ALTER TABLE ONLY durable.worker_retentions
    ADD CONSTRAINT worker_retentions_pkey PRIMARY KEY (worker_id, task);
ALTER TABLE ONLY durable.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX bookmarks_shapes ON durable.bookmarks USING btree (event, shape);
CREATE INDEX bookmarks_source ON durable.bookmarks USING btree (source_id, ahead_at);
CREATE INDEX events_addressed ON durable.events USING btree (emitted_at, id) WHERE (recipient_id IS NOT NULL);
CREATE INDEX events_broadcast ON durable.events USING btree (emitted_at, id) WHERE (recipient_id IS NULL);
CREATE UNIQUE INDEX events_dedupe ON durable.events USING btree (name, dedupe_key) WHERE ((dedupe_key IS NOT NULL) AND (recipient_id IS NULL));
CREATE UNIQUE INDEX events_dedupe_addressed ON durable.events USING btree (recipient_id, name, dedupe_key) WHERE ((dedupe_key IS NOT NULL) AND (recipient_id IS NOT NULL));
CREATE INDEX events_undelivered ON durable.events USING btree (tried_at NULLS FIRST, id) WHERE (NOT delivered);
CREATE INDEX events_undelivered_by_name ON durable.events USING btree (name, emitted_at, id) WHERE (NOT delivered);
CREATE INDEX events_unindexed ON durable.events USING btree (name, emitted_at) WHERE (tags IS NULL);
CREATE INDEX executions_arrivals ON durable.executions USING btree (run_at) WHERE ((line_at IS NOT NULL) AND (run_at IS NOT NULL) AND (ended_at IS NULL));
CREATE INDEX executions_blocked ON durable.executions USING btree (task) WHERE (blocked_reason IS NOT NULL);
CREATE INDEX executions_by_entity ON durable.executions USING btree (entity_id, entity, id) WHERE (entity_id IS NOT NULL);
CREATE INDEX executions_children ON durable.executions USING btree (parent_id) WHERE (parent_id IS NOT NULL);
CREATE INDEX executions_deadlines ON durable.executions USING btree (deadline) WHERE ((deadline IS NOT NULL) AND (ended_at IS NULL) AND (stop_status IS NULL));
CREATE UNIQUE INDEX executions_dedupe ON durable.executions USING btree (dedupe_key, task, COALESCE(entity_id, ''::text), holds_key) WHERE (dedupe_key IS NOT NULL);
CREATE INDEX executions_ended ON durable.executions USING btree (ended_at) WHERE (ended_at IS NOT NULL);
CREATE INDEX executions_lines ON durable.executions USING btree (entity, entity_id, line_at NULLS FIRST, id) WHERE ((entity IS NOT NULL) AND (ended_at IS NULL));
CREATE INDEX executions_meta ON durable.executions USING gin (meta) WHERE (meta IS NOT NULL);
CREATE INDEX executions_open_ticks ON durable.executions USING btree (dedupe_key) WHERE ((dedupe_key IS NOT NULL) AND (holds_key IS NULL) AND (ended_at IS NULL));
CREATE INDEX executions_owed ON durable.executions USING btree (id) WHERE ((role = 'compensation'::text) AND (status = 'failed'::text));
CREATE INDEX executions_ready ON durable.executions USING btree (queue, task, (((resuming)::integer + (2 * ((turn_key IS NOT NULL))::integer))), ((- priority)), run_at, id) WHERE ready;
CREATE INDEX executions_ready_by_group ON durable.executions USING btree (task, queue, "group", ((- priority)), run_at, id) WHERE (ready AND (((octet_length(task) + octet_length(queue)) + octet_length("group")) <= 2600));
CREATE INDEX executions_removable ON durable.executions USING btree (remove_at, id) WHERE (remove_at IS NOT NULL);
CREATE INDEX executions_running ON durable.executions USING btree (task) WHERE (worker_id IS NOT NULL);
CREATE INDEX executions_successors ON durable.executions USING btree (after_id) WHERE (after_id IS NOT NULL);
CREATE INDEX executions_timers ON durable.executions USING btree (run_at, queue, status) WHERE ((NOT ready) AND (status = ANY (ARRAY['pending'::text, 'waiting'::text])) AND (after_id IS NULL));
CREATE INDEX executions_turns ON durable.executions USING btree (task, queue, resuming, ((- priority)), turn_key, run_at, id) WHERE (ready AND (turn_key IS NOT NULL));
CREATE INDEX executions_unsuccessful ON durable.executions USING btree (id) WHERE (status = ANY (ARRAY['failed'::text, 'cancelled'::text]));
CREATE INDEX firings_event ON durable.firings USING btree (event_id);
CREATE INDEX limit_starts_expiry ON durable.limit_starts USING btree (counts_until);
CREATE INDEX limits_due ON durable.limits USING btree (check_at);
CREATE INDEX permits_held ON durable.permits USING btree (limit_id) WHERE (claim_token IS NOT NULL);
CREATE INDEX permits_of_execution ON durable.permits USING btree (execution_id, step_key);
CREATE INDEX permits_offered ON durable.permits USING btree (limit_id, offered_at) WHERE ((offered_at IS NOT NULL) AND (claim_token IS NULL));
CREATE INDEX permits_waiting ON durable.permits USING btree (limit_id, id) WHERE (offered_at IS NULL);
CREATE INDEX schedules_due ON durable.schedules USING btree (next_at);
CREATE INDEX stream_items_by_step ON durable.stream_items USING btree (execution_id, generation, step_key) WHERE (step_key IS NOT NULL);
CREATE INDEX subscriptions_armed ON durable.subscriptions USING btree (source_id, since, armed_at) WHERE (armed_at IS NOT NULL);
CREATE INDEX subscriptions_shapes ON durable.subscriptions USING btree (event, shape) WHERE (event IS NOT NULL);
CREATE INDEX subscriptions_source ON durable.subscriptions USING btree (source_id);
CREATE INDEX throttles_until ON durable.throttles USING btree (until);
ALTER TABLE ONLY durable.bookmarks
    ADD CONSTRAINT bookmarks_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.map_items
    ADD CONSTRAINT map_items_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.permits
    ADD CONSTRAINT permits_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.receipts
    ADD CONSTRAINT receipts_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.step_progress
    ADD CONSTRAINT step_progress_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.steps
    ADD CONSTRAINT steps_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.stream_items
    ADD CONSTRAINT stream_items_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.subscriptions
    ADD CONSTRAINT subscriptions_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.worker_retentions
    ADD CONSTRAINT worker_retentions_worker_id_fkey FOREIGN KEY (worker_id) REFERENCES durable.workers(id) ON DELETE CASCADE;
