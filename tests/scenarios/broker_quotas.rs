//! RabbitMQ's limits on channels, connections and queues.

use std::ops::Range;

use runtree::{
    RunId,
    Status::{self, *},
    WorkerState,
};
use runtree_core::schema::RecordKind;
use runtree_tests::{
    Process, Server, TestEnvironment, get_shared_amqp_url, get_shared_redis_url, run_rabbitmqctl,
    run_with_timeout, scripted_activity::*, wait_until,
};

use crate::FIXTURE_BINARY;

const QUEUE_QUOTA: usize = 30;
/// The queues of a worker with one activity: four ingress queues and two work queues.
const BASE_QUEUE_COUNT: usize = 6;

async fn create_environment(amqp_url: &str) -> TestEnvironment {
    TestEnvironment::with_urls(Some([get_shared_redis_url(), amqp_url.into()]), FIXTURE_BINARY)
        .await
}

/// Creates an environment in a new vhost, which has the same name as the namespace.
async fn create_environment_with_queue_quota(max_queues: usize) -> TestEnvironment {
    let vhost = format!("test{}", fastrand::u32(..));
    run_rabbitmqctl(&["add_vhost", &vhost]).await;
    run_rabbitmqctl(&["set_permissions", "-p", &vhost, "guest", ".*", ".*", ".*"]).await;
    let urls = [get_shared_redis_url(), format!("{}/{vhost}", get_shared_amqp_url())];
    let env =
        TestEnvironment::with_settings(Some(urls), &[("namespace", &vhost)], FIXTURE_BINARY).await;
    set_vhost_limit(&env, "max-queues", max_queues).await;
    env
}

async fn set_vhost_limit(env: &TestEnvironment, name: &str, limit: usize) {
    let vhost = &env.client.settings().namespace;
    let limits = format!(r#"{{"{name}": {limit}}}"#);
    run_rabbitmqctl(&["set_vhost_limits", "-p", vhost, &limits]).await;
}

/// Defines activities that return their input, and returns their names for `--only`.
fn define_activities(env: &TestEnvironment, indexes: Range<usize>) -> String {
    let names = Vec::from_iter(indexes.map(|index| format!("cat-{index}")));
    let sections = names.iter().map(|name| format!("[activity.{name}]\ncommand = ['cat']\n"));
    env.write_file("runtree.toml", &String::from_iter(sections));
    names.join(",")
}

async fn count_holding_queues(env: &TestEnvironment) -> usize {
    let vhost = &env.client.settings().namespace;
    run_rabbitmqctl(&["list_queues", "-p", vhost, "name"]).await.matches(".deferred.").count()
}

/// Starts parents that queue three children each, and then wait for the barrier `go`.
async fn start_slow_parents(env: &TestEnvironment, count: usize) -> Vec<RunId<Vec<Status>>> {
    let steps =
        [queue_conditional_children(), vec![record_event("queued"), wait_for_barrier("go")]]
            .concat();
    let expected_count = env.count_events("queued") + count;
    let parents = env.client.start_all(SCRIPTED_ACTIVITY, vec![steps; count]).await.unwrap();
    env.wait_for_event_count("queued", expected_count).await;
    parents
}

async fn assert_children_run_once(env: &TestEnvironment, parents: Vec<RunId<Vec<Status>>>) {
    env.release_barrier("go");
    for parent in &parents {
        assert_eq!(env.wait_for_child_statuses(*parent).await, [Succeeded, Skipped, Succeeded]);
    }
    assert_eq!(env.count_events("success"), parents.len());
    assert_eq!(env.count_events("failure"), 0);
    assert_eq!(env.count_events("always"), parents.len());
    let store = env.connect_store().await;
    wait_until("no deferred exchange is recorded", async || {
        store.count_records(RecordKind::DeferredExchange).await.unwrap() == 0
    })
    .await;
}

#[tokio::test]
async fn worker_opens_more_connections_when_its_queues_exceed_channel_max() {
    run_with_timeout(async {
        let rabbitmq = Server::start_rabbitmq(&["channel_max = 256"]).await;
        let env = create_environment(&rabbitmq.url).await;
        let names = define_activities(&env, 0..141);
        let _worker = env.start_worker(&["--only", &names]).await;
        let connections =
            rabbitmq.run_rabbitmqctl(&["list_connections", "client_properties"]).await;
        // A connection that timed out on a busy machine may still serve its subscriptions.
        assert!(
            (2..=4).contains(&connections.matches("runtree consumer").count()),
            "{connections}"
        );

        for should_reconnect in [false, true] {
            if should_reconnect {
                rabbitmq.run_rabbitmqctl(&["close_all_connections", "test"]).await;
            }
            let mut ids = Vec::new();
            for name in names.split(',') {
                let activity = runtree::Activity::<u8, u8>::new(name.to_owned().leak());
                ids.push(env.client.start(activity, 7).await.unwrap());
            }
            let outcomes = env.client.wait_all(ids).await.unwrap();
            assert_eq!(
                outcomes.iter().filter(|outcome| outcome.status() == Succeeded).count(),
                141
            );
        }
    })
    .await;
}

#[tokio::test]
async fn concurrent_deferred_exchanges_stay_within_channel_max() {
    run_with_timeout(async {
        let mut env =
            create_environment(&format!("{}?channel_max=16", get_shared_amqp_url())).await;
        env.set_variable("RUNTREE_PARK_AFTER", "0");
        let _worker = env.start_worker(&["--only", "play"]).await;
        let parents = start_slow_parents(&env, 40).await;
        let queues = run_rabbitmqctl(&["list_queues", "name"]).await;
        assert!(parents.iter().all(|parent| queues.contains(&format!(".deferred.{parent}"))));
        assert_children_run_once(&env, parents).await;
        assert!(!env.read_process_log().contains("channel_max"));
    })
    .await;
}

/// Starts more parents than the quota allows queues, and waits until a worker has backed off.
async fn exceed_queue_quota(env: &TestEnvironment) -> (Vec<Process>, Vec<RunId<Vec<Status>>>) {
    let workers = env.start_workers(2, &["--only", "play"]).await;
    // Start them in two groups, because concurrent declarations can all pass RabbitMQ's check of
    // the quota.
    let mut parents = start_slow_parents(env, 40).await;
    parents.extend(start_slow_parents(env, 20).await);
    wait_until("a worker backs off", async || env.read_process_log().contains("are limited to"))
        .await;
    (workers, parents)
}

/// Starts a worker with `count` new activities, and calls one of them.
async fn assert_new_worker_serves(env: &TestEnvironment, count: usize) {
    let names = define_activities(env, 0..count);
    let mut worker = env.start_worker(&["--only", &names, "--no-coordinator"]).await;
    assert!(!worker.has_exited());
    assert_eq!(env.run_cli(&["call", "cat-0", "--input", "7"]).await.expect_success(), "7");
}

#[tokio::test]
async fn deferred_exchanges_back_off_from_a_queue_quota_and_leave_capacity_for_a_new_worker() {
    run_with_timeout(async {
        let env = create_environment_with_queue_quota(QUEUE_QUOTA).await;
        let (_workers, parents) = exceed_queue_quota(&env).await;
        let max_count = (QUEUE_QUOTA - BASE_QUEUE_COUNT) * 2 / 3;
        wait_until("at most two thirds of the free queues are used", async || {
            (1..=max_count).contains(&count_holding_queues(&env).await)
        })
        .await;
        assert_new_worker_serves(&env, 3).await;
        assert_children_run_once(&env, parents).await;
        assert_eq!(count_holding_queues(&env).await, 0);
    })
    .await;
}

#[tokio::test]
async fn deferred_exchanges_back_off_from_a_queue_quota_when_park_after_is_0() {
    run_with_timeout(async {
        let mut env = create_environment_with_queue_quota(QUEUE_QUOTA).await;
        env.set_variable("RUNTREE_PARK_AFTER", "0");
        let (_workers, parents) = exceed_queue_quota(&env).await;
        assert_new_worker_serves(&env, 3).await;
        assert_children_run_once(&env, parents).await;
        assert_eq!(count_holding_queues(&env).await, 0);
    })
    .await;
}

#[tokio::test]
async fn deferred_exchanges_that_fill_a_queue_quota_are_evicted_for_required_queues() {
    run_with_timeout(async {
        let env = create_environment_with_queue_quota(QUEUE_QUOTA).await;
        let _worker = env.start_worker(&["--only", "play"]).await;
        // This reaches the quota exactly, so no declaration has been rejected yet.
        let free_count = QUEUE_QUOTA - BASE_QUEUE_COUNT;
        let parents = start_slow_parents(&env, free_count).await;
        wait_until("the quota is full", async || count_holding_queues(&env).await == free_count)
            .await;

        // These need 22 of the 24 queues, and the index and the lock need two more.
        assert_new_worker_serves(&env, 11).await;
        assert!(env.client.list_rejected_messages(10).await.unwrap().is_empty());
        assert!(count_holding_queues(&env).await <= 2);
        assert_children_run_once(&env, parents).await;
    })
    .await;
}

#[tokio::test]
async fn insufficient_quota_is_named_in_the_error() {
    run_with_timeout(async {
        let env = create_environment_with_queue_quota(0).await;
        for limit in [2, 4] {
            set_vhost_limit(&env, "max-queues", limit).await;
            let output =
                env.run_cli(&["worker"]).await.expect_failure(2, "queue quota (max-queues");
            assert!(output.stderr.contains(&format!("({limit}) is reached")), "{output:?}");
        }
        env.run_cli(&["rejected", "list"]).await.expect_failure(2, "queue quota (max-queues");

        // A worker that has some of its queues retries the declaration of the others.
        set_vhost_limit(&env, "max-queues", 5).await;
        let _worker = env.spawn_cli(&["worker", "--only", "add-five"]);
        wait_until("the log names the quota", async || {
            env.read_process_log().contains("queue quota")
        })
        .await;
        set_vhost_limit(&env, "max-queues", 6).await;
        wait_until("the worker is ready", async || {
            env.client
                .workers()
                .await
                .unwrap()
                .iter()
                .any(|worker| worker.state == WorkerState::Ready)
        })
        .await;
        assert_eq!(env.client.call(ADD_FIVE, 1).await.unwrap(), 6);

        set_vhost_limit(&env, "max-connections", 1).await;
        env.run_cli(&["worker"]).await.expect_failure(2, "has reached a limit on connections");
    })
    .await;
}
