//! RabbitMQ's consumer timeout, memory alarm, redelivery limit and acknowledgements.

use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::{Connection, options::*};
use runtree::Status::*;
use runtree_core::schema::{Queue, QueueClass};
use runtree_storage::IngressQueue;
use runtree_tests::{
    Backend, Server, TestEnvironment, get_shared_amqp_url, get_shared_redis_url, run_with_timeout,
    scripted_activity::{Step::*, *},
    wait_until,
};

use crate::FIXTURE_BINARY;

async fn create_environment(rabbitmq: &Server) -> TestEnvironment {
    TestEnvironment::with_urls(Some([get_shared_redis_url(), rabbitmq.url.clone()]), FIXTURE_BINARY)
        .await
}

#[tokio::test]
async fn attempts_waits_and_delays_can_exceed_the_consumer_timeout() {
    run_with_timeout(async {
        let rabbitmq = Server::start_rabbitmq(&["consumer_timeout = 1000"]).await;
        rabbitmq
            .run_rabbitmqctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 200)."])
            .await;
        let env = create_environment(&rabbitmq).await;
        let _worker = env.start_worker(&["--only", "play", "--slots", "2"]).await;
        let parent_steps = vec![
            record_event("wait"),
            Start(vec![record_event("run"), wait_for_barrier("go")]),
            Wait,
        ];
        let parent = env.client.start(SCRIPTED_ACTIVITY, parent_steps).await.unwrap();
        let steps = vec![record_event("delay")];
        let delayed_id =
            env.client.start(SCRIPTED_ACTIVITY, steps).delay(Duration::from_secs(4)).await.unwrap();
        env.wait_for_run(delayed_id).await;
        env.release_barrier("go");
        assert_eq!(env.wait_for_child_statuses(parent).await, [Succeeded]);
        assert_eq!(env.read_sorted_events(), ["delay", "run", "wait"]);
    })
    .await;
}

#[tokio::test]
async fn publisher_channel_is_replaced_after_a_nack() {
    run_with_timeout(async {
        let rabbitmq = Server::start_rabbitmq(&[]).await;
        let policy = r#"{"max-length": 1, "overflow": "reject-publish"}"#;
        rabbitmq.run_rabbitmqctl(&["set_policy", "short", "roots", policy]).await;
        let env = create_environment(&rabbitmq).await;
        let (_, broker) = env.connect_backend().await;
        let queue = Queue { class: QueueClass::Roots, activity: "a".into() };
        let list_channels = async || {
            rabbitmq.run_rabbitmqctl(&["list_channels", "--no-table-headers", "pid"]).await
        };
        broker.publish(&queue, "first".into()).await.unwrap();
        let first_channel = list_channels().await;
        assert_eq!(first_channel.lines().count(), 1);

        wait_until("a publish is nacked and the first channel is closed", async || {
            broker.publish(&queue, "more".into()).await.is_err()
                && !list_channels().await.contains(first_channel.trim())
        })
        .await;
        broker.check_publishing().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn submits_succeed_during_a_memory_alarm_and_their_runs_finish_after_it() {
    run_with_timeout(async {
        let rabbitmq = Server::start_rabbitmq(&[]).await;
        let env = create_environment(&rabbitmq).await;
        let _worker = env.start_worker(&["--only", "play"]).await;
        let steps = [
            queue_conditional_children(),
            vec![wait_for_barrier("go"), Start(vec![record_event("child")]), Wait],
        ]
        .concat();
        let mut ids =
            env.client.start_all(SCRIPTED_ACTIVITY, vec![steps.clone(); 20]).await.unwrap();

        rabbitmq.run_rabbitmqctl(&["set_vm_memory_high_watermark", "absolute", "1MB"]).await;
        wait_until("a publisher is blocked", async || {
            ids.push(env.client.start(SCRIPTED_ACTIVITY, steps.clone()).await.unwrap());
            rabbitmq.run_rabbitmqctl(&["list_connections", "state"]).await.contains("blocked")
        })
        .await;
        env.release_barrier("go");
        ids.extend(
            env.client.start_all(SCRIPTED_ACTIVITY, vec![steps.clone(); 200]).await.unwrap(),
        );
        let input = serde_json::to_string(&steps).unwrap();
        ids.push(env.run_cli(&["start", "play", "--input", &input]).await.parse_run_id().cast());
        assert!(env.count_events("success") < ids.len());

        rabbitmq.run_rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]).await;
        for id in &ids {
            assert_eq!(
                env.wait_for_child_statuses(*id).await,
                [Succeeded, Skipped, Succeeded, Succeeded]
            );
        }
        assert_eq!(env.count_events("child"), ids.len());
        assert_eq!(env.count_events("success"), ids.len());
    })
    .await;
}

#[tokio::test]
async fn message_survives_25_redeliveries() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let id = env.client.start(ADD_FIVE, 1).await.unwrap();
        env.client.close().await;
        let queue = format!("{}.roots.add-five", env.client.settings().namespace);
        let connection =
            Connection::connect(&get_shared_amqp_url(), Default::default()).await.unwrap();
        for _ in 0..=25 {
            // No coordinator is running that could republish the run, so each delivery is of the
            // same message.
            let channel = connection.create_channel().await.unwrap();
            let get_message =
                || channel.basic_get(queue.as_str().into(), BasicGetOptions::default());
            wait_until("the message is delivered", async || get_message().await.unwrap().is_some())
                .await;
            channel.close(200, "".into()).await.unwrap();
        }
        let _worker = env.start_worker(&["--no-coordinator"]).await;
        assert_eq!(env.wait_for_run(id).await.status, Succeeded);
    })
    .await;
}

#[tokio::test]
async fn messages_acknowledged_just_before_a_close_are_not_redelivered() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let (_, broker) = env.connect_backend().await;
        let ingress = broker.get_ingress().unwrap();
        let exchange = format!("{}.submit", env.client.settings().namespace);
        let connection =
            Connection::connect(&get_shared_amqp_url(), Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        for round in 0..20_u8 {
            let mut consumer = ingress.consume_messages(IngressQueue::Submit, 1_000).await.unwrap();
            let mut messages = Vec::new();
            let body = [round];
            for _ in 0..500 {
                let (options, properties) = Default::default();
                let exchange = exchange.as_str().into();
                channel
                    .basic_publish(exchange, "".into(), options, &body, properties)
                    .await
                    .unwrap();
            }
            while messages.len() < 500 {
                messages.extend(consumer.receive_batch(500).await.unwrap());
            }
            assert!(
                messages.iter().all(|message| message.body() == body),
                "round {round} received a message of an earlier round"
            );
            try_join_all(messages.iter().map(|message| consumer.ack(message, false)))
                .await
                .unwrap();
            consumer.close().await;
        }
    })
    .await;
}
