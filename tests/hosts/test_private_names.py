"""The undocumented names of libraries that durable uses, for want of a public interface.

A minor release of a library may change any of them. The test beside each name then fails.
"""

import ast
import re

from tests.support.projects import ROOT

PRIVATE = {
    "Alembic": {
        "run_name_filters": "test_autogenerate_leaves_our_tables_alone_and_still_sees_the_hosts",
        "revision_map": "test_the_models_equal_the_migrated_schema",
        "upgrade_from_script": "test_the_models_equal_the_migrated_schema",
        "downgrade_from_script": "test_bare_results_go_up_down_and_up_and_replay_as_themselves",
    },
    "asgiref": {
        "_storage": "test_an_atomic_around_asyncio_run_is_refused",
        **dict.fromkeys(
            ("threadlocal", "main_event_loop", "main_event_loop_pid", "task_context"),
            "test_a_plain_handlers_async_steps_share_one_loop_and_its_connection",
        ),
        **dict.fromkeys(
            ("context_to_thread_executor", "thread_sensitive_context"),
            "test_other_aliases_and_the_async_orm_are_undone_with_a_failed_try",
        ),
    },
    "asyncio": dict.fromkeys(
        ("_context", "_ready"), "test_the_order_holds_however_deep_the_code_that_awaits_each_step"
    ),
    "asyncio's timers": dict.fromkeys(
        ("_scheduled", "_callback"), "test_it_blocks_the_execution_and_no_later_step_starts"
    ),
    "dateutil": {"_filename": "test_a_zone_of_dateutil_comes_back_by_its_name"},
    "Django": {
        "NO_DB_ALIAS": "test_the_sites_own_tests_pass_and_its_test_database_is_dropped",
        "_connections": "test_an_atomic_around_asyncio_run_is_refused",
        "_return_value": "test_a_task_runs_and_its_result_can_be_read",
        "connect": "test_nothing_that_a_run_leaves_in_its_session_reaches_the_next",
        "get_connection_params": "test_a_task_runs_and_its_result_can_be_read",
        "inc_thread_sharing": "test_other_aliases_and_the_async_orm_are_undone_with_a_failed_try",
        "needs_rollback": "test_a_caught_database_error_does_not_pass_for_a_commit",
        "run_and_clear_commit_hooks": "test_with_autocommit_off_steps_and_the_handlers_end_commit",
        "validate_no_broken_transaction": "test_a_step_whose_transaction_cannot_commit_fails",
        "closed_in_transaction": "test_leaving_the_steps_transaction_is_refused_and_keeps_nothing",
        "rollback_exc": "test_a_caught_error_of_the_orm_fails_the_step_and_is_no_misuse",
    },
    "psycopg": {
        "_pool": "test_a_pool_under_the_engine_keeps_its_connections_as_they_were",
        **dict.fromkeys(
            ("error_from_result", "generators"),
            "test_a_call_that_was_rolled_back_is_made_by_the_replay_that_commits",
        ),
        **dict.fromkeys(
            ("_commit_gen", "_rollback_gen"), "test_an_ordinary_ending_is_followed_by_no_question"
        ),
        "lock": "test_a_copied_connection_has_the_role_of_the_pools",
        "wait": "test_a_worker_replaces_connections_that_stay_silent_for_good",
    },
    "pydantic": {
        "__pydantic_complete__": "test_awkward_types_come_back",
        "__pydantic_config__": "test_a_typed_dict_that_has_a_config_is_validated_by_it",
        "__pydantic_decorators__": "test_a_models_own_validator_judges_a_changed_state",
        "__pydantic_fields__": "test_a_pydantic_dataclass_is_stored_by_its_aliases",
        "__pydantic_fields_set__": "test_a_dropped_field_is_still_unset_after_a_rollback",
        "__pydantic_extra__": "test_a_value_comes_back_as_it_was_without_being_validated_again",
        "__pydantic_serializer__": "test_awkward_types_come_back",
        "__pydantic_validator__": "test_a_pydantic_dataclass_is_stored_by_its_aliases",
        **dict.fromkeys(
            ("__private_attributes__", "__pydantic_post_init__", "__pydantic_private__"),
            "test_attributes_beside_the_fields_come_back",
        ),
    },
    # The kinds of a tool's stored outcome.
    "Pydantic AI": {
        "tool_return": "test_a_compensation_is_given_what_the_tool_returned",
        **dict.fromkeys(
            ("approval_required", "model_retry", "tool_failed"),
            "test_a_call_that_the_tool_refused_is_not_undone",
        ),
    },
    "SQLAlchemy": {
        "_Session__binds": "test_a_session_bound_by_class_is_joined_unless_that_is_ambiguous",
        "_async_soft_close": "test_the_function_works_in_the_steps_transaction",
        **dict.fromkeys(
            ("await_only", "in_greenlet"), "test_a_statement_that_waits_frees_the_loop"
        ),
        "_creator": "test_a_creator_of_one_connection_does_not_share_it_with_us",
        **dict.fromkeys(
            ("_create_connection", "_has_events", "greenlet_spawn"),
            "test_a_step_hears_the_async_engines_listeners",
        ),
        "_max_overflow": "test_async_steps_that_empty_the_pool_are_rerun_and_do_not_stop_the_loop",
        "format_savepoint": "test_its_savepoints_do_not_hide_the_callers",
        "_invoke_creator": "test_a_creator_of_one_connection_does_not_share_it_with_us",
        "createfunc": "test_every_bind_is_undone_with_a_failed_try_and_one_database_has_one_commit",
        "dispatch": "test_a_hook_added_late_is_used_and_our_bounds_stay_ours",
    },
    "waitress": dict.fromkeys(
        ("pull_trigger", "task_dispatcher", "wasyncore"),
        "test_a_taken_port_is_named_and_is_free_again_afterwards",
    ),
}
LISTED = {name: test for names in PRIVATE.values() for name, test in names.items()}
# Flask documents the first, and the rest are the standard library's.
NOT_LISTED = {
    "_get_current_object",
    "_asdict",
    "_current_frames",
    "_field_defaults",
    "_initializing",
    "_is_protocol",
}


def texts(folder):
    return [path.read_text() for path in (ROOT / folder).rglob("*.py")]


def test_each_name_is_still_used_and_has_its_test():
    used = set(re.findall(r"\w+", " ".join(texts("durable"))))
    tests = set(re.findall(r"^def (test_\w+)", "\n".join(texts("tests")), re.MULTILINE))
    assert (LISTED.keys() - used, {*LISTED.values()} - tests) == (set(), set())


def test_no_other_private_attribute_is_used():
    own, used = set(), set()
    for node in (node for text in texts("durable") for node in ast.walk(ast.parse(text))):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                used.add(name)
    private = {name for name in used - own if re.match("_[^_]|__pydantic", name)}
    assert private - NOT_LISTED - LISTED.keys() == set()
