//! Every accepted JSON value can be processed, and distinct values never compare as equal.

use runtree::{Code, Json, Status::*};
use runtree_tests::{TestEnvironment, on_both_backends, scripted_activity::ECHO, wait_until};

use crate::FIXTURE_BINARY;

/// 2^100 + 1 and 2^100 + 2, which round to one `f64`.
const LARGE_IDS: [&str; 2] =
    [r#"{"id":1267650600228229401496703205377}"#, r#"{"id":1267650600228229401496703205378}"#];

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn item_at_the_nesting_limit_passes_through_every_kind_of_flow(env: TestEnvironment) {
        env.write_file(
            "runtree.toml",
            "
            inbox = { streamed = {}, triggered = {} }
            flow.stream = { each = 'echo', inbox = 'streamed' }
            flow.batch = { each = 'echo', external = true }
            trigger.batch = { inbox = 'triggered', flow = 'batch' }
        ",
        );
        let deep_item = r#"{"a":"#.repeat(100) + "1" + &"}".repeat(100);
        env.write_file("items.jsonl", &format!("{deep_item}\n2\n"));
        let _worker = env.start_worker(&[]).await;
        let streaming_flow = env.run_cli(&["flow", "run", "stream"]).await.parse_run_id();
        for inbox in ["streamed", "triggered"] {
            env.run_cli(&["inbox", "push", inbox, "--each", "items.jsonl"]).await.expect_success();
        }
        let batch_flow =
            env.run_cli(&["flow", "run", "batch", "--items", "items.jsonl"]).await.parse_run_id();
        wait_until("all six items have run", async || {
            env.client.inspect().get_activity_stats().await.unwrap()["echo"].succeeded_count == 6
        })
        .await;
        assert_eq!(env.get_run(streaming_flow).await.status, Running);
        assert_eq!(env.wait_for_run(batch_flow).await.status, Succeeded);
        let runs = env.list_runs().await;
        assert_eq!(runs.iter().filter(|run| run.output.as_str() == deep_item).count(), 3);
        let batch_run = env.client.tree(batch_flow).await.unwrap().children.remove(0).run.id;
        let stdout = env.run_cli(&["show", &batch_run.to_string()]).await.expect_success();
        assert!(stdout.contains(&deep_item));
    }

    async fn values_that_differ_beyond_f64_precision_conflict(env: TestEnvironment) {
        env.write_file("runtree.toml", "inbox.items = {}\nactivity.approve.manual = true");
        env.run_cli(&["apply"]).await.expect_success();
        let [first_value, second_value] = LARGE_IDS.map(|text| text.parse::<Json>().unwrap());
        let id = env.client.start(ECHO, first_value.clone()).key("k").await.unwrap();
        assert_eq!(env.client.start(ECHO, first_value.clone()).key("k").await.unwrap(), id);
        assert_eq!(
            env.client.start(ECHO, second_value.clone()).key("k").await.unwrap_err().code(),
            Code::KeyConflict
        );

        env.client.push("items", &first_value).key("k").await.unwrap();
        assert_eq!(
            env.client.push("items", &second_value).key("k").await.unwrap_err().code(),
            Code::KeyConflict
        );

        let approval = env.run_cli(&["start", "approve"]).await.parse_run_id();
        env.client.complete(approval, Ok(first_value)).await.unwrap();
        assert_eq!(
            env.client.complete(approval, Ok(second_value)).await.unwrap_err().code(),
            Code::WrongStatus
        );
    }
}
