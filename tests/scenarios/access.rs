//! Replies are never sent to runtree's internal queues. `tests/interop` tests the other access
//! rules.

use lapin::{BasicProperties, Connection, options::BasicPublishOptions};
use runtree::Status;
use runtree_core::{
    Id,
    schema::{Commit, RecordKind},
};
use runtree_tests::{Backend, TestEnvironment, get_shared_amqp_url, run_with_timeout, wait_until};

use crate::FIXTURE_BINARY;

#[tokio::test]
async fn stored_reply_to_that_names_an_internal_queue_gets_no_reply() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let namespace = &env.client.settings().namespace;
        let [allowed_queue, internal_queue] =
            ["repliesx", "rejected"].map(|suffix| format!("{namespace}.{suffix}"));
        // The first worker registers `echo`. The second consumes the message but cannot execute it.
        drop(env.start_worker(&["--no-coordinator"]).await);
        let coordinator = env.start_worker(&["--only", "play"]).await;
        env.client.inspect().count_ingress_messages().await.unwrap();
        let connection =
            Connection::connect(&get_shared_amqp_url(), Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let properties = BasicProperties::default().with_reply_to(allowed_queue.as_str().into());
        let exchange = format!("{namespace}.submit");
        let options = BasicPublishOptions::default();
        let publish =
            channel.basic_publish(exchange.into(), "echo".into(), options, b"1", properties);
        publish.await.unwrap();
        wait_until("the run exists", async || !env.list_runs().await.is_empty()).await;
        let run_id = env.list_runs().await[0].id;

        // Replace `reply_to` with an internal queue, which 0.1.0 accepted. The names have equal
        // length.
        let store = env.connect_store().await;
        let id = run_id.to_string().parse::<Id>().unwrap();
        let key = RecordKind::Run.to_key(id);
        let read_record =
            async || store.read_records(&[key]).await.unwrap().remove(0).unwrap().to_vec();
        let find_queue = |record: &[u8], queue: &str| {
            record.windows(queue.len()).position(|window| window == queue.as_bytes())
        };
        let mut record = read_record().await;
        let offset = find_queue(&record, &allowed_queue).unwrap();
        record[offset..][..internal_queue.len()].copy_from_slice(internal_queue.as_bytes());
        // The record starts with its version, which must change.
        record[0] ^= 1;
        let commit =
            Commit { shard: id.shard(), puts: vec![(key, record.into())], ..Commit::default() };
        store.commit(&commit).await.unwrap();

        let _workers = (coordinator, env.start_worker(&[]).await);
        assert_eq!(env.wait_for_run(run_id).await.status, Status::Succeeded);
        wait_until("no reply is pending", async || {
            find_queue(&read_record().await, &internal_queue).is_none()
        })
        .await;
        assert_eq!(
            env.client.inspect().count_ingress_messages().await.unwrap().unwrap().rejected_count,
            0
        );
    })
    .await;
}
