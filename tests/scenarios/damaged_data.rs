//! A permanent error, such as a corrupt record, affects only one run or one reply.

use runtree::{RunId, Status::*};
use runtree_core::{
    Id,
    schema::{Commit, RecordKey, RecordKind, encode_record},
};
use runtree_tests::{TestEnvironment, on_both_backends, scripted_activity::*};

use crate::FIXTURE_BINARY;

fn get_run_key<O>(id: RunId<O>) -> RecordKey {
    RecordKind::Run.to_key(id.to_string().parse::<Id>().unwrap())
}

async fn overwrite_record(env: &TestEnvironment, key: RecordKey, value: &impl serde::Serialize) {
    let commit = Commit {
        shard: key.id.shard(),
        puts: vec![(key, encode_record(1, value))],
        ..Commit::default()
    };
    env.connect_store().await.commit(&commit).await.unwrap();
}

on_both_backends! {
    binary = FIXTURE_BINARY;

    async fn corrupt_record_fails_its_run_and_blocks_no_other_run(env: TestEnvironment) {
        let ids = env.client.start_all(ADD_FIVE, 0..10).await.unwrap();
        overwrite_record(&env, get_run_key(ids[3]), &"not a run").await;
        assert_eq!(env.list_runs().await.len(), 9);
        let _worker = env.start_worker(&[]).await;
        for id in ids.iter().filter(|id| **id != ids[3]) {
            assert_eq!(env.wait_for_run(*id).await.status, Succeeded);
        }
        assert!(env.wait_for_run(ids[3]).await.error.unwrap().message.contains("damaged"));
        assert_eq!(
            env.client.inspect().get_activity_stats().await.unwrap()["add-five"].pending_count,
            0
        );
    }
}

#[tokio::test]
async fn run_is_republished_when_its_claim_and_finish_commits_are_lost() {
    runtree_tests::run_with_timeout(async {
        let env =
            TestEnvironment::with_settings(None, &[("allow_data_loss", "true")], FIXTURE_BINARY)
                .await;
        let inputs = [
            vec![record_event("lost")],
            vec![record_event("blocker"), wait_for_barrier("go")],
            vec![record_event("last")],
        ];
        let ids = env.client.start_all(SCRIPTED_ACTIVITY, inputs).await.unwrap();
        let store = env.connect_store().await;
        let key = get_run_key(ids[0]);
        let pending_record = store.read_records(&[key]).await.unwrap().remove(0).unwrap();
        let _worker = env.start_worker(&["--slots", "1"]).await;
        env.wait_for_run(ids[0]).await;
        env.wait_for_event_count("blocker", 1).await;
        assert_eq!(
            env.count_events("last"),
            0,
            "the message that holds all three runs must still be unacknowledged"
        );

        // Restore the pending record, to simulate a failover that loses the run's later commits.
        let puts = vec![(key, pending_record)];
        store.commit(&Commit { shard: key.id.shard(), puts, ..Commit::default() }).await.unwrap();
        env.release_barrier("go");
        env.wait_for_event_count("lost", 2).await;
    })
    .await;
}

#[cfg(feature = "server-tests")]
mod replies {
    use futures_util::StreamExt;
    use lapin::{BasicProperties, Channel, options::*, types::FieldTable};
    use runtree_core::{Run, schema::decode_record};
    use runtree_tests::{Backend, run_with_timeout, wait_until};

    use super::*;
    use crate::formats::open_channel;

    /// Submits a run over AMQP with `reply_to` set to a new queue, and returns the name of that
    /// queue.
    async fn publish_request(
        env: &TestEnvironment,
        channel: &Channel,
        queue_arguments: FieldTable,
        activity: &str,
    ) -> String {
        let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
        let queue = channel.queue_declare("".into(), options, queue_arguments).await.unwrap();
        let properties = BasicProperties::default()
            .with_reply_to(queue.name().clone())
            .with_content_type("application/msgpack".into());
        let exchange = format!("{}.submit", env.client.settings().namespace);
        let msgpack_null = [0xc0];
        let options = BasicPublishOptions::default();
        channel
            .basic_publish(exchange.into(), activity.into(), options, &msgpack_null, properties)
            .await
            .unwrap();
        queue.name().to_string()
    }

    async fn read_single_run(env: &TestEnvironment) -> Option<Run> {
        let record =
            env.connect_store().await.read_all_records(RecordKind::Run).await.unwrap().pop()?;
        Some(decode_record(&record).unwrap())
    }

    async fn start_manual_run(
        env: &TestEnvironment,
        channel: &Channel,
        queue_arguments: FieldTable,
    ) -> (String, Run) {
        let queue = publish_request(env, channel, queue_arguments, "approve").await;
        wait_until("the run exists", async || read_single_run(env).await.is_some()).await;
        (queue, read_single_run(env).await.unwrap())
    }

    const MANUAL_ACTIVITY: &str = "activity.approve = { manual = true, external = true }";

    #[tokio::test]
    async fn reply_falls_back_to_json_for_a_number_that_messagepack_cannot_represent() {
        run_with_timeout(async {
            let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
            env.write_file("runtree.toml", MANUAL_ACTIVITY);
            let _worker = env.start_worker(&[]).await;
            let (_connection, channel) = open_channel().await;
            let (queue, run) = start_manual_run(&env, &channel, FieldTable::default()).await;
            let digits = "9".repeat(375);
            let output: runtree::Json = serde_json::from_str(&digits).unwrap();
            env.client.complete(run.id.to_string().parse().unwrap(), Ok(output)).await.unwrap();

            let (options, arguments) = Default::default();
            let mut replies =
                channel.basic_consume(queue.into(), "".into(), options, arguments).await.unwrap();
            let reply = replies.next().await.unwrap().unwrap();
            assert_eq!(
                reply.properties.content_type().as_ref().unwrap().as_str(),
                "application/json"
            );
            assert!(
                String::from_utf8_lossy(&reply.data).contains(&format!(r#""output":{digits},"#))
            );
        })
        .await;
    }

    #[tokio::test]
    async fn nacked_reply_is_retried_for_as_long_as_its_run_is_retained() {
        run_with_timeout(async {
            let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
            env.write_file("runtree.toml", MANUAL_ACTIVITY);
            let _worker = env.start_worker(&[]).await;
            let (_connection, channel) = open_channel().await;
            let mut full_queue_arguments = FieldTable::default();
            full_queue_arguments.insert("x-max-length".into(), 0.into());
            full_queue_arguments.insert(
                "x-overflow".into(),
                lapin::types::LongString::from("reject-publish").into(),
            );
            let (_, mut run) = start_manual_run(&env, &channel, full_queue_arguments).await;
            // Simulate hours of nacks, after which the retry delay is long.
            run.pending_replies.as_mut().unwrap().nack_count = 100;
            overwrite_record(&env, RecordKind::Run.to_key(run.id), &run).await;
            env.client
                .complete(run.id.to_string().parse().unwrap(), Ok(runtree::Json::null()))
                .await
                .unwrap();

            let read_replies = async || {
                read_single_run(&env).await.unwrap().pending_replies.expect("the reply was dropped")
            };
            wait_until("the nack is counted", async || read_replies().await.nack_count == 101)
                .await;
            let retry_delay_ms =
                read_replies().await.retry_at - env.client.now().as_millisecond() as u64;
            assert!(retry_delay_ms > 60_000, "{retry_delay_ms}");
            env.run_cli(&["apply", "--retention", "1s"]).await.expect_success();
            wait_until("retention deletes the run", async || read_single_run(&env).await.is_none())
                .await;
        })
        .await;
    }
}
