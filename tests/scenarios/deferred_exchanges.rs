//! Deferred exchanges and their holding queues, observed through RabbitMQ's own interfaces.

use lapin::{Connection, options::*};
use runtree::{RunId, Status::*};
use runtree_core::{
    Run,
    schema::{Queue, QueueClass, RecordKind, RunBatchMessage, decode_record},
};
use runtree_tests::{
    Backend, TestEnvironment, get_shared_amqp_url, run_rabbitmqctl, run_with_timeout,
    scripted_activity::*, wait_until,
};

use crate::FIXTURE_BINARY;

/// Returns the name of the deferred exchange of `parent`, which is also that of its holding queue.
fn get_exchange_name<O>(env: &TestEnvironment, parent: RunId<O>) -> String {
    format!("{}.deferred.{parent}", env.client.settings().namespace)
}

async fn open_channel() -> lapin::Channel {
    let connection = Connection::connect(&get_shared_amqp_url(), Default::default()).await;
    connection.unwrap().create_channel().await.unwrap()
}

/// Returns the number of messages in the queue, or `None` if the queue does not exist.
async fn get_queue_length(queue: &str) -> Option<u32> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let declaration =
        open_channel().await.queue_declare(queue.into(), passive, Default::default()).await;
    declaration.ok().map(|queue| queue.message_count())
}

fn build_slow_parent_script() -> Vec<Step> {
    [queue_conditional_children(), vec![record_event("queued"), wait_for_barrier("go")]].concat()
}

#[tokio::test]
async fn queued_children_of_a_slow_parent_wait_in_its_deferred_exchange() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let _workers = env.start_workers(2, &[]).await;
        let id = env.client.start(SCRIPTED_ACTIVITY, build_slow_parent_script()).await.unwrap();
        let exchange = get_exchange_name(&env, id);
        wait_until("the children are in the holding queue", async || {
            get_queue_length(&exchange).await == Some(3)
        })
        .await;
        assert!(run_rabbitmqctl(&["list_exchanges"]).await.contains(&exchange));
        env.client.queue(SCRIPTED_ACTIVITY, vec![record_event("late")], id).await.unwrap();
        wait_until("the client's child is in the holding queue", async || {
            get_queue_length(&exchange).await == Some(4)
        })
        .await;
        assert_eq!(env.read_events(), ["queued"]);

        env.release_barrier("go");
        assert_eq!(
            env.wait_for_child_statuses(id).await,
            [Succeeded, Skipped, Succeeded, Succeeded]
        );
        assert_eq!(env.read_sorted_events(), ["always", "late", "queued", "success"]);
        wait_until("the holding queue is deleted", async || {
            get_queue_length(&exchange).await.is_none()
        })
        .await;
        assert!(!run_rabbitmqctl(&["list_exchanges"]).await.contains(&exchange));

        // `dispatch` would be 2 if the outbox relay had published the children instead.
        let store = env.connect_store().await;
        let child_id = env.client.tree(id).await.unwrap().children[0].run.id.to_string();
        let key = RecordKind::Run.to_key(child_id.parse().unwrap());
        let record = store.read_records(&[key]).await.unwrap().remove(0).unwrap();
        let child_run: Run = decode_record(&record).unwrap();
        assert_eq!(child_run.dispatch_number, 1);
    })
    .await;
}

#[tokio::test]
async fn with_park_after_0_each_child_is_deferred_before_queue_returns() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        env.set_variable("RUNTREE_PARK_AFTER", "0");
        let _worker = env.start_worker(&[]).await;
        let id = env.client.start(SCRIPTED_ACTIVITY, build_slow_parent_script()).await.unwrap();
        env.wait_for_event_count("queued", 1).await;
        assert_eq!(get_queue_length(&get_exchange_name(&env, id)).await, Some(3));
        env.release_barrier("go");

        let scripts = vec![queue_conditional_children(); 30];
        let fast_parents = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        for id in fast_parents.into_iter().chain([id]) {
            assert_eq!(env.wait_for_child_statuses(id).await, [Succeeded, Skipped, Succeeded]);
            let exchange = get_exchange_name(&env, id);
            wait_until("the holding queue is deleted", async || {
                get_queue_length(&exchange).await.is_none()
            })
            .await;
        }
        assert_eq!(env.count_events("success"), 31);
    })
    .await;
}

#[tokio::test]
async fn purged_or_deleted_queues_are_refilled_from_the_state_store() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        env.set_variable("RUNTREE_LEASE", "5s");
        let _worker = env.start_worker(&["--only", "play"]).await;
        let scripts = vec![build_slow_parent_script(); 2];
        let parents = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        let holding_queues =
            [get_exchange_name(&env, parents[0]), get_exchange_name(&env, parents[1])];
        let scripts = vec![vec![record_event("pending")]; 300];
        let purged_ids = env.client.start_all(SECONDARY_ACTIVITY, scripts).await.unwrap();
        let scripts = vec![vec![record_event("pending")]; 300];
        let deleted_ids = env.client.start_all(THREE_ATTEMPTS, scripts).await.unwrap();
        env.client.close().await;
        for queue in &holding_queues {
            wait_until("the children are in the holding queue", async || {
                get_queue_length(queue).await == Some(3)
            })
            .await;
        }

        let namespace = &env.client.settings().namespace;
        let get_root_queue =
            |activity: ScriptedActivity| format!("{namespace}.roots.{}", activity.name());
        let channel = open_channel().await;
        for queue in [&holding_queues[0], &get_root_queue(SECONDARY_ACTIVITY)] {
            let options = QueuePurgeOptions::default();
            let purged_count = channel.queue_purge(queue.as_str().into(), options).await.unwrap();
            assert!(purged_count > 0);
        }
        for queue in [
            &holding_queues[1],
            &get_root_queue(THREE_ATTEMPTS),
            &get_root_queue(SCRIPTED_ACTIVITY),
        ] {
            channel
                .queue_delete(queue.as_str().into(), QueueDeleteOptions::default())
                .await
                .unwrap();
        }
        env.client.call(SCRIPTED_ACTIVITY, vec![]).await.unwrap();
        env.release_barrier("go");
        for id in parents {
            assert_eq!(env.wait_for_child_statuses(id).await, [Succeeded, Skipped, Succeeded]);
        }

        // Traffic keeps one queue non-empty, so the loss of its earlier messages can be detected
        // only
        // from the delivery of later ones.
        let _other_worker = env.start_worker(&["--only", "special,retried"]).await;
        let traffic = async {
            loop {
                env.client.call(SECONDARY_ACTIVITY, vec![]).await.unwrap();
            }
        };
        let lost_ids = purged_ids.into_iter().chain(deleted_ids);
        tokio::select! {
            outcomes = env.client.wait_all(lost_ids) => assert_eq!(outcomes.unwrap().len(), 600),
            () = traffic => {}
        }
        assert_eq!(env.count_events("pending"), 600);
        assert_eq!(env.count_events("success"), 2);
    })
    .await;
}

#[tokio::test]
async fn redelivered_deferred_message_does_not_block_its_recovered_run() {
    run_with_timeout(async {
        let mut env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        env.set_variable("RUNTREE_LEASE", crate::SHORT_LEASE);
        let _coordinator = env.spawn_cli(&["coordinator", "--listen", "127.0.0.1:0"]);
        let worker = env.start_worker(&["--only", "play", "--no-coordinator"]).await;
        let scripts = vec![vec![record_event("busy"), wait_for_barrier("go")]; 2];
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, scripts).await.unwrap();
        env.wait_for_event_count("busy", 2).await;
        drop(worker);
        wait_until("the attempts are reclaimed", async || {
            env.get_run(ids[0]).await.status == Pending
        })
        .await;

        // Recovered runs start one at a time, so the second is still pending when its message
        // arrives.
        let (store, broker) = env.connect_backend().await;
        let keys = Vec::from_iter(
            ids.iter().map(|id| RecordKind::Run.to_key(id.to_string().parse().unwrap())),
        );
        for record in store.read_records(&keys).await.unwrap() {
            let message =
                RunBatchMessage { records: vec![record.unwrap()], ..RunBatchMessage::default() };
            broker
                .publish(
                    &Queue { class: QueueClass::Children, activity: "play".into() },
                    message.encode(),
                )
                .await
                .unwrap();
        }
        let _worker = env.start_worker(&["--only", "play"]).await;
        env.wait_for_event_count("busy", 3).await;
        env.client.call(SCRIPTED_ACTIVITY, vec![]).priority().await.unwrap();
        env.release_barrier("go");
        assert_eq!(env.client.wait_all(ids).await.unwrap().len(), 2);
    })
    .await;
}
