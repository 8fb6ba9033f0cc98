//! Tests the `sequence` and `follow-up` examples, in Rust and as command activities, in one process
//! and on three workers. The `loan` example has its own module.

mod loan;

use std::time::Duration;

use runtree::Status;
use runtree_tests::{TestEnvironment, on_both_backends};

const SEQUENCE_BINARY: &str = env!("CARGO_BIN_EXE_sequence");
const FOLLOW_UP_BINARY: &str = env!("CARGO_BIN_EXE_follow-up");
/// Each process estimates the state store's clock to within one round trip.
const MAX_CLOCK_SKEW: Duration = Duration::from_millis(250);

/// Configures `env` to run the command activities of `example`. `binary` serves as `runtree`, and
/// must be the other example's, which registers no activity of the same name.
fn use_command_activities(env: &mut TestEnvironment, example: &str, binary: &str) {
    env.binary = binary.into();
    env.set_variable(
        "RUNTREE_CONFIG",
        format!("{}/{example}/runtree.toml", env!("CARGO_MANIFEST_DIR")),
    );
}

async fn check_sequence_example(env: &TestEnvironment) {
    let input = r#"{"count": 3, "text": "Demo"}"#;
    assert_eq!(
        env.run_cli(&["run", "sequence", "--input", input]).await.expect_success(),
        "[6,7,8]"
    );

    let _workers = env.start_workers(3, &["--slots", "1"]).await;
    let parent_id = env.run_cli(&["start", "sequence", "--input", input]).await.parse_run_id();
    env.client.wait_family(parent_id).await.unwrap();
    let tree = env.client.tree(parent_id).await.unwrap();
    let children: Vec<_> = tree.children.into_iter().map(|child| child.run).collect();
    let outputs: Vec<_> = children.iter().map(|child| child.output.as_str()).collect();
    assert_eq!(outputs, ["6", "7", "8", r#""DemoActivity""#]);
    assert!(children.is_sorted_by(|previous, next| {
        previous.attempt == 1 && previous.ended_at < Some(next.created_at + MAX_CLOCK_SKEW)
    }));
}

async fn check_follow_up_example(mut env: TestEnvironment) {
    let database_path = env.get_path("entries.db");
    env.set_variable("ENTRIES_DB", database_path.to_str().unwrap());
    let build_input = |name: &str, should_fail| {
        serde_json::json!({"entry": name, "date": "2027-01-31", "fail": should_fail}).to_string()
    };
    env.run_cli(&["run", "record", "--input", &build_input("a", false)]).await.expect_success();
    env.run_cli(&["run", "record", "--input", &build_input("b", true)])
        .await
        .expect_failure(1, "b was refused");

    let _workers = env.start_workers(3, &[]).await;
    // The children are `confirm`, `reverse` and `audit`.
    for (name, should_fail, expected_statuses) in [
        ("c", false, [Status::Succeeded, Status::Skipped, Status::Succeeded]),
        ("d", true, [Status::Skipped, Status::Succeeded, Status::Succeeded]),
    ] {
        let input = build_input(name, should_fail);
        let parent_id = env.run_cli(&["start", "record", "--input", &input]).await.parse_run_id();
        assert_eq!(env.wait_for_child_statuses(parent_id).await, expected_statuses);
    }

    let db = rusqlite::Connection::open(database_path).unwrap();
    let sql = "SELECT group_concat(concat_ws(' ', entry, date, state, audit), ', ' ORDER BY entry) FROM entries";
    assert_eq!(
        db.query_one(sql, [], |row| row.get::<_, String>(0)).unwrap(),
        "a 2027-01-31 confirmed succeeded, b 2027-01-31 reversed failed, \
         c 2027-01-31 confirmed succeeded, d 2027-01-31 reversed failed"
    );
}

on_both_backends! {
    binary = SEQUENCE_BINARY;

    async fn sequence_example_runs_in_rust(env: TestEnvironment) {
        check_sequence_example(&env).await;
    }

    async fn sequence_example_runs_as_command_activities(mut env: TestEnvironment) {
        use_command_activities(&mut env, "sequence", FOLLOW_UP_BINARY);
        check_sequence_example(&env).await;
    }

    async fn follow_up_example_runs_in_rust(mut env: TestEnvironment) {
        env.binary = FOLLOW_UP_BINARY.into();
        check_follow_up_example(env).await;
    }

    async fn follow_up_example_runs_as_command_activities(mut env: TestEnvironment) {
        use_command_activities(&mut env, "follow-up", SEQUENCE_BINARY);
        check_follow_up_example(env).await;
    }
}
