//! Activities that execute an external program.

use std::path::Path;

use runtree::{FailureKind, Json, RunId, Status::*};
use runtree_tests::{TestEnvironment, is_process_alive, on_both_backends, wait_until};

use crate::FIXTURE_BINARY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StopCause {
    Timeout,
    Cancellation,
    WorkerKilled,
}

/// Writes `runtree.toml`. Each tuple holds an activity's name, shell script and further TOML keys.
fn define_shell_activities(env: &TestEnvironment, activities: &[(&str, &str, &str)]) {
    let mut config = String::new();
    for (name, script, keys) in activities {
        config +=
            &format!("[activity.{name}]\ncommand = ['sh', '-euc', '''{script} ''']\n{keys}\n");
    }
    env.write_file("runtree.toml", &config);
}

async fn start_activity(env: &TestEnvironment, name: &str) -> RunId {
    env.client.start(name, Json::null()).await.unwrap()
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn program_can_start_wait_call_and_queue_and_inherits_no_worker_secrets(
        mut env: TestEnvironment,
    ) {
        let script = r#"
            child=$(runtree start add-five --input 1)
            queued=$(runtree queue echo --when always)
            [ "$(runtree wait "$child")" = succeeded ]
            runtree wait "$queued" || echo "rejected with $?" >&2
            runtree call play --input '["Fail"]' || echo "failed with $?" >&2
            runtree list || echo "rejected with $?" >&2
            runtree progress 1 2
            env | grep -E "^(RUNTREE|TRACEPARENT)" | cut -d= -f1 | sort | xargs >&2
            [ "$RUNTREE_ATTEMPT" = 2 ]
            runtree call add-five --input "$(cat)"
        "#;
        define_shell_activities(&env, &[("parent", script, "attempts = 2\nbackoff = '1ms'")]);
        env.set_variable("RUNTREE_TOKEN", "secret");
        let _worker = env.start_worker(&["--slots", "1"]).await;
        let id = env.run_cli(&["start", "parent", "--input", "10"]).await.parse_run_id();
        assert_eq!(
            env.wait_for_child_statuses(id).await,
            [Succeeded, Succeeded, Failed, Succeeded]
        );
        let run = env.get_run(id).await;
        assert_eq!(run.output.as_str(), "15");
        assert_eq!(run.progress.unwrap().done, 1);
        let log = env.run_cli(&["logs", &id.to_string()]).await.expect_success() + "\n";
        for expected_line in [
            "which is queued after it",
            "#1  failed with 1",
            "inside an activity the available subcommands are",
            "#2  RUNTREE_ACTIVITY RUNTREE_ATTEMPT RUNTREE_CONTEXT RUNTREE_HOOK_SECONDS RUNTREE_RUN_ID TRACEPARENT\n",
        ] {
            assert!(log.contains(expected_line), "{expected_line}: {log}");
        }
    }

    async fn exit_status_and_stdout_determine_the_run_outcome(env: TestEnvironment) {
        let retry_settings = "attempts = 2\nbackoff = '1ms'";
        define_shell_activities(
            &env,
            &[
                ("silent", "true", ""),
                ("text", "echo 'a \"b\"'", "output = 'text'"),
                ("background", "sleep 600 & echo 1", ""),
                ("noisy", "yes | head -n 200000 >&2; echo 2", ""),
                ("fails", "echo 'script error' >&2; exit 3", retry_settings),
                ("permanent-error", "exit 65", retry_settings),
                ("killed", "kill -SEGV $$", ""),
                ("not-json", "echo hello", retry_settings),
                ("endless", "yes", retry_settings),
            ],
        );
        let _worker = env.start_worker(&[]).await;
        for (name, expected_output) in
            [("silent", "null"), ("text", r#""a \"b\"""#), ("background", "1"), ("noisy", "2")]
        {
            assert_eq!(env.run_cli(&["call", name]).await.expect_success(), expected_output);
        }
        let noisy_id = env.list_runs().await[0].id;
        let log = env.client.logs(noisy_id).await.unwrap();
        assert!(log.len() < 20_000);
        assert!(log.iter().any(|line| line.text.contains("lines were dropped")));
        for (name, expected_attempt, expected_kind, expected_message) in [
            ("fails", 2, FailureKind::Error, "script error (exit status: 3)"),
            ("permanent-error", 1, FailureKind::Error, "exit status: 65"),
            ("killed", 1, FailureKind::Panic, "SIGSEGV"),
            ("not-json", 1, FailureKind::Error, "set output = \"text\""),
            ("endless", 1, FailureKind::Error, "the output is larger than the limit"),
        ] {
            let id = start_activity(&env, name).await;
            let run = env.wait_for_run(id).await;
            let error = run.error.unwrap();
            assert_eq!(run.attempt, expected_attempt, "{name}: {error}");
            assert_eq!(error.kind, expected_kind, "{name}: {error}");
            assert!(error.message.contains(expected_message), "{name}: {error}");
        }
    }

    async fn run_stops_waiting_when_its_waiting_subprocess_is_killed(env: TestEnvironment) {
        let script = "timeout 1 runtree call echo --delay 1h || echo killed >>ledger; sleep 600";
        define_shell_activities(&env, &[("killed-wait", script, "")]);
        let _worker = env.start_worker(&[]).await;
        let id = start_activity(&env, "killed-wait").await;
        env.wait_for_event_count("killed", 1).await;
        wait_until("the run is no longer waiting", async || !env.get_run(id).await.waiting).await;
        assert_eq!(env.get_run(id).await.status, Running);
    }

    async fn program_and_its_subprocesses_are_killed_on_timeout_cancellation_or_worker_death(
        env: TestEnvironment,
    ) {
        let script = "dirname $RUNTREE_CONTEXT >socket-directory; \
                      sleep 600 & printf '%s\\n' $$ $! >>ledger; wait";
        define_shell_activities(
            &env,
            &[("timed", script, "timeout = '2s'"), ("endless", script, "")],
        );
        let mut worker = Some(env.start_worker(&[]).await);
        for cause in [StopCause::Timeout, StopCause::Cancellation, StopCause::WorkerKilled] {
            env.clear_events();
            let activity = if cause == StopCause::Timeout { "timed" } else { "endless" };
            let id = start_activity(&env, activity).await;
            wait_until("both processes have recorded their ids", async || {
                env.read_events().len() == 2
            })
            .await;
            let pids: Vec<u32> = env.read_events().iter().map(|pid| pid.parse().unwrap()).collect();
            assert!(pids.iter().all(|pid| is_process_alive(*pid)));
            match cause {
                StopCause::Timeout => {}
                StopCause::Cancellation => {
                    env.client.cancel(id).await.unwrap();
                }
                StopCause::WorkerKilled => drop(worker.take()),
            }
            let description = format!("both processes have exited after {cause:?}");
            wait_until(&description, async || !pids.iter().any(|pid| is_process_alive(*pid))).await;
        }
        let socket_directory = std::fs::read_to_string(env.get_path("socket-directory")).unwrap();
        let socket_directory = Path::new(socket_directory.trim());
        wait_until("the socket directory is deleted", async || !socket_directory.exists()).await;
    }
}
