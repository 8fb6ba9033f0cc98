//! Invalid input is rejected with an error that names the cause, and no data is lost.

use runtree::{FailureKind, Status};
use runtree_core::{
    Id,
    schema::{Commit, FORMAT_VERSION, RecordKind, encode_record},
};
use runtree_tests::{TestEnvironment, on_both_backends};

use crate::FIXTURE_BINARY;

const UNKNOWN_RUN_ID: &str = "01a00000-0000-8000-8000-000000000000";

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn invalid_submit_is_rejected_and_creates_no_run(env: TestEnvironment) {
        env.write_file(
            "runtree.toml",
            "[activity.invoice]\ncommand = ['cat']\nrequired = ['customer']",
        );
        env.write_file("large.json", &format!("\"{}\"", "x".repeat(1 << 20)));
        env.write_file("some-bad.jsonl", "{\"customer\": \"a\"}\n{\"customer\": \" \"}\n");
        let deep_input = "[".repeat(101) + &"]".repeat(101);
        let long_name = "n".repeat(129);
        for (arguments, expected_message) in [
            (
                &["start", "echo", "--input", "{\"a\": 1,}"][..],
                "malformed JSON: trailing comma at line 1 column 9",
            ),
            (&["start", "echo", "--input", "@missing.json"], "cannot read missing.json"),
            (&["start", "echo", "--input", "@large.json"], "limit of 1048576 bytes"),
            (&["start", "echo", "--input", &deep_input], "limit of 100 levels"),
            (&["start", "add-fife"], "unknown activity `add-fife`; the nearest is `add-five`"),
            (&["start", &long_name], "the limit is 128"),
            (
                &["start", "invoice", "--input", "{\"costumer\": 1}"],
                "requires an input object with `customer`",
            ),
            (&["start", "invoice", "--each", "some-bad.jsonl"], "input 2: `invoice` requires"),
            (&["start", "echo", "--delay", "soon"], "not a duration"),
            (&["start", "echo", "--key", ""], "the key is empty"),
            (&["queue", "echo"], "needs --after"),
            (&["queue", "echo", "--after", UNKNOWN_RUN_ID], "there is no run"),
            (
                &["queue", "echo", "--after", UNKNOWN_RUN_ID, "--when", "never"],
                "success, failure, always",
            ),
            (&["wait", "12"], "is not a run id"),
            (&["progress", "1", "2"], "only inside an activity"),
            (&["worker", "--only", "ecko"], "the nearest is `echo`"),
        ] {
            env.run_cli(arguments).await.expect_failure(2, expected_message);
        }
        for subcommand in ["wait", "show", "tree", "logs", "cancel", "retry"] {
            env.run_cli(&[subcommand, UNKNOWN_RUN_ID])
                .await
                .expect_failure(2, &format!("there is no run {UNKNOWN_RUN_ID}"));
        }
        assert!(env.list_runs().await.is_empty());
    }

    async fn input_of_the_wrong_type_fails_its_run_without_a_retry(env: TestEnvironment) {
        env.run_cli(&["run", "retried", "--input", r#"[{"Mark": 7}]"#])
            .await
            .expect_failure(1, "[0].Mark: invalid type: integer `7`");
        let run = env.list_runs().await.remove(0);
        assert_eq!(run.status, Status::Failed);
        assert_eq!(run.attempt, 1);
        assert_eq!(run.input.as_str(), r#"[{"Mark":7}]"#);
        assert_eq!(run.error.unwrap().kind, FailureKind::InvalidInput);
    }

    async fn newer_storage_format_is_rejected(env: TestEnvironment) {
        let puts = vec![(
            RecordKind::Format.to_key(Id::default()),
            encode_record(1, &(FORMAT_VERSION + 1)),
        )];
        env.connect_store().await.commit(&Commit { puts, ..Commit::default() }).await.unwrap();
        env.run_cli(&["list"]).await.expect_failure(2, "upgrade runtree");
    }
}

#[tokio::test]
async fn invalid_setting_is_named_in_the_error() {
    for (variable, value, expected_message) in [
        ("RUNTREE_LEESE", "5s", "the nearest is RUNTREE_LEASE"),
        ("RUNTREE_REDIS_URI", "redis://x", "the nearest is RUNTREE_REDIS_URL"),
        ("RUNTREE_LEASE", "15", "RUNTREE_LEASE: \"15\" is not a duration"),
        ("RUNTREE_REDIS_URL", "redis://127.0.0.1:1", "RUNTREE_AMQP_URL is not"),
        ("RUNTREE_CONFIG", "nowhere.toml", "cannot read nowhere.toml"),
        ("RUNTREE_DATA", "", "there is no store"),
    ] {
        let mut env = TestEnvironment::with_urls(None, FIXTURE_BINARY).await;
        env.set_variable("RUNTREE_SERVICE_HOST", "ignored");
        env.set_variable(variable, value);
        env.run_cli(&["worker"]).await.expect_failure(2, expected_message);
        assert!(!env.get_path(".runtree").exists());
    }
}

#[tokio::test]
async fn newer_or_corrupt_embedded_database_is_rejected() {
    let mut env = TestEnvironment::with_urls(None, FIXTURE_BINARY).await;
    let database = rusqlite::Connection::open(env.get_database_path().unwrap()).unwrap();
    database.pragma_update(None, "user_version", FORMAT_VERSION + 1).unwrap();
    env.run_cli(&["list"]).await.expect_failure(2, "upgrade runtree");
    env.write_file("data/damaged.db", &"not a database ".repeat(100));
    env.set_variable("RUNTREE_NAMESPACE", "damaged");
    env.run_cli(&["list"]).await.expect_failure(2, "not a database");
}
