//! Server restarts and network faults.

use std::time::{Duration, Instant};

use runtree::{Outcome, RunId, Status, Status::*, WorkerState};
use runtree_core::schema::RecordKind;
use runtree_tests::{
    Backend, Proxy, Server, TestEnvironment, get_shared_amqp_url, get_shared_redis_url,
    run_with_timeout,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::{FIXTURE_BINARY, SHORT_LEASE};

async fn wait_for_worker_state(env: &TestEnvironment, state: WorkerState) {
    let has_state =
        async || env.client.workers().await.unwrap().iter().any(|worker| worker.state == state);
    wait_until(&format!("the worker is {state:?}"), has_state).await;
}

/// Starts a parent that ends after `barrier_step`, and waits until its queued children are in a
/// deferred exchange.
async fn start_parent_with_deferred_children(
    env: &TestEnvironment,
    activity: ScriptedActivity,
    barrier_step: Step,
) -> RunId<Vec<Status>> {
    let steps = [
        queue_conditional_children(),
        vec![record_event("started"), barrier_step, record_event("ending")],
    ]
    .concat();
    let id = env.client.start(activity, steps).await.unwrap();
    let store = env.connect_store().await;
    wait_until("the deferred exchange is recorded", async || {
        store.count_records(RecordKind::DeferredExchange).await.unwrap() == 1
    })
    .await;
    id
}

#[tokio::test]
async fn work_resumes_after_rabbitmq_restarts_with_or_without_its_data_while_a_parent_ends() {
    run_with_timeout(async {
        let mut rabbitmq = Server::start_rabbitmq(&[]).await;
        let server_urls = Some([get_shared_redis_url(), rabbitmq.url.clone()]);
        let env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
        let _worker = env.start_worker(&["--only", "play"]).await;
        let steps = vec![record_event("long"), wait_for_barrier("last")];
        let long_run = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        for (barrier, should_delete_data) in [("kept", false), ("wiped", true)] {
            let parent = start_parent_with_deferred_children(
                &env,
                SCRIPTED_ACTIVITY,
                wait_for_barrier(barrier),
            )
            .await;
            rabbitmq.kill().await;
            wait_for_worker_state(&env, WorkerState::Connecting).await;
            env.release_barrier(barrier);
            assert_eq!(env.wait_for_run(parent).await.status, Succeeded);
            let submitted_during_outage = env
                .run_cli(&["start", "play", "--input", r#"[{"Mark": "meanwhile"}]"#])
                .await
                .parse_run_id();

            if should_delete_data {
                rabbitmq.delete_data();
            }
            rabbitmq.start().await;
            wait_for_worker_state(&env, WorkerState::Ready).await;
            assert_eq!(env.wait_for_child_statuses(parent).await, [Succeeded, Skipped, Succeeded]);
            assert_eq!(env.wait_for_run(submitted_during_outage).await.status, Succeeded);
        }
        env.release_barrier("last");
        assert_eq!(env.wait_for_run(long_run).await.attempt, 1);
        assert_eq!(env.count_events("long"), 1);
        assert_eq!(env.count_events("started"), 2);
        assert_eq!(env.count_events("success"), 2);
        assert_eq!(env.count_events("always"), 2);
        assert_eq!(env.count_events("meanwhile"), 2);
    })
    .await;
}

#[tokio::test]
async fn work_resumes_after_rabbitmq_connections_are_closed_or_blackholed() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let proxy = Proxy::start(&get_shared_amqp_url()).await;
        env.set_variable("RUNTREE_AMQP_URL", &proxy.url);
        let _worker = env.start_worker(&["--only", "play"]).await;
        let start_batch = || {
            let steps = vec![record_event("parent"), Start(vec![record_event("child")]), Wait];
            env.client.start_all(SCRIPTED_ACTIVITY, vec![steps; 50])
        };
        let steps = vec![record_event("long"), wait_for_barrier("last")];
        let mut ids = vec![env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap()];
        for _ in 0..3 {
            ids.extend(start_batch().await.unwrap());
            proxy.close_connections().await;
            tokio::time::sleep(Duration::from_millis(500)).await;
            proxy.resume_forwarding().await;
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
        env.client.wait_all(ids[1..].to_vec()).await.unwrap();
        wait_for_worker_state(&env, WorkerState::Ready).await;

        proxy.blackhole_traffic().await;
        ids.extend(start_batch().await.unwrap());
        wait_for_worker_state(&env, WorkerState::Connecting).await;
        proxy.resume_forwarding().await;
        wait_for_worker_state(&env, WorkerState::Ready).await;
        env.release_barrier("last");
        let outcomes = env.client.wait_all(ids).await.unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.status() == Succeeded));
        assert_eq!(env.count_events("long"), 1);
        assert_eq!(env.count_events("parent"), 200);
        assert_eq!(env.count_events("child"), 200);
    })
    .await;
}

#[tokio::test]
async fn parent_that_returns_during_a_redis_outage_finishes_exactly_once() {
    run_with_timeout(async {
        let mut redis = Server::start_redis(&[]).await;
        let server_urls = Some([redis.url.clone(), get_shared_amqp_url()]);
        let mut env = TestEnvironment::with_urls(server_urls, FIXTURE_BINARY).await;
        env.set_variable("RUNTREE_LEASE", SHORT_LEASE);
        let _workers = env.start_workers(2, &[]).await;
        // The parent's attempt returns before the lease expires, so it succeeds although it is
        // at-most-once.
        let parent =
            start_parent_with_deferred_children(&env, NO_RECOVERY, wait_for_barrier("go")).await;
        let steps = vec![record_event("recoverable"), wait_for_barrier("last")];
        let recoverable_run = env.client.start(SCRIPTED_ACTIVITY, steps).await.unwrap();
        let steps = vec![record_event("at-most-once"), wait_for_barrier("last")];
        let at_most_once_run = env.client.start(NO_RECOVERY, steps).await.unwrap();
        env.wait_for_event_count("recoverable", 1).await;
        env.wait_for_event_count("at-most-once", 1).await;

        let outage = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            redis.kill().await;
            env.release_barrier("go");
            env.wait_for_event_count("ending", 1).await;
            tokio::time::sleep(Duration::from_secs(5)).await;
            redis.start().await;
        };
        let (outcome, ()) = tokio::join!(env.client.wait(parent), outage);
        assert_eq!(outcome.unwrap(), Outcome::Succeeded(vec![]));
        assert_eq!(env.wait_for_child_statuses(parent).await, [Succeeded, Skipped, Succeeded]);
        assert_eq!(env.count_events("started"), 1);
        assert_eq!(env.count_events("success"), 1);
        assert_eq!(env.count_events("always"), 1);

        // The worker could not renew its lease, so it stopped the attempt and requeued the run.
        env.wait_for_event_count("recoverable", 2).await;
        env.release_barrier("last");
        assert_eq!(env.wait_for_run(recoverable_run).await.status, Succeeded);
        assert!(
            env.client.logs(recoverable_run).await.unwrap().is_empty(),
            "the stopped attempt was counted as a worker loss"
        );
        assert_eq!(env.wait_for_run(at_most_once_run).await.status, Failed);
        assert_eq!(env.count_events("at-most-once"), 1);
    })
    .await;
}

#[tokio::test]
async fn wait_returns_for_a_child_that_ended_while_redis_was_unreachable() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let _child_worker = env.start_worker(&["--only", "play"]).await;
        let proxy = Proxy::start(&get_shared_redis_url()).await;
        env.set_variable("RUNTREE_REDIS_URL", &proxy.url);
        env.set_variable("RUNTREE_LEASE", "60s");
        let _parent_worker = env.start_worker(&["--only", "special"]).await;
        for (fault, max_seconds) in [("closed", 4), ("blackholed", 15)] {
            let steps = vec![Start(vec![wait_for_barrier(fault)]), Wait];
            let parent = env.client.start(SECONDARY_ACTIVITY, steps).await.unwrap();
            wait_until("the parent is waiting", async || env.get_run(parent).await.waiting).await;
            if fault == "closed" {
                proxy.close_connections().await;
            } else {
                proxy.blackhole_traffic().await;
            }
            env.release_barrier(fault);
            let child = env.client.tree(parent).await.unwrap().children[0].run.id;
            env.wait_for_run(child).await;
            assert_eq!(env.get_run(parent).await.status, Running);

            proxy.resume_forwarding().await;
            let resumed_at = Instant::now();
            assert_eq!(env.client.wait(parent).await.unwrap(), Outcome::Succeeded(vec![Succeeded]));
            assert!(
                resumed_at.elapsed() < Duration::from_secs(max_seconds),
                "{fault}: {:?}",
                resumed_at.elapsed()
            );
            assert_eq!(env.get_run(parent).await.attempt, 1);
        }
    })
    .await;
}

#[tokio::test]
async fn commits_whose_replies_are_lost_apply_exactly_once() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let proxy = Proxy::start(&get_shared_redis_url()).await;
        env.set_variable("RUNTREE_REDIS_URL", &proxy.url);
        let _workers = env.start_workers(2, &["--slots", "8"]).await;
        let steps = [
            queue_conditional_children(),
            vec![Call(vec![record_event("call")]), Start(vec![record_event("start")]), Wait],
        ]
        .concat();
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, vec![steps; 300]).await.unwrap();
        for _ in 0..20 {
            tokio::time::sleep(Duration::from_millis(120)).await;
            proxy.close_connections().await;
            proxy.resume_forwarding().await;
        }
        for id in ids {
            assert_eq!(
                env.wait_for_child_statuses(id).await,
                [Succeeded, Skipped, Succeeded, Succeeded, Succeeded]
            );
        }
        for event in ["call", "start", "success", "always"] {
            assert_eq!(env.count_events(event), 300, "{event}");
        }
    })
    .await;
}
