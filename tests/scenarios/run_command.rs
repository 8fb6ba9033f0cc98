//! `runtree run` in a namespace that other processes also use.

use runtree::{Json, Status::*};
use runtree_core::{
    SHARD_COUNT,
    schema::{Index, IndexScan},
};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
};

use crate::FIXTURE_BINARY;

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn executes_only_its_run_tree_and_the_runs_that_it_detaches_or_awaits(
        env: TestEnvironment,
    ) {
        // The idempotency keys distribute these runs over every shard.
        let unrelated_scripts = vec![vec![record_event("unrelated")]; 100];
        env.client.start_all(SCRIPTED_ACTIVITY, unrelated_scripts).key("unrelated").await.unwrap();
        let batch_scripts = [
            vec![record_event("unrelated")],
            vec![Start(vec![record_event("awaited child")]), Wait],
        ];
        let awaited_run = env.client.start_all(SCRIPTED_ACTIVITY, batch_scripts).await.unwrap()[1];
        let steps = vec![
            Start(vec![record_event("child")]),
            StartDetached(vec![Call(vec![record_event("detached")])]),
            Wait,
            WaitFor(awaited_run.cast()),
            Queue(runtree::When::Success, vec![record_event("queued")]),
        ];
        env.run_cli(&["run", "play", "--input", Json::encode(&steps).unwrap().as_str()])
            .await
            .expect_success();
        assert_eq!(env.read_sorted_events(), ["awaited child", "child", "detached", "queued"]);

        let _worker = env.start_worker(&["--no-coordinator"]).await;
        env.wait_for_event_count("unrelated", 101).await;
    }

    async fn uses_local_definitions_and_leaves_the_catalog_unchanged(env: TestEnvironment) {
        env.write_file(
            "runtree.toml",
            "activity.report = { command = ['echo', '1'], external = true }",
        );
        let _worker = env.start_worker(&[]).await;
        let catalog = env.client.activities().await.unwrap();
        env.write_file(
            "runtree.toml",
            "
            activity.report = { command = ['runtree', 'call', 'helper'], attempts = 9 }
            activity.helper = { command = ['echo', '2'], limit = { running = 1 }, external = true }
            trigger.every-second = { cron = '* * * * * *', activity = 'helper' }
            inbox.unused = {}
        ",
        );
        for _ in 0..3 {
            assert_eq!(env.run_cli(&["run", "report"]).await.expect_success(), "2");
        }
        assert_eq!(env.client.activities().await.unwrap(), catalog);
        assert!(env.client.inspect().list_triggers().await.unwrap().is_empty());
        assert!(env.client.inspect().list_inboxes().await.unwrap().is_empty());
    }

    async fn reports_a_permit_holder_that_no_worker_executes(env: TestEnvironment) {
        let script = KeyedScript::new("k", vec![record_event("holder")]);
        let holder = env.client.start(KEY_LIMITED, script).await.unwrap();
        let arguments = ["run", "one-each", "--input", r#"{"key": "k", "steps": []}"#];
        env.run_cli(&arguments).await.expect_failure(2, &format!("`runtree cancel {holder}`"));
        env.client.cancel(holder).await.unwrap();
        env.run_cli(&arguments).await.expect_success();
        assert!(env.read_events().is_empty());
    }

    async fn applies_the_limits_and_inboxes_of_the_local_config_file(env: TestEnvironment) {
        env.write_file("items.jsonl", "1\n2\n3\n");
        for (limit, expected_events) in [(1, ["in", "out", "in"]), (3, ["in", "in", "in"])] {
            env.clear_events();
            env.write_file("runtree.toml", &format!("
                activity.all.command = ['sh', '-c', 'runtree start one --each items.jsonl >&2; runtree inbox push results >&2']
                activity.one.command = ['sh', '-c', 'echo in >>ledger; sleep 1; echo out >>ledger']
                activity.one.limit.running = {limit}
                inbox.results = {{}}
            "));
            env.run_cli(&["run", "all"]).await.expect_success();
            assert_eq!(env.read_events()[..3], expected_events);
        }
        assert_eq!(env.client.inspect().list_inboxes().await.unwrap()[0].pending_count, 2);
        assert!(env.list_runs().await.iter().all(|run| run.status == Succeeded));
        let scans = Vec::from_iter(
            (0..SHARD_COUNT).map(|shard| IndexScan::new(shard, Index::Outbox, &[], 1)),
        );
        assert!(env.connect_store().await.scan_indexes(&scans).await.unwrap().concat().is_empty());
    }
}
