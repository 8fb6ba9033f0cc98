//! Run trees: parents and their started, called and queued children.

use std::time::Duration;

use futures_util::StreamExt;
use runtree::{FailureKind, Json, Outcome, Status::*, When};
use runtree_core::schema::{Queue, QueueClass};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn wait_returns_every_kind_of_child_outcome(env: TestEnvironment) {
        let _workers = env.start_workers(2, &[]).await;
        let build_endless_script = || vec![wait_for_barrier("never")];
        let steps = vec![
            Start(vec![]),
            Start(vec![Fail]),
            Start(vec![Panic]),
            StartWithTimeout(build_endless_script()),
            Start(build_endless_script()),
            Cancel,
            Wait,
        ];
        let id = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        let expected_statuses = vec![Succeeded, Failed, Failed, Failed, Cancelled];
        assert_eq!(env.client.wait(id).await.unwrap(), Outcome::Succeeded(expected_statuses));
        let children = env.client.tree(id).await.unwrap().children;
        let failure_kinds: Vec<_> =
            children.iter().filter_map(|child| Some(child.run.error.as_ref()?.kind)).collect();
        assert_eq!(failure_kinds, [FailureKind::Error, FailureKind::Panic, FailureKind::Timeout]);
    }

    async fn thousands_of_parents_create_each_child_exactly_once(env: TestEnvironment) {
        let _workers = env.start_workers(3, &[]).await;
        let steps = vec![
            Start(vec![record_event("started")]),
            Wait,
            Step::Queue(When::Success, vec![record_event("queued")]),
        ];
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, vec![steps; 2_000]).await.unwrap();
        let outcomes = env.client.wait_all(ids).await.unwrap();
        assert!(outcomes.iter().all(|outcome| *outcome == Outcome::Succeeded(vec![Succeeded])));
        let runs = env.list_runs().await;
        let outcomes = env.client.wait_all(runs.iter().map(|run| run.id)).await.unwrap();
        assert_eq!(outcomes.iter().filter(|outcome| outcome.status() == Succeeded).count(), 6_000);
        assert_eq!(runs.len(), 6_000);
        assert_eq!(env.count_events("started"), 2_000);
        assert_eq!(env.count_events("queued"), 2_000);
    }

    async fn one_slot_completes_wide_and_deep_run_trees(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_MAX_WAITING", "20");
        let _worker = env.start_worker(&["--slots", "1"]).await;
        let steps =
            vec![Call(vec![Call(vec![Call(vec![record_event("leaf")]), Start(vec![]), Wait])])];
        let (parent_outputs, recursion_depth) = tokio::join!(
            env.client.call_all(SCRIPTED_ACTIVITY, vec![steps; 200]),
            env.client.call(RECURSIVE_ACTIVITY, 100)
        );
        assert_eq!(parent_outputs.unwrap(), vec![[Succeeded]; 200]);
        assert_eq!(recursion_depth.unwrap(), 100);
        assert_eq!(env.count_events("leaf"), 200);
    }

    async fn worker_at_max_waiting_suspends_the_excess_and_claims_other_roots(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_MAX_WAITING", "3");
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let worker = env.start_worker(&["--slots", "1", "--only", "play"]).await;
        let unclaimed_run = env.client.start(SECONDARY_ACTIVITY, vec![]).await.unwrap();
        let scripts = vec![vec![Call(vec![WaitFor(unclaimed_run.cast())])]; 10];
        let parents = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        let count_runs = async |predicate: fn(&runtree::Run) -> bool| {
            env.list_runs().await.into_iter().filter(predicate).count()
        };
        wait_until("all but 3 of the 20 waiting runs are suspended", async || {
            count_runs(|run| run.waiting).await == 20 && count_runs(|run| run.suspended).await == 17
        })
        .await;
        env.client.call(SCRIPTED_ACTIVITY, vec![]).await.unwrap();

        drop(worker);
        env.client.cancel(unclaimed_run).await.unwrap();
        let _worker = env.start_worker(&["--slots", "1", "--only", "play"]).await;
        let outcomes = env.client.wait_all(parents).await.unwrap();
        assert_eq!(outcomes, vec![runtree::Outcome::Succeeded(vec![Cancelled]); 10]);
    }

    async fn next_attempt_reuses_the_children_of_the_previous_attempt(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        for failing_step in [Fail, KillProcess] {
            env.clear_events();
            let _workers = env.start_workers(2, &[]).await;
            let steps = vec![
                Start(vec![record_event("a")]),
                Wait,
                Step::Queue(When::Success, vec![record_event("b")]),
                Step::Queue(When::Failure, vec![record_event("c")]),
                InFirstAttempt(vec![
                    Step::Queue(When::Success, vec![record_event("withdrawn")]),
                    failing_step,
                ]),
                record_event("parent"),
            ];
            let id = env.client.start(THREE_ATTEMPTS, steps).await.unwrap();
            assert_eq!(
                env.wait_for_child_statuses(id).await,
                [Succeeded, Succeeded, Skipped, Skipped]
            );
            assert_eq!(env.get_run(id).await.attempt, 2);
            assert_eq!(env.read_events(), ["a", "parent", "b"]);
        }
    }

    async fn queued_children_are_released_after_timeout_panic_cancellation_and_crash(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let _workers = env.start_workers(3, &[]).await;
        let build_script =
            |last_steps: &[Step]| [&queue_conditional_children(), last_steps].concat();
        let client = &env.client;
        let steps = build_script(&[wait_for_barrier("never")]);
        let timed_out =
            client.start(SCRIPTED_ACTIVITY, steps).timeout(Duration::from_secs(3)).await.unwrap();
        let panicked = client.start(SCRIPTED_ACTIVITY, build_script(&[Panic])).await.unwrap();
        let steps = build_script(&[Call(vec![record_event("called"), wait_for_barrier("never")])]);
        let cancelled = client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("called", 1).await;
        client.cancel(cancelled).await.unwrap();
        let expected_statuses = [Skipped, Succeeded, Succeeded];
        for (id, kind) in [(timed_out, FailureKind::Timeout), (panicked, FailureKind::Panic)] {
            assert_eq!(env.wait_for_child_statuses(id).await, expected_statuses);
            assert_eq!(env.get_run(id).await.error.unwrap().kind, kind);
        }
        assert_eq!(
            env.wait_for_child_statuses(cancelled).await,
            [Skipped, Succeeded, Succeeded, Cancelled]
        );
        assert_eq!(client.wait(cancelled).await.unwrap(), Outcome::Cancelled);

        let crashed = client.start(ONE_RECOVERY, build_script(&[KillProcess])).await.unwrap();
        assert_eq!(env.wait_for_child_statuses(crashed).await, expected_statuses);
        let crashed_run = env.get_run(crashed).await;
        assert_eq!(crashed_run.error.unwrap().kind, FailureKind::WorkerLost);
        assert_eq!(crashed_run.attempt, 2);
        assert_eq!(env.count_events("success"), 0);
        assert_eq!(env.count_events("failure"), 4);
        assert_eq!(env.count_events("always"), 4);
    }

    async fn started_child_survives_the_loss_of_its_parents_worker(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let parent_worker = env.start_worker(&["--only", "special"]).await;
        let steps = vec![Start(vec![record_event("child")]), record_event("parent")];
        let ids = env.client.start_all(SECONDARY_ACTIVITY, vec![steps; 20]).await.unwrap();
        while env.read_events().is_empty() {
            tokio::task::yield_now().await;
        }
        drop(parent_worker);
        let _worker = env.start_worker(&[]).await;
        for id in ids {
            assert_eq!(env.wait_for_child_statuses(id).await, [Succeeded]);
        }
        assert_eq!(env.count_events("child"), 20);
    }

    async fn redelivered_message_of_an_ended_run_is_ignored(env: TestEnvironment) {
        let steps = [queue_conditional_children(), vec![record_event("parent")]].concat();
        let id = env.client.start(SECONDARY_ACTIVITY, steps).await.unwrap();
        let (_, broker) = env.connect_backend().await;
        let queue = Queue { class: QueueClass::Roots, activity: SECONDARY_ACTIVITY.name().into() };
        broker.get_queue_depth(&queue).await.unwrap();
        let body = broker.consume(&queue, 1).await.unwrap().next().await.unwrap().body;

        let _worker = env.start_worker(&["--slots", "1"]).await;
        assert_eq!(env.wait_for_child_statuses(id).await, [Succeeded, Skipped, Succeeded]);
        for body in [body.clone(), "not a message".into(), body] {
            broker.publish(&queue, body).await.unwrap();
        }
        // A single slot consumes the queue in order, so this call returns after those messages are
        // processed.
        env.client.call(SECONDARY_ACTIVITY, vec![]).await.unwrap();
        assert_eq!(env.get_run(id).await.attempt, 1);
        assert_eq!(env.read_sorted_events(), ["always", "parent", "success"]);
    }

    async fn json_values_round_trip_unchanged(env: TestEnvironment) {
        let _worker = env.start_worker(&[]).await;
        let text = r#"[18446744073709551615,-9223372036854775808,0.30000000000000004,1e-320,[],{},"\u0000𝄞é",{"":null}]"#;
        let large_text = format!("[{text},\"{}\"]", "x".repeat(900_000));
        for text in [text, &large_text] {
            let value: Json = text.parse().unwrap();
            let id = env.client.start(ECHO, value.clone()).await.unwrap();
            let queued = env.client.queue(ECHO, value.clone(), id).await.unwrap();
            env.client.wait(id).await.unwrap();
            let retried = env.client.retry(id).from_start().await.unwrap();
            for outcome in env.client.wait_all([id, queued, retried]).await.unwrap() {
                assert!(outcome == Outcome::Succeeded(value.clone()));
            }
        }
        assert_eq!(env.run_cli(&["call", "echo", "--input", text]).await.expect_success(), text);
    }

    async fn short_delay_expires_on_time_among_50_000_longer_delays(env: TestEnvironment) {
        let worker = env.start_worker(&[]).await;
        env.client.call(ADD_FIVE, 0).await.unwrap();
        let initial_rss_kib = worker.read_status_field("RssAnon");
        env.client.start_all(ADD_FIVE, 0..50_000).delay(Duration::from_hours(1)).await.unwrap();
        let id = env.client.start(ADD_FIVE, 1).delay(Duration::from_secs(2)).await.unwrap();
        assert_eq!(env.get_run(id).await.status, Scheduled);
        let run = env.wait_for_run(id).await;
        let delay_seconds = run.started_at.unwrap().duration_since(run.created_at).as_secs_f32();
        assert!((2.0..5.0).contains(&delay_seconds), "the run started after {delay_seconds} s");
        let rss_growth_kib = worker.read_status_field("RssAnon").saturating_sub(initial_rss_kib);
        assert!(rss_growth_kib < 4_096, "the worker's RssAnon grew by {rss_growth_kib} KiB");
    }

    async fn high_priority_run_starts_before_the_backlog(env: TestEnvironment) {
        let _worker = env.start_worker(&["--slots", "1"]).await;
        let steps = vec![record_event("first"), wait_for_barrier("go")];
        env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        env.wait_for_event_count("first", 1).await;
        let scripts = vec![vec![record_event("normal")]; 5];
        let backlog = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        env.client.start(SECONDARY_ACTIVITY, vec![record_event("high")]).priority().await.unwrap();
        // Wait until the busy worker has unsubscribed from both queues.
        tokio::time::sleep(Duration::from_secs(2)).await;
        env.release_barrier("go");
        env.client.wait_all(backlog).await.unwrap();
        assert_eq!(env.read_events()[..3], ["first", "high", "normal"]);
    }
}
