//! A concurrency limit is never exceeded, regardless of the submitter and of how a permit holder
//! waits.

use std::time::Duration;

use runtree::{Activity, Applying, Definitions, Json, PendingReason, Status::*, Worker};
use runtree_tests::{
    TestEnvironment, on_both_backends,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

async fn wait_until_limited(env: &TestEnvironment, activity: &str, run_count: u64) {
    let is_limited = async || {
        env.client.inspect().get_activity_stats().await.unwrap()[activity].limited_count
            == run_count
    };
    wait_until("the other runs wait for a permit", is_limited).await;
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn wait_with_a_timeout_does_not_delegate_its_permit(env: TestEnvironment) {
        env.write_file(
            "runtree.toml",
            "activity.nested = { command = ['sh', 'nested.sh'], limit = { running = 1 } }",
        );
        env.write_file("nested.sh", r#"
            read depth; echo in >>ledger
            [ $depth = 0 ] || runtree wait $(runtree start nested --input $((depth - 1))) --timeout 500ms >/dev/null
            sleep 0.2; echo out >>ledger
        "#);
        let _worker = env.start_worker(&[]).await;
        let id = env.run_cli(&["start", "nested", "--input", "2"]).await.parse_run_id();
        env.client.wait_family(id).await.unwrap();
        assert_eq!(env.read_events(), ["in", "out"].repeat(3));
    }

    async fn run_whose_wait_is_dropped_resumes_after_its_delegate_ends(env: TestEnvironment) {
        let _worker = env.start_worker(&["--slots", "1"]).await;
        let delegate = KeyedScript::new(
            "k",
            vec![record_event("delegate in"), wait_for_barrier("go"), record_event("delegate out")],
        );
        let steps =
            vec![OuterTimeoutMs(1_500, vec![CallKeyed(vec![delegate])]), record_event("delegator")];
        let delegator = env.client.start(KEY_LIMITED, KeyedScript::new("k", steps)).await.unwrap();
        env.wait_for_event_count("delegate in", 1).await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        env.release_barrier("go");
        env.wait_for_run(delegator).await;
        assert_eq!(env.read_events(), ["delegate in", "delegate out", "delegator"]);
    }

    async fn code_concurrent_with_a_wait_neither_overlaps_nor_starves_a_delegate(
        env: TestEnvironment,
    ) {
        let _worker = env.start_worker(&[]).await;
        let delegate = KeyedScript::new(
            "k",
            vec![record_event("in"), SleepMs(300), record_event("out"), Call(vec![])],
        );
        let ticks = vec![[record_event("tick"), SleepMs(5)]; 200].concat();
        let steps = vec![Join(vec![CallKeyed(vec![delegate])], ticks)];
        env.client.call(KEY_LIMITED, KeyedScript::new("k", steps)).await.unwrap();
        let events = env.read_events();
        let index = events.iter().position(|event| event == "in").unwrap();
        assert_eq!(events[index + 1..index + 3], ["out", "tick"]);
    }

    async fn recovered_delegator_starts_after_its_delegate_ends(mut env: TestEnvironment) {
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let worker = env.start_worker(&[]).await;
        let delegate = KeyedScript::new(
            "k",
            vec![
                record_event("in"),
                InFirstAttempt(vec![wait_for_barrier("never")]),
                SleepMs(500),
                record_event("out"),
            ],
        );
        let steps = vec![record_event("delegator"), CallKeyed(vec![delegate])];
        let delegator = env.client.start(KEY_LIMITED, KeyedScript::new("k", steps)).await.unwrap();
        env.wait_for_event_count("in", 1).await;
        drop(worker);
        let _worker = env.start_worker(&[]).await;
        assert_eq!(env.wait_for_run(delegator).await.status, Succeeded);
        assert_eq!(env.read_events(), ["delegator", "in", "in", "out", "delegator"]);
    }

    async fn concurrency_limit_is_enforced_when_the_submitter_declares_only_a_rate(
        env: TestEnvironment,
    ) {
        let _worker = env.start_worker(&[]).await;
        let rate_only: Activity<Vec<Step>, Json> =
            Activity::new(CONCURRENCY_LIMITED.name()).rate(1_000, Duration::from_secs(1));
        let scripts = vec![vec![record_event("in"), wait_for_barrier("never")]; 6];
        env.client.start_all(rate_only, scripts).await.unwrap();
        env.wait_for_event_count("in", 2).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(env.count_events("in"), 2);
        wait_until_limited(&env, CONCURRENCY_LIMITED.name(), 4).await;
    }

    async fn rate_limit_is_enforced_when_the_submitter_declares_only_a_concurrency_limit(
        env: TestEnvironment,
    ) {
        let limit_only = Activity::<(), ()>::new("both").limit(5);
        let limit_and_rate = limit_only.rate(1, Duration::from_hours(24));
        let _worker = Worker::new(&env.client)
            .register(limit_and_rate, async |_, ()| Ok(()))
            .spawn()
            .await
            .unwrap();
        env.client.start_all(limit_only, [(); 3]).await.unwrap();
        let count_awaiting_rate = async || {
            env.list_runs()
                .await
                .iter()
                .filter(|run| run.awaits == Some(PendingReason::Rate))
                .count()
        };
        wait_until("two runs wait for the rate", async || count_awaiting_rate().await == 2).await;
    }

    async fn applied_limit_is_enforced_when_neither_submitter_nor_worker_declares_it(
        env: TestEnvironment,
    ) {
        let definitions = Definitions::default().activity(SCRIPTED_ACTIVITY.limit(1));
        env.client.apply(&definitions, Applying::default()).await.unwrap();
        let _worker = env.start_worker(&[]).await;
        let scripts = vec![vec![record_event("in"), wait_for_barrier("never")]; 4];
        env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        wait_until_limited(&env, SCRIPTED_ACTIVITY.name(), 3).await;
        env.wait_for_event_count("in", 1).await;
        assert_eq!(env.count_events("in"), 1);
    }
}
