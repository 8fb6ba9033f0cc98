//! Concurrency limits and rate limits across worker processes.

use std::time::Duration;

use runtree::{Activity, Applying, Json, PendingReason, Run, RunId, Status::*, Worker};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{
        CONCURRENCY_LIMITED, KEY_LIMITED, KeyedScript, RATE_LIMITED, SCRIPTED_ACTIVITY, Step,
        record_event, wait_for_barrier,
    },
    wait_until,
};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

async fn start_keyed(env: &TestEnvironment, key: &str, steps: impl Into<Vec<Step>>) -> RunId {
    env.client.start(KEY_LIMITED, KeyedScript::new(key, steps)).await.unwrap().cast()
}

/// Returns the maximum number of runs that were between their `in` and `out` events at one time.
fn compute_peak_concurrency(events: &[String]) -> i32 {
    let mut concurrency = 0;
    let mut peak_concurrency = 0;
    for event in events {
        concurrency += if event == "in" { 1 } else { -1 };
        peak_concurrency = peak_concurrency.max(concurrency);
    }
    peak_concurrency
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn limit_is_enforced_across_workers_and_during_waits(env: TestEnvironment) {
        let _workers = env.start_workers(3, &[]).await;
        let steps =
            vec![record_event("in"), Step::Call(vec![wait_for_barrier("go")]), record_event("out")];
        let ids = env.client.start_all(CONCURRENCY_LIMITED, vec![steps; 40]).await.unwrap();
        env.wait_for_event_count("in", 2).await;
        let stats =
            env.client.inspect().get_activity_stats().await.unwrap().remove("two-at-once").unwrap();
        assert_eq!(stats.limited_count, 38);
        assert_eq!(stats.pending_count, 0);
        env.release_barrier("go");
        env.client.wait_all(ids).await.unwrap();
        assert_eq!(env.count_events("out"), 40);
        assert_eq!(compute_peak_concurrency(&env.read_events()), 2);
    }

    async fn runs_of_one_key_start_in_order_and_block_no_other_key(env: TestEnvironment) {
        let _workers = env.start_workers(2, &["--slots", "1"]).await;
        let delayed_run = env
            .client
            .start(SCRIPTED_ACTIVITY, vec![])
            .delay(Duration::from_hours(1))
            .await
            .unwrap();
        let permit_holder = start_keyed(&env, "held", [Step::WaitFor(delayed_run.cast())]).await;
        let blocked_run = start_keyed(&env, "held", [record_event("blocked")]).await;
        let cancelled_run = start_keyed(&env, "held", [record_event("cancelled")]).await;
        // Idempotency keys distribute the runs over the shards.
        let build_script = |index: u32| {
            KeyedScript::new(["a", "b"][index as usize % 2], [record_event(&index.to_string())])
        };
        let mut ids =
            env.client.start_all(KEY_LIMITED, (0..60).map(build_script)).key("all").await.unwrap();
        for index in 60..90 {
            let request = env.client.start(KEY_LIMITED, build_script(index)).key(index.to_string());
            ids.push(request.await.unwrap());
        }
        env.client.wait_all(ids).await.unwrap();
        let start_order: Vec<u32> =
            env.read_events().iter().map(|event| event.parse().unwrap()).collect();
        let (order_of_a, order_of_b): (Vec<u32>, Vec<u32>) =
            start_order.iter().partition(|index| *index % 2 == 0);
        for order_of_key in [order_of_a, order_of_b] {
            assert_eq!(order_of_key.len(), 45, "{start_order:?}");
            assert!(order_of_key.is_sorted(), "{start_order:?}");
        }

        assert_eq!(env.get_run(blocked_run).await.awaits, Some(PendingReason::Limit));
        env.client.cancel(cancelled_run).await.unwrap();
        env.client.cancel(permit_holder).await.unwrap();
        assert_eq!(env.wait_for_run(blocked_run).await.status, Succeeded);
        assert_eq!(env.count_events("cancelled"), 0);
    }

    async fn permit_is_released_after_its_holder_recovers_from_a_dead_worker(
        mut env: TestEnvironment,
    ) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let worker = env.start_worker(&[]).await;
        let steps = [record_event("first"), Step::InFirstAttempt(vec![wait_for_barrier("never")])];
        start_keyed(&env, "k", steps).await;
        let second_run = start_keyed(&env, "k", [record_event("second")]).await;
        env.wait_for_event_count("first", 1).await;
        drop(worker);
        let _worker = env.start_worker(&[]).await;
        env.wait_for_run(second_run).await;
        assert_eq!(env.read_events(), ["first", "first", "second"]);
    }

    async fn descendant_borrows_the_permit_of_a_waiting_ancestor(env: TestEnvironment) {
        let _worker = env.start_worker(&["--slots", "2"]).await;
        let call_with_same_key =
            |steps: Vec<Step>| Step::CallKeyed(vec![KeyedScript::new("k", steps)]);
        let leaf =
            KeyedScript::new("k", [record_event("in"), Step::Call(vec![]), record_event("out")]);
        let call_leaves = Step::CallKeyed(vec![leaf; 5]);
        let call_unlimited_child = Step::Call(vec![call_with_same_key(vec![call_leaves])]);
        let nested_calls = call_with_same_key(vec![call_unlimited_child]);
        let steps = [wait_for_barrier("go"), nested_calls, record_event("in"), record_event("out")];
        start_keyed(&env, "k", steps).await;
        let next_run = start_keyed(&env, "k", [record_event("next")]).await;
        env.release_barrier("go");
        env.wait_for_run(next_run).await;
        let events = env.read_events();
        assert_eq!(events.len(), 13);
        assert_eq!(compute_peak_concurrency(&events[..12]), 1);
        assert_eq!(events[12], "next");
    }

    async fn started_child_borrows_the_permit_only_while_it_is_awaited(env: TestEnvironment) {
        let _worker = env.start_worker(&[]).await;
        let start_child = Step::StartKeyed(KeyedScript::new("k", [record_event("child")]));
        let delay_script = [Step::StartWithTimeout(vec![wait_for_barrier("never")]), Step::Wait];
        let steps = [
            start_child,
            Step::Call(delay_script.into()),
            record_event("parent"),
            Step::Wait,
            record_event("end"),
        ];
        let id = start_keyed(&env, "k", steps).await;
        env.wait_for_run(id).await;
        assert_eq!(env.read_events(), ["parent", "child", "end"]);
    }

    async fn queued_children_of_one_key_start_in_fifo_order(env: TestEnvironment) {
        let _worker = env.start_worker(&[]).await;
        let expected_events: Vec<_> = (0..20).map(|index| index.to_string()).collect();
        let steps = expected_events
            .iter()
            .map(|event| Step::QueueKeyed(KeyedScript::new("k", [record_event(event)])));
        let parent = env.client.start(SCRIPTED_ACTIVITY, steps.collect()).await.unwrap();
        env.wait_for_child_statuses(parent).await;
        assert_eq!(env.read_events(), expected_events);
    }

    async fn increased_rate_applies_to_runs_that_are_already_waiting(env: TestEnvironment) {
        let activity = Activity::<(), ()>::new("slow").rate(1, Duration::from_hours(24));
        let worker = Worker::new(&env.client).register(activity, async |_, ()| Ok(()));
        let _worker = worker.spawn().await.unwrap();
        let ids = env.client.start_all(activity, [(); 3]).await.unwrap();
        env.wait_for_run(ids[0]).await;
        assert_eq!(env.get_run(ids[1]).await.awaits, Some(PendingReason::Rate));
        let definitions =
            runtree::Definitions::default().activity(activity.rate(100, Duration::from_secs(1)));
        env.client.apply(&definitions, Applying::default()).await.unwrap();
        env.client.wait_all(ids).await.unwrap();
    }

    async fn limit_is_enforced_when_the_submitters_definition_omits_it(env: TestEnvironment) {
        let _worker = env.start_worker(&[]).await;
        let without_limit: Activity<Vec<Step>, Json> = Activity::new(CONCURRENCY_LIMITED.name());
        let steps = vec![record_event("in"), wait_for_barrier("go"), record_event("out")];
        let ids = env.client.start_all(without_limit, vec![steps; 10]).await.unwrap();
        let is_limited = async || {
            env.client.inspect().get_activity_stats().await.unwrap()["two-at-once"].limited_count
                == 8
        };
        wait_until("eight runs wait for a permit", is_limited).await;
        env.wait_for_event_count("in", 2).await;
        env.release_barrier("go");
        env.client.wait_all(ids).await.unwrap();
        assert_eq!(compute_peak_concurrency(&env.read_events()), 2);
    }

    async fn rate_limit_allows_no_burst_after_a_period_without_workers(env: TestEnvironment) {
        let _coordinator = runtree::Coordinator::spawn(&env.client).await.unwrap();
        let ids = env.client.start_all(RATE_LIMITED, vec![vec![]; 30]).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
        let _workers = env.start_workers(2, &[]).await;
        env.client.wait_all(ids).await.unwrap();
        let mut start_times: Vec<_> =
            env.list_runs().await.iter().filter_map(|run: &Run| run.started_at).collect();
        start_times.sort();
        // The rate is one run per 50 ms, and up to three runs are admitted early.
        let window_durations_ms =
            start_times.windows(15).map(|window| window[14].duration_since(window[0]).as_millis());
        assert_eq!(start_times.len(), 30, "{start_times:?}");
        assert!(window_durations_ms.min() >= Some(11 * 50 - 10), "{start_times:?}");
    }
}
