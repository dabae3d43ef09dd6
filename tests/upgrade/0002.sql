CREATE SCHEMA durable;
CREATE TABLE durable.durable_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE durable.events (
    id uuid NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    payload json,
    tags jsonb NOT NULL,
    recipient_id uuid,
    dedupe_key text COLLATE pg_catalog."C",
    meta jsonb,
    origin jsonb,
    emitted_at timestamp with time zone NOT NULL,
    triggered boolean DEFAULT false NOT NULL,
    delivered boolean DEFAULT false NOT NULL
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
    obstacle text,
    parent_id uuid,
    role text,
    after_id uuid,
    entangled boolean DEFAULT false NOT NULL,
    stop_status text,
    stop_cause text,
    result json,
    error text,
    error_type text,
    traceback text,
    CONSTRAINT claim_has_an_owner CHECK (((worker_id IS NOT NULL) = (claim_token IS NOT NULL))),
    CONSTRAINT claimed_while_running CHECK (((status = 'running'::text) = (claim_token IS NOT NULL))),
    CONSTRAINT flagged_only_while_running CHECK (((stop_status IS NULL) OR (claim_token IS NOT NULL))),
    CONSTRAINT ready_only_if_due CHECK (((NOT ready) OR ((status = 'pending'::text) AND (run_at IS NOT NULL) AND (after_id IS NULL)))),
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
CREATE SEQUENCE durable.lease_tokens
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
CREATE TABLE durable.leases (
    name text NOT NULL COLLATE pg_catalog."C",
    token bigint NOT NULL,
    holder uuid NOT NULL,
    ttl interval NOT NULL,
    expires_at timestamp with time zone NOT NULL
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
    seen_at timestamp with time zone NOT NULL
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
    CONSTRAINT only_success_is_compensated CHECK (((compensate IS NULL) OR (status = 'completed'::text))),
    CONSTRAINT step_stamped_once_decided CHECK (((status <> 'waiting'::text) = (ended_at IS NOT NULL))),
    CONSTRAINT step_status_is_known CHECK ((status = ANY (ARRAY['waiting'::text, 'completed'::text, 'failed'::text, 'cancelled'::text, 'timed_out'::text])))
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
CREATE TABLE durable.workers (
    id uuid NOT NULL,
    lease_name text NOT NULL COLLATE pg_catalog."C",
    host text NOT NULL,
    pid integer NOT NULL,
    queues text[] NOT NULL,
    tasks text[] NOT NULL,
    concurrency integer NOT NULL,
    started_at timestamp with time zone NOT NULL
);
INSERT INTO durable.durable_version (version_num) VALUES ('0002');
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, triggered, delivered) VALUES ('01a2c645-f26e-7634-9f7c-c93ea6ad9f2e', 'line', '{"size":"L","price":"2.50"}', '{"86812075a20a0564": "e89b39795d1f110a44ac697b6c0c3747", "c7cbbec4855df3aa": "2e1fcab8458347a10cdd070e12fcdc58"}', NULL, NULL, NULL, NULL, '2026-12-30 09:26:42.548799+00', true, true);
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, triggered, delivered) VALUES ('01a2c645-f767-730d-b666-06f535b8f534', 'line', '{"size":"L","price":"3"}', '{"86812075a20a0564": "4437e7753aacfebcbf0af8fccfdd215f", "c7cbbec4855df3aa": "2e1fcab8458347a10cdd070e12fcdc58"}', NULL, NULL, NULL, NULL, '2026-12-30 09:26:44.816866+00', false, false);
INSERT INTO durable.events (id, name, payload, tags, recipient_id, dedupe_key, meta, origin, emitted_at, triggered, delivered) VALUES ('01a2c645-f76a-7088-a7b0-71271a1adc4a', 'signed up', 'null', '{}', NULL, NULL, NULL, NULL, '2026-12-30 09:26:44.819722+00', false, false);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f229-743c-9c4c-6c578927e593', 'child', 'default', 'completed', 0, NULL, '0', true, '{"name": "completed"}', NULL, NULL, NULL, '2026-12-30 09:26:42.47488+00', '2026-12-30 09:26:42.474439+00', '2026-12-30 09:26:42.47488+00', '2026-12-30 09:26:42.74652+00', '2026-12-30 09:26:42.822881+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, '{"size":"L","price":"2.50"}', NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f20a-7542-8058-97dd22fd6311', 'sleeping', 'default', 'waiting', 0, NULL, '{"orderId":7,"lines":[{"size":"L","price":"2.50"}],"placed_at":"2026-01-01T00:00:00Z","extra":null}', true, '{"name": "sleeping"}', NULL, NULL, NULL, '2026-12-30 09:26:42.461699+00', '2026-12-30 09:26:42.459836+00', '2026-12-30 10:26:42.848886+00', '2026-12-30 09:26:42.74652+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'nap', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f223-72ac-91b6-7c14c9880961', 'sleeping', 'default', 'waiting', 0, NULL, '{"orderId":7,"lines":[{"size":"L","price":{"$durable":"Decimal","value":"2.50"}}],"placed_at":{"$durable":"datetime","value":["2026-01-01T00:00:00+00:00",null,0]},"extra":{"$durable":"tuple","value":[{"$durable":"Decimal","value":"1.0"}]}}', true, '{"name": "tagged"}', NULL, NULL, NULL, '2026-12-30 09:26:42.472058+00', '2026-12-30 09:26:42.471471+00', '2026-12-30 10:26:42.848886+00', '2026-12-30 09:26:42.74652+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'nap', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f22c-72be-8219-24ed389ea79d', 'caught', 'default', 'waiting', 0, NULL, 'null', true, '{"name": "caught"}', NULL, NULL, NULL, '2026-12-30 09:26:42.47682+00', '2026-12-30 09:26:42.476487+00', '2026-12-30 10:26:42.848886+00', '2026-12-30 09:26:42.74652+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'nap', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f24e-74fd-acc4-c733aa5cd535', 'parent', 'default', 'cancelled', 0, NULL, 'null', true, '{"name": "cancelled parent"}', NULL, NULL, NULL, '2026-12-30 09:26:42.5107+00', '2026-12-30 09:26:42.510646+00', NULL, '2026-12-30 09:26:42.917991+00', '2026-12-30 09:26:43.364642+00', NULL, false, true, NULL, NULL, 2, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, 'Cancelled by user', NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f244-766d-b0b2-617bfea75dba', 'racer', 'default', 'waiting', 0, NULL, 'null', true, '{"name": "racer"}', NULL, NULL, NULL, '2026-12-30 09:26:42.501414+00', '2026-12-30 09:26:42.50136+00', '2026-12-30 10:26:43.02898+00', '2026-12-30 09:26:42.861871+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'race', 1, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f22e-77a8-b533-1457804a5bca', 'backing_off', 'default', 'pending', 0, NULL, 'null', true, '{"name": "backing_off"}', NULL, NULL, NULL, '2026-12-30 09:26:42.481556+00', '2026-12-30 09:26:42.481102+00', '2026-12-30 10:14:05.559374+00', '2026-12-30 09:26:42.823676+00', NULL, NULL, false, false, NULL, NULL, 1, 1, 0, 'call', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'OSError', 'OSError', 'Traceback (most recent call last):
  File "./durable/runtime/stepping.py", line 79, in _attempt
    value, write = _call(run, call, call.args, codec, fields)
                   ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/stepping.py", line 93, in _call
    result = call.fn(*args)
             ^^^^^^^^^^^^^^
  File "./tests/upgrade/shop.py", line 54, in flaky
    raise error
OSError
');
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f248-70cf-b76a-26fd4747a0e0', 'saga', 'default', 'waiting', 0, NULL, '"sleeps"', true, '{"name": "to be cancelled"}', NULL, NULL, NULL, '2026-12-30 09:26:42.505056+00', '2026-12-30 09:26:42.505001+00', '2026-12-30 10:26:42.966964+00', '2026-12-30 09:26:42.872569+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'nap', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f3f0-77f9-9be0-c49da60833db', 'child', 'default', 'completed', 0, NULL, '0', true, '{"name": "cancelled parent"}', NULL, NULL, NULL, '2026-12-30 09:26:42.97752+00', '2026-12-30 09:26:42.964758+00', '2026-12-30 09:26:42.97752+00', '2026-12-30 09:26:43.031569+00', '2026-12-30 09:26:43.120734+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2c645-f24e-74fd-acc4-c733aa5cd535', 'linked', NULL, true, NULL, NULL, '{"size":"L","price":"2.50"}', NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f4b8-704d-a821-e0907035f529', 'child', 'default', 'waiting', 0, NULL, '"1h"', true, '{"name": "parent"}', NULL, NULL, NULL, '2026-12-30 09:26:43.130456+00', '2026-12-30 09:26:43.128911+00', '2026-12-30 10:26:43.163611+00', '2026-12-30 09:26:43.138988+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'nap', NULL, NULL, '01a2c645-f23e-716d-a00d-4ac02bc075fc', 'linked', NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f39b-70d1-8302-5a43c9540e6d', 'child', 'default', 'completed', 0, NULL, '0', true, '{"name": "parent"}', NULL, NULL, NULL, '2026-12-30 09:26:42.91482+00', '2026-12-30 09:26:42.892245+00', '2026-12-30 09:26:42.91482+00', '2026-12-30 09:26:43.016256+00', '2026-12-30 09:26:43.083874+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2c645-f23e-716d-a00d-4ac02bc075fc', 'linked', NULL, true, NULL, NULL, '{"size":"L","price":"2.50"}', NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f250-7271-ae3f-a49aaf615e81', 'saga', 'default', 'failed', 0, NULL, '"sleeps"', true, '{"name": "superseded"}', NULL, 'order', NULL, '2026-12-30 09:26:42.534858+00', '2026-12-30 09:26:42.512957+00', '2026-12-30 10:26:43.014409+00', '2026-12-30 09:26:42.917991+00', '2026-12-30 09:26:43.378345+00', NULL, false, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, 'supersede', NULL, 'superseded by reinvoke', NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f241-7485-8768-9452b7d223a0', 'listener', 'default', 'waiting', 0, NULL, 'null', true, '{"name": "listener"}', NULL, NULL, NULL, '2026-12-30 09:26:42.498898+00', '2026-12-30 09:26:42.498403+00', NULL, '2026-12-30 09:26:42.861871+00', NULL, NULL, false, true, NULL, NULL, 1, 0, 0, 'next 0', 1, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f246-757a-9633-dff8d589a824', 'misread', 'default', 'pending', 0, NULL, 'null', true, '{"name": "misread"}', NULL, NULL, NULL, '2026-12-30 09:26:42.503333+00', '2026-12-30 09:26:42.503283+00', '2026-12-30 09:27:44.55663+00', '2026-12-30 09:26:42.872569+00', NULL, NULL, false, true, NULL, NULL, 2, 0, 0, NULL, NULL, 'the deployed code cannot read it: step "quote" is not a valid int (Input should be a valid integer, unable to parse string as an integer)', NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f4b8-704d-a821-e08f2248b05f', 'child', 'default', 'completed', 0, NULL, '0', true, '{"name": "parent"}', NULL, NULL, NULL, '2026-12-30 09:26:43.130456+00', '2026-12-30 09:26:43.128911+00', '2026-12-30 09:26:43.130456+00', '2026-12-30 09:26:43.138988+00', '2026-12-30 09:26:43.204963+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2c645-f23e-716d-a00d-4ac02bc075fc', 'linked', NULL, true, NULL, NULL, '{"size":"L","price":"2.50"}', NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f23e-716d-a00d-4ac02bc075fc', 'parent', 'default', 'waiting', 0, NULL, 'null', true, '{"name": "parent"}', NULL, NULL, NULL, '2026-12-30 09:26:42.495313+00', '2026-12-30 09:26:42.494791+00', NULL, '2026-12-30 09:26:42.823676+00', NULL, NULL, false, true, NULL, NULL, 2, 0, 0, 'all', 1, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f24c-75cd-a889-049bae994521', 'saga', 'default', 'cancelled', 0, NULL, '"sleeps"', true, '{"name": "cancelled"}', NULL, NULL, NULL, '2026-12-30 09:26:42.508775+00', '2026-12-30 09:26:42.508728+00', '2026-12-30 10:26:42.966964+00', '2026-12-30 09:26:42.872569+00', '2026-12-30 09:26:43.339764+00', NULL, false, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'Cancelled by user', NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f24a-7280-91d5-173d52f0554c', 'saga', 'default', 'failed', 0, NULL, '"fails"', true, '{"name": "to be retried"}', NULL, NULL, NULL, '2026-12-30 09:26:42.506942+00', '2026-12-30 09:26:42.506896+00', '2026-12-30 09:26:42.506942+00', '2026-12-30 09:26:42.872569+00', '2026-12-30 09:26:43.083874+00', NULL, false, false, NULL, NULL, 1, 1, 0, 'ship', NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, 'PermanentError: no stock', 'durable.errors.PermanentError', 'Traceback (most recent call last):
  File "./durable/runtime/stepping.py", line 79, in _attempt
    value, write = _call(run, call, call.args, codec, fields)
                   ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/stepping.py", line 93, in _call
    result = call.fn(*args)
             ^^^^^^^^^^^^^^
  File "./tests/upgrade/shop.py", line 54, in flaky
    raise error
durable.errors.PermanentError: no stock
The above exception was the direct cause of the following exception:
Traceback (most recent call last):
  File "./durable/runtime/executing.py", line 29, in execute
    result = task.handler(ctx, *arguments)
             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./tests/upgrade/shop.py", line 98, in saga
    return ctx.step("ship", world.flaky, "ship", PermanentError("no stock"))
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/context.py", line 116, in step
    result: R = stepping.step(self, call, transactional=False)
                ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/stepping.py", line 74, in step
    return attempt(run, call, codec, fields)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "./durable/runtime/stepping.py", line 83, in _attempt
    _fail(run, call, error)
  File "./durable/runtime/stepping.py", line 168, in _fail
    raise _failure(run, call.key, text) from error
durable.errors.PermanentError: no stock
');
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f497-71c2-84f6-88e043991006', 'refund', 'refunds', 'pending', 0, NULL, '{"size":"L","price":"2.50"}', true, '{"name": "to be retried"}', '{"order": 0, "compensates": "charge"}', NULL, NULL, '2026-12-30 09:26:43.096863+00', '2026-12-30 09:26:43.037727+00', '2026-12-30 09:26:43.096863+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, '01a2c645-f24a-7280-91d5-173d52f0554c', 'compensation', NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f4d4-7142-9d75-ee91c5ea3549', 'child', 'default', 'completed', 0, NULL, '0', true, '{"name": "cancelled parent"}', NULL, NULL, NULL, '2026-12-30 09:26:43.174478+00', '2026-12-30 09:26:43.16343+00', '2026-12-30 09:26:43.174478+00', '2026-12-30 09:26:43.178528+00', '2026-12-30 09:26:43.23364+00', NULL, false, false, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2c645-f24e-74fd-acc4-c733aa5cd535', 'linked', NULL, true, NULL, NULL, '{"size":"L","price":"2.50"}', NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f591-70fa-aacc-050d7aac49a0', 'refund', 'refunds', 'pending', 0, NULL, '{"size":"L","price":"2.50"}', true, '{"name": "cancelled"}', '{"order": 0, "compensates": "charge"}', NULL, NULL, '2026-12-30 09:26:43.350033+00', '2026-12-30 09:26:43.312002+00', '2026-12-30 09:26:43.350033+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, '01a2c645-f24c-75cd-a889-049bae994521', 'compensation', NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f4d4-7142-9d75-ee92e5377b27', 'child', 'default', 'cancelled', 0, NULL, '"1h"', true, '{"name": "cancelled parent"}', NULL, NULL, NULL, '2026-12-30 09:26:43.174478+00', '2026-12-30 09:26:43.16343+00', '2026-12-30 10:26:43.218028+00', '2026-12-30 09:26:43.178528+00', '2026-12-30 09:26:43.364642+00', NULL, false, true, NULL, NULL, 1, 0, 0, NULL, NULL, NULL, '01a2c645-f24e-74fd-acc4-c733aa5cd535', 'linked', NULL, true, NULL, 'parent', NULL, 'Cancelled by user', NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f5b3-768c-b336-0f7968214cb7', 'refund', 'refunds', 'pending', 0, NULL, '{"size":"L","price":"2.50"}', true, '{"name": "superseded"}', '{"order": 0, "compensates": "charge"}', NULL, NULL, '2026-12-30 09:26:43.38032+00', '2026-12-30 09:26:43.369284+00', '2026-12-30 09:26:43.38032+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, '01a2c645-f250-7271-ae3f-a49aaf615e81', 'compensation', NULL, true, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f5a8-72ac-904e-506581596414', 'saga', 'default', 'pending', 0, NULL, '"sleeps"', true, '{"name": "successor"}', NULL, 'order', true, '2026-12-30 09:26:43.3868+00', '2026-12-30 09:26:43.369284+00', '2026-12-30 09:26:43.3868+00', NULL, NULL, NULL, false, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, '01a2c645-f5b3-768c-b336-0f7968214cb7', false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f695-776f-bb8a-0f2880d6c1c5', 'saga', 'default', 'running', 0, NULL, '"hangs"', true, '{"name": "running"}', NULL, NULL, NULL, '2026-12-30 09:26:44.618807+00', '2026-12-30 09:26:44.615949+00', '2026-12-30 09:26:44.618807+00', '2026-12-30 09:26:44.741081+00', NULL, NULL, false, false, '92091511-6de6-4a26-9b06-537540501e80', 8594081210822511531, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f6a5-70ac-8377-97abef94c84a', 'saga', 'default', 'running', 0, NULL, '"hangs"', true, '{"name": "flagged"}', NULL, NULL, NULL, '2026-12-30 09:26:44.62439+00', '2026-12-30 09:26:44.623864+00', '2026-12-30 09:26:44.62439+00', '2026-12-30 09:26:44.741081+00', NULL, NULL, false, false, '92091511-6de6-4a26-9b06-537540501e80', 8594081210822511531, 1, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, 'cancelled', NULL, NULL, 'Cancelled by user', NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f73f-7473-88b4-8a88f16bc34e', 'optional', 'default', 'pending', 0, NULL, 'null', false, '{"name": "pending"}', NULL, NULL, NULL, '2026-12-30 09:26:44.780854+00', '2026-12-30 09:26:44.77938+00', '2026-12-30 09:26:44.780854+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f746-7473-9b3a-39c5a601b60a', 'optional', 'default', 'pending', 0, NULL, '5', false, '{"name": "delayed"}', NULL, NULL, NULL, '2026-12-30 09:26:44.785361+00', '2026-12-30 09:26:44.785045+00', '2026-12-30 10:26:44.785361+00', NULL, NULL, NULL, false, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.executions (id, task, queue, status, priority, "group", payload, payload_checked, meta, origin, dedupe_key, holds_key, created_at, events_since, run_at, started_at, ended_at, remove_at, ready, resuming, worker_id, claim_token, runs, attempts, losses, step_key, awaiting, obstacle, parent_id, role, after_id, entangled, stop_status, stop_cause, result, error, error_type, traceback) VALUES ('01a2c645-f74b-7669-b490-103a554f60c4', 'sleeping', 'default', 'pending', 0, NULL, '{"orderId":7,"lines":[{"size":"L","price":"2.50"}],"placed_at":"2026-01-01T00:00:00Z","extra":null}', false, '{"name": "by name"}', NULL, NULL, NULL, '2026-12-30 09:26:44.788142+00', '2026-12-30 09:26:44.787854+00', '2026-12-30 09:26:44.788142+00', NULL, NULL, NULL, true, false, NULL, NULL, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, false, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.leases (name, token, holder, ttl, expires_at) VALUES ('durable:worker:92091511-6de6-4a26-9b06-537540501e80', 3, '22f70ebb-2cc7-4d61-a6cd-828bfcfbe28b', '00:00:01', '2026-12-30 09:26:44.686907+00');
INSERT INTO durable.queues (name, paused) VALUES ('default', false);
INSERT INTO durable.queues (name, paused) VALUES ('refunds', false);
INSERT INTO durable.receipts (execution_id, event_id, key) VALUES ('01a2c645-f241-7485-8768-9452b7d223a0', '01a2c645-f26e-7634-9f7c-c93ea6ad9f2e', 'first');
INSERT INTO durable.schedules (name, declared, task, queue, payload, cron, timezone, catch_up, defined_at, fired_through, next_at, seen_at) VALUES ('hourly', false, 'optional', NULL, 'null', '0 * * * *', 'UTC', 'latest', '2026-12-30 09:26:44.801889+00', '2026-12-30 09:26:44.801889+00', '2026-12-30 10:00:00+00', '2026-12-30 09:26:44.801889+00');
INSERT INTO durable.settings (id, clock_offset, oldest_supported) VALUES (1, '00:00:01', '0002');
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f229-743c-9c4c-6c578927e593', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:42.782529+00', '2026-12-30 09:26:42.782529+00', '2026-12-30 09:26:42.782529+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f20a-7542-8058-97dd22fd6311', 'typed', 0, 'step', '[{"size":"L","price":"2.50"}]', NULL, '2026-12-30 09:26:42.782149+00', '2026-12-30 09:26:42.782529+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f223-72ac-91b6-7c14c9880961', 'typed', 0, 'step', '[{"size":"L","price":"2.50"}]', NULL, '2026-12-30 09:26:42.791635+00', '2026-12-30 09:26:42.791858+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f20a-7542-8058-97dd22fd6311', 'plain', 1, 'step', '{"$durable":"dict","value":[[1,{"$durable":"tuple","value":[{"$durable":"UUID","value":"00000000-0000-0000-0000-000000000007"},{"$durable":"bytes","value":"AA=="}]}]]}', NULL, '2026-12-30 09:26:42.800654+00', '2026-12-30 09:26:42.800936+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f223-72ac-91b6-7c14c9880961', 'plain', 1, 'step', '{"$durable":"dict","value":[[1,{"$durable":"tuple","value":[{"$durable":"UUID","value":"00000000-0000-0000-0000-000000000007"},{"$durable":"bytes","value":"AA=="}]}]]}', NULL, '2026-12-30 09:26:42.81148+00', '2026-12-30 09:26:42.811769+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f22c-72be-8219-24ed389ea79d', 'declined', 0, 'step', '{"error": "Declined: declined: 51", "error_type": "tests.upgrade.shop.Declined", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/stepping.py\", line 79, in _attempt\n    value, write = _call(run, call, call.args, codec, fields)\n                   ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/stepping.py\", line 93, in _call\n    result = call.fn(*args)\n             ^^^^^^^^^^^^^^\n  File \"./tests/upgrade/shop.py\", line 54, in flaky\n    raise error\ntests.upgrade.shop.Declined: declined: 51\n", "class": "tests.upgrade.shop:Declined", "args": [{"json": "\"declined: 51\""}], "attributes": {"code": {"json": "51"}, "line": {"json": "{\"size\":\"L\",\"price\":\"2.50\"}", "of": "tests.upgrade.shop:Line"}}}', NULL, '2026-12-30 09:26:42.809981+00', '2026-12-30 09:26:42.811769+00', NULL, 'failed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f22c-72be-8219-24ed389ea79d', 'broken', 1, 'step', '{"error": "KeyError: ''card''", "error_type": "KeyError", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/stepping.py\", line 79, in _attempt\n    value, write = _call(run, call, call.args, codec, fields)\n                   ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/stepping.py\", line 93, in _call\n    result = call.fn(*args)\n             ^^^^^^^^^^^^^^\n  File \"./tests/upgrade/shop.py\", line 54, in flaky\n    raise error\nKeyError: ''card''\n"}', NULL, '2026-12-30 09:26:42.820099+00', '2026-12-30 09:26:42.820727+00', NULL, 'failed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f20a-7542-8058-97dd22fd6311', 'nap', 2, 'sleep', NULL, NULL, '2026-12-30 09:26:42.848886+00', '2026-12-30 09:26:42.848886+00', '2026-12-30 10:26:42.848886+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f223-72ac-91b6-7c14c9880961', 'nap', 2, 'sleep', NULL, NULL, '2026-12-30 09:26:42.848886+00', '2026-12-30 09:26:42.848886+00', '2026-12-30 10:26:42.848886+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f22c-72be-8219-24ed389ea79d', 'nap', 2, 'sleep', NULL, NULL, '2026-12-30 09:26:42.848886+00', '2026-12-30 09:26:42.848886+00', '2026-12-30 10:26:42.848886+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f244-766d-b0b2-617bfea75dba', 'yes', 0, 'subscribe', '"approved"', NULL, '2026-12-30 09:26:42.872175+00', '2026-12-30 09:26:42.872175+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f244-766d-b0b2-617bfea75dba', 'no', 1, 'subscribe', '"refused"', NULL, '2026-12-30 09:26:42.892594+00', '2026-12-30 09:26:42.892594+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f246-757a-9633-dff8d589a824', 'quote', 0, 'step', '"text"', NULL, '2026-12-30 09:26:42.903559+00', '2026-12-30 09:26:42.903649+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f248-70cf-b76a-26fd4747a0e0', 'charge', 0, 'step', '{"size":"L","price":"2.50"}', 'refund', '2026-12-30 09:26:42.903442+00', '2026-12-30 09:26:42.903649+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24c-75cd-a889-049bae994521', 'charge', 0, 'step', '{"size":"L","price":"2.50"}', 'refund', '2026-12-30 09:26:42.909787+00', '2026-12-30 09:26:42.910005+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24a-7280-91d5-173d52f0554c', 'charge', 0, 'step', '{"size":"L","price":"2.50"}', 'refund', '2026-12-30 09:26:42.909838+00', '2026-12-30 09:26:42.910005+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f246-757a-9633-dff8d589a824', 'nap', 1, 'sleep', NULL, NULL, '2026-12-30 09:26:42.966964+00', '2026-12-30 09:26:42.966964+00', '2026-12-30 09:26:43.966964+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f248-70cf-b76a-26fd4747a0e0', 'nap', 1, 'sleep', NULL, NULL, '2026-12-30 09:26:42.966964+00', '2026-12-30 09:26:42.966964+00', '2026-12-30 10:26:42.966964+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24c-75cd-a889-049bae994521', 'nap', 1, 'sleep', NULL, NULL, '2026-12-30 09:26:42.966964+00', '2026-12-30 09:26:42.966964+00', '2026-12-30 10:26:42.966964+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24a-7280-91d5-173d52f0554c', 'ship', 1, 'step', '{"error": "PermanentError: no stock", "error_type": "durable.errors.PermanentError", "traceback": "Traceback (most recent call last):\n  File \"./durable/runtime/stepping.py\", line 79, in _attempt\n    value, write = _call(run, call, call.args, codec, fields)\n                   ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"./durable/runtime/stepping.py\", line 93, in _call\n    result = call.fn(*args)\n             ^^^^^^^^^^^^^^\n  File \"./tests/upgrade/shop.py\", line 54, in flaky\n    raise error\ndurable.errors.PermanentError: no stock\n", "class": "durable.errors:PermanentError", "args": [{"json": "\"no stock\""}], "attributes": {}}', NULL, '2026-12-30 09:26:42.975336+00', '2026-12-30 09:26:42.996775+00', NULL, 'failed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f250-7271-ae3f-a49aaf615e81', 'charge', 0, 'step', '{"size":"L","price":"2.50"}', 'refund', '2026-12-30 09:26:43.005019+00', '2026-12-30 09:26:43.005265+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f250-7271-ae3f-a49aaf615e81', 'nap', 1, 'sleep', NULL, NULL, '2026-12-30 09:26:43.014409+00', '2026-12-30 09:26:43.014409+00', '2026-12-30 10:26:43.014409+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f241-7485-8768-9452b7d223a0', 'first', 0, 'wait_for_event', '{"size":"L","price":"2.50"}', NULL, '2026-12-30 09:26:42.910939+00', '2026-12-30 09:26:43.021553+00', NULL, 'completed', '{"event": "01a2c645-f26e-7634-9f7c-c93ea6ad9f2e", "branch": "line"}');
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f39b-70d1-8302-5a43c9540e6d', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:43.024632+00', '2026-12-30 09:26:43.024632+00', '2026-12-30 09:26:43.024632+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f244-766d-b0b2-617bfea75dba', 'race', 2, 'wait_for_any', NULL, NULL, '2026-12-30 09:26:43.02898+00', NULL, '2026-12-30 10:26:43.02898+00', 'waiting', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f3f0-77f9-9be0-c49da60833db', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:43.040532+00', '2026-12-30 09:26:43.040532+00', '2026-12-30 09:26:43.040532+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f241-7485-8768-9452b7d223a0', 'next 0', 1, 'wait_for_event', NULL, NULL, '2026-12-30 09:26:43.077381+00', NULL, NULL, 'waiting', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f23e-716d-a00d-4ac02bc075fc', 'first', 0, 'invoke_and_wait', '{"size":"L","price":"2.50"}', NULL, '2026-12-30 09:26:42.894041+00', '2026-12-30 09:26:43.083874+00', NULL, 'completed', '{"task": "child", "linked": true, "execution": "01a2c645-f39b-70d1-8302-5a43c9540e6d"}');
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24e-74fd-acc4-c733aa5cd535', 'first', 0, 'invoke_and_wait', '{"size":"L","price":"2.50"}', NULL, '2026-12-30 09:26:42.966964+00', '2026-12-30 09:26:43.120734+00', NULL, 'completed', '{"task": "child", "linked": true, "execution": "01a2c645-f3f0-77f9-9be0-c49da60833db"}');
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f23e-716d-a00d-4ac02bc075fc', 'both', 1, 'invoke_many', '[["01a2c645-f4b8-704d-a821-e08f2248b05f", true], ["01a2c645-f4b8-704d-a821-e0907035f529", true]]', NULL, '2026-12-30 09:26:43.129159+00', '2026-12-30 09:26:43.129159+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f23e-716d-a00d-4ac02bc075fc', 'all', 2, 'wait_for_all', NULL, NULL, '2026-12-30 09:26:43.136+00', NULL, NULL, 'waiting', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f4b8-704d-a821-e0907035f529', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:43.163611+00', '2026-12-30 09:26:43.163611+00', '2026-12-30 10:26:43.163611+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24e-74fd-acc4-c733aa5cd535', 'both', 1, 'invoke_many', '[["01a2c645-f4d4-7142-9d75-ee91c5ea3549", true], ["01a2c645-f4d4-7142-9d75-ee92e5377b27", true]]', NULL, '2026-12-30 09:26:43.164997+00', '2026-12-30 09:26:43.164997+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f4b8-704d-a821-e08f2248b05f', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:43.164997+00', '2026-12-30 09:26:43.164997+00', '2026-12-30 09:26:43.164997+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f24e-74fd-acc4-c733aa5cd535', 'all', 2, 'wait_for_all', NULL, NULL, '2026-12-30 09:26:43.178444+00', NULL, NULL, 'waiting', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f4d4-7142-9d75-ee91c5ea3549', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:43.217178+00', '2026-12-30 09:26:43.217178+00', '2026-12-30 09:26:43.217178+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f4d4-7142-9d75-ee92e5377b27', 'nap', 0, 'sleep', NULL, NULL, '2026-12-30 09:26:43.218028+00', '2026-12-30 09:26:43.218028+00', '2026-12-30 10:26:43.218028+00', 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f695-776f-bb8a-0f2880d6c1c5', 'charge', 0, 'step', '{"size":"L","price":"2.50"}', 'refund', '2026-12-30 09:26:44.756664+00', '2026-12-30 09:26:44.756892+00', NULL, 'completed', NULL);
INSERT INTO durable.steps (execution_id, key, "position", kind, result, compensate, started_at, ended_at, deadline, status, detail) VALUES ('01a2c645-f6a5-70ac-8377-97abef94c84a', 'charge', 0, 'step', '{"size":"L","price":"2.50"}', 'refund', '2026-12-30 09:26:44.759154+00', '2026-12-30 09:26:44.759298+00', NULL, 'completed', NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at) VALUES ('01a2c645-f244-766d-b0b2-617bfea75dba', 'no', '89383fdc-2fad-c6cf-da20-9c2098ad2929', 'race', 'refused', NULL, '{}', '', '2026-12-30 09:26:42.50136+00', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at) VALUES ('01a2c645-f244-766d-b0b2-617bfea75dba', 'yes', 'cc07c847-9ea7-27cc-70e8-8ae6ad16917f', 'race', 'approved', NULL, '{}', '', '2026-12-30 09:26:42.50136+00', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at) VALUES ('01a2c645-f241-7485-8768-9452b7d223a0', 'next 0', '8faca0ab-4df0-8a08-f0f2-3988a6d18607', 'next 0', 'line', '{"size":"L"}', '{"c7cbbec4855df3aa": "2e1fcab8458347a10cdd070e12fcdc58"}', 'c7cbbec4855df3aa', '2026-12-30 09:26:42.498403+00', NULL, NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at) VALUES ('01a2c645-f23e-716d-a00d-4ac02bc075fc', 'all', '01a2c645-f4b8-704d-a821-e0907035f529', 'all', NULL, NULL, NULL, NULL, NULL, 'child', NULL, NULL, NULL);
INSERT INTO durable.subscriptions (execution_id, key, source_id, wait_key, event, match, tags, shape, since, task, status, outcome, ended_at) VALUES ('01a2c645-f23e-716d-a00d-4ac02bc075fc', 'all', '01a2c645-f4b8-704d-a821-e08f2248b05f', 'all', NULL, NULL, NULL, NULL, NULL, 'child', 'completed', '{"size":"L","price":"2.50"}', '2026-12-30 09:26:43.204963+00');
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('backing_off', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('caught', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('child', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('listener', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('misread', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('optional', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('parent', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('racer', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('refund', 'refunds', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('saga', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('sleeping', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.tasks (name, queue, remove_on_complete, remove_on_fail, dead_letter, concurrency, group_concurrency, rate_count, rate_period, window_opens, window_closes, window_timezone, batch_size, batch_wait) VALUES ('welcome', 'default', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO durable.triggers (fingerprint, task, event, tags, seen_at) VALUES ('1cbfcabf-ae2d-5715-cf9f-4f2a03792389', 'welcome', 'signed up', '{}', '2026-12-30 09:26:44.412706+00');
INSERT INTO durable.workers (id, lease_name, host, pid, queues, tasks, concurrency, started_at) VALUES ('92091511-6de6-4a26-9b06-537540501e80', 'durable:worker:92091511-6de6-4a26-9b06-537540501e80', 'localhost', 21532, '{default}', '{refund,saga}', 2, '2026-12-30 09:26:43.693289+00');
SELECT pg_catalog.setval('durable.lease_tokens', 3, true);
ALTER TABLE ONLY durable.durable_version
    ADD CONSTRAINT durable_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY durable.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.executions
    ADD CONSTRAINT executions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.firings
    ADD CONSTRAINT firings_pkey PRIMARY KEY (task, event_id);
ALTER TABLE ONLY durable.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (name);
ALTER TABLE ONLY durable.queues
    ADD CONSTRAINT queues_pkey PRIMARY KEY (name);
ALTER TABLE ONLY durable.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (execution_id, event_id);
ALTER TABLE ONLY durable.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (name, declared);
ALTER TABLE ONLY durable.settings
    ADD CONSTRAINT settings_pkey PRIMARY KEY (id);
ALTER TABLE ONLY durable.starts
    ADD CONSTRAINT starts_pkey PRIMARY KEY (task, started_at);
ALTER TABLE ONLY durable.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (execution_id, key);
ALTER TABLE ONLY durable.subscriptions
    ADD CONSTRAINT subscriptions_pkey PRIMARY KEY (execution_id, key, source_id);
ALTER TABLE ONLY durable.tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY durable.throttles
    ADD CONSTRAINT throttles_pkey PRIMARY KEY (task, key);
ALTER TABLE ONLY durable.triggers
    ADD CONSTRAINT triggers_pkey PRIMARY KEY (fingerprint, task);
ALTER TABLE ONLY durable.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX events_by_age ON durable.events USING btree (emitted_at, id);
CREATE INDEX events_by_name ON durable.events USING btree (name, emitted_at, id) WHERE (recipient_id IS NULL);
CREATE INDEX events_by_recipient ON durable.events USING btree (recipient_id) WHERE (recipient_id IS NOT NULL);
CREATE INDEX events_by_tags ON durable.events USING gin (tags jsonb_path_ops) WITH (fastupdate=off) WHERE (recipient_id IS NULL);
CREATE UNIQUE INDEX events_dedupe ON durable.events USING btree (name, dedupe_key) WHERE (dedupe_key IS NOT NULL);
CREATE INDEX events_undelivered ON durable.events USING btree (triggered, id) WHERE (NOT delivered);
CREATE INDEX executions_children ON durable.executions USING btree (parent_id) WHERE (parent_id IS NOT NULL);
CREATE UNIQUE INDEX executions_dedupe ON durable.executions USING btree (dedupe_key, task, holds_key) WHERE (dedupe_key IS NOT NULL);
CREATE INDEX executions_ended ON durable.executions USING btree (ended_at) WHERE (ended_at IS NOT NULL);
CREATE INDEX executions_meta ON durable.executions USING gin (meta) WHERE (meta IS NOT NULL);
CREATE INDEX executions_obstructed ON durable.executions USING btree (task) WHERE (obstacle IS NOT NULL);
CREATE INDEX executions_ready ON durable.executions USING btree (queue, task, resuming, ((- priority)), run_at, id) WHERE ready;
CREATE INDEX executions_ready_by_group ON durable.executions USING btree (task, queue, "group", ((- priority)), run_at, id) WHERE (ready AND ("group" IS NOT NULL));
CREATE INDEX executions_removable ON durable.executions USING btree (remove_at, id) WHERE (remove_at IS NOT NULL);
CREATE INDEX executions_running ON durable.executions USING btree (task) WHERE (worker_id IS NOT NULL);
CREATE INDEX executions_successors ON durable.executions USING btree (after_id) WHERE (after_id IS NOT NULL);
CREATE INDEX executions_timers ON durable.executions USING btree (run_at, queue, status) WHERE ((NOT ready) AND (status = ANY (ARRAY['pending'::text, 'waiting'::text])) AND (after_id IS NULL));
CREATE INDEX executions_unsuccessful ON durable.executions USING btree (id) WHERE (status = ANY (ARRAY['failed'::text, 'cancelled'::text]));
CREATE INDEX firings_event ON durable.firings USING btree (event_id);
CREATE INDEX receipts_unread ON durable.receipts USING btree (event_id) WHERE (key IS NULL);
CREATE INDEX schedules_due ON durable.schedules USING btree (next_at);
CREATE INDEX subscriptions_shapes ON durable.subscriptions USING btree (event, shape) WHERE (event IS NOT NULL);
CREATE INDEX subscriptions_source ON durable.subscriptions USING btree (source_id);
CREATE INDEX throttles_until ON durable.throttles USING btree (until);
ALTER TABLE ONLY durable.receipts
    ADD CONSTRAINT receipts_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.steps
    ADD CONSTRAINT steps_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
ALTER TABLE ONLY durable.subscriptions
    ADD CONSTRAINT subscriptions_execution_id_fkey FOREIGN KEY (execution_id) REFERENCES durable.executions(id) ON DELETE CASCADE;
