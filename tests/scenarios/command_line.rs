//! The subcommands of the command line.

use runtree::{RunId, Status};
use runtree_tests::{CommandOutput, TestEnvironment, on_both_backends};
use rustix::process::Signal;
use serde_json::json;

use crate::FIXTURE_BINARY;

const ACTIVITY_UUID: &str = "0b0f6c1e-5d0a-4f0e-9a57-3c1d2e4b6a88";

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn subcommands_cover_a_run_from_submit_to_retry(env: TestEnvironment) {
        let start_arguments =
            ["start", "play", "--key", "k", "--input", r#"[{"Start": []}, "Fail"]"#];
        let id = env.run_cli(&start_arguments).await.expect_success();
        assert_eq!(env.run_cli(&start_arguments).await.expect_success(), id);
        env.run_cli(&["start", "play", "--key", "k", "--input", "[]"])
            .await
            .expect_failure(2, "has another input");
        let queued_id = env
            .run_cli(&["queue", "add-five", "--input", "-1", "--after", &id, "--when", "failure"])
            .await
            .expect_success();
        env.run_cli(&["wait", &id, "--timeout", "100ms"]).await.expect_failure(3, "still waiting");
        env.run_cli(&["retry", &id]).await.expect_failure(2, "is pending");

        let _processes = (
            env.start_worker(&["--no-coordinator", "--name", "w1"]).await,
            env.spawn_cli(&["coordinator"]),
        );
        let stdout = env.run_cli(&["wait", &id, &queued_id]).await.expect_success();
        assert_eq!(stdout, "failed\nsucceeded");
        let run = env.run_cli(&["show", &id, "--json"]).await.parse_json();
        assert_eq!(run["error"], json!({"kind": "error", "message": "told to fail"}));
        assert_eq!(run["key"], "k");
        assert_eq!(run["worker"], "w1");
        assert_eq!(run["root"], id);
        let stdout = env.run_cli(&["show", &queued_id]).await.expect_success();
        assert!(stdout.contains(&format!("{id} (queue on failure)")));
        let tree = env.run_cli(&["tree", &id, "--json"]).await.parse_json();
        assert_eq!(tree["children"][0]["output"], json!(4));
        assert_eq!(tree["children"][1]["link"], json!("start"));
        let stdout = env.run_cli(&["tree", &id]).await.expect_success();
        assert!(stdout.contains("├─ add-five  succeeded"));

        env.run_cli(&["retry", &id]).await.expect_failure(2, &queued_id);
        let retried_run =
            env.run_cli(&["retry", &id, "--from-start", "--json"]).await.parse_json();
        assert_eq!(retried_run["retry_of"], id);
        let retried_id: RunId = retried_run["id"].as_str().unwrap().parse().unwrap();
        assert_eq!(env.wait_for_child_statuses(retried_id).await, [Status::Succeeded]);
        env.run_cli(&["call", "play", "--input", r#"["Fail"]"#])
            .await
            .expect_failure(1, "told to fail");
        let stdout = env
            .run_cli(&["call", "add-five", "--input", "1", "--delay", "50ms"])
            .await
            .expect_success();
        assert_eq!(stdout, "6");
        let delayed_id = env.run_cli(&["start", "echo", "--delay", "1h"]).await.expect_success();
        assert_eq!(env.run_cli(&["cancel", &delayed_id]).await.expect_success(), "cancelled");

        let count_runs = async |filter: &[&str]| {
            let arguments = [&["list"], filter].concat();
            env.run_cli(&arguments).await.expect_success().lines().count()
        };
        assert_eq!(count_runs(&[]).await, 8);
        assert_eq!(count_runs(&["--status", "failed"]).await, 3);
        assert_eq!(count_runs(&["--activity", "add-five"]).await, 2);
        let stdout = env.run_cli(&["list", "--key", "k"]).await.expect_success();
        let listed_ids = Vec::from_iter(stdout.lines().filter_map(|line| line.split(' ').next()));
        assert_eq!(listed_ids, [&retried_id.to_string(), &id]);
        let stdout = env.run_cli(&["list", "--limit", "1"]).await.expect_success();
        assert!(stdout.starts_with(&delayed_id));
        assert_eq!(env.run_cli(&["workers", "--json"]).await.parse_json()["state"], "ready");
        let activities = env.run_cli(&["activities"]).await.expect_success();
        let expected_row = ["retried", "1", "0", "0", "0", "0", "yes", "3"];
        assert!(activities.lines().any(|row| row.split_whitespace().eq(expected_row)));
    }

    async fn each_flag_starts_one_run_per_row_and_is_idempotent_with_a_key(env: TestEnvironment) {
        env.write_file("people.csv", "\u{feff}name;city\r\nAda;London\r\n\r\nBo;Umeå\r\n");
        let start_arguments = ["start", "echo", "--each", "people.csv", "--key", "import"];
        let ids = env.run_cli(&start_arguments).await.expect_success();
        assert_eq!(env.run_cli(&start_arguments).await.expect_success(), ids);
        let last_id: RunId = ids.lines().nth(1).unwrap().parse().unwrap();
        let last_run = env.get_run(last_id).await;
        assert_eq!(last_run.input.as_str(), r#"{"name":"Bo","city":"Umeå"}"#);
        assert_eq!(env.list_runs().await.len(), 2);
    }

    async fn activity_uuid_preserves_runs_and_idempotency_keys_across_a_rename(
        env: TestEnvironment,
    ) {
        let define_activity = |name: &str| {
            let config = format!("[activity.'{name}']\ncommand = ['cat']\nid = '{ACTIVITY_UUID}'");
            env.write_file("runtree.toml", &config);
        };
        define_activity("старое имя.v1");
        let stdout = env.run_cli(&["run", ACTIVITY_UUID, "--input", "1"]).await.expect_success();
        assert_eq!(stdout, "1");
        let pending_id = env
            .run_cli(&["start", "старое имя.v1", "--key", "k", "--input", "2"])
            .await
            .parse_run_id();

        define_activity("new {name}");
        let _worker = env.start_worker(&[]).await;
        assert_eq!(env.wait_for_run(pending_id).await.output.as_str(), "2");
        assert_eq!(
            env.run_cli(&["start", "new {name}", "--key", "k", "--input", "2"])
                .await
                .parse_run_id(),
            pending_id
        );
        let run =
            env.run_cli(&["start", &ACTIVITY_UUID.to_uppercase(), "--json"]).await.parse_json();
        assert_eq!(run["activity"], "new {name}");
    }

    async fn sigint_cancels_the_run_of_the_run_subcommand(env: TestEnvironment) {
        let steps = r#"[{"Queue": ["failure", [{"Mark": "undone"}]]}, {"Mark": "started"}, {"Gate": "never"}]"#;
        let mut process = env.spawn_cli(&["run", "play", "--input", steps]);
        env.wait_for_event_count("started", 1).await;
        process.send_signal(Signal::INT);
        assert_eq!(process.wait_for_exit().await.code(), Some(1));
        assert_eq!(env.read_events(), ["started", "undone"]);
    }
}

#[tokio::test]
async fn run_subcommand_renders_the_run_tree_on_a_terminal() {
    let mut env = TestEnvironment::with_urls(None, FIXTURE_BINARY).await;
    env.set_variable("NO_COLOR", "1");
    let pty_script = "import pty, sys; pty.spawn(sys.argv[1:])";
    let steps = r#"[{"Queue": ["failure", []]}, {"StartTimed": [{"Gate": "never"}]}, "Wait"]"#;
    let output = env
        .build_command("python3")
        .args(["-c", pty_script, FIXTURE_BINARY, "run", "play", "--input", steps])
        .output()
        .unwrap();
    let terminal_output = CommandOutput::from(output).expect_success();
    for expected_line in
        ["├─ play  skipped    queue on failure", "└─ play  failed", "timeout: the attempt exceeded"]
    {
        assert!(terminal_output.contains(expected_line), "{terminal_output}");
    }
    assert!(terminal_output.ends_with(r#"["failed"]"#), "{terminal_output}");
    assert!(!terminal_output.contains("\x1b[31m"), "{terminal_output}");
}
