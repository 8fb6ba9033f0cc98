//! The conformance suite, which every implementation of `StateStore` and `Broker` passes.
//!
//! Each test receives two independent clients of one namespace, as two processes would have.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, future::try_join_all};
use runtree_core::{
    Id, When,
    schema::{
        ABSENT_VERSION, Commit, CommitResult, Index, IndexScan, Queue, QueueClass, RecordKey,
        RecordKind,
    },
};
use runtree_storage::{Broker, Sqlite, StateStore};

struct Client {
    store: Arc<dyn StateStore>,
    broker: Arc<dyn Broker>,
}

const SHARD: u8 = 3;
/// Not valid text, to verify that records are binary-safe.
const RECORD_BODY: &[u8] = b"\0\xff";
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(20);

fn build_id(number: u32) -> Id {
    Id::generate(1, number.into(), SHARD)
}

fn build_record(version: u64, body: &[u8]) -> Bytes {
    [&version.to_be_bytes(), body].concat().into()
}

fn build_empty_commit() -> Commit {
    Commit { shard: SHARD, ..Commit::default() }
}

fn build_put_commit(key: RecordKey, expected_version: u64, new_version: u64) -> Commit {
    Commit {
        checks: vec![(key, expected_version)],
        puts: vec![(key, build_record(new_version, RECORD_BODY))],
        ..build_empty_commit()
    }
}

fn build_queue(activity: &str) -> Queue {
    Queue { class: QueueClass::Roots, activity: activity.into() }
}

async fn receive_next<T>(stream: &mut (impl Stream<Item = T> + Unpin)) -> T {
    let result = tokio::time::timeout(RECEIVE_TIMEOUT, stream.next()).await;
    result.expect("timed out waiting for an item").expect("the stream ended")
}

async fn conflict_writes_nothing_and_returns_current_records(first: Client, second: Client) {
    let [existing_key, new_key, missing_key] =
        [1, 2, 3].map(|number| RecordKind::Run.to_key(build_id(number)));
    let initial_commit = build_put_commit(existing_key, ABSENT_VERSION, 7);
    assert_eq!(first.store.commit(&initial_commit).await.unwrap(), CommitResult::Applied);

    let stale_commit = Commit {
        checks: vec![(existing_key, 6), (new_key, ABSENT_VERSION), (missing_key, 5)],
        puts: vec![(new_key, build_record(8, b""))],
        deletes: vec![existing_key],
        added_entries: vec![(Index::Timers, "x".into())],
        ..build_empty_commit()
    };
    let current_record = Some(build_record(7, RECORD_BODY));
    let expected =
        CommitResult::Conflict(vec![(existing_key, current_record.clone()), (missing_key, None)]);
    assert_eq!(second.store.commit(&stale_commit).await.unwrap(), expected);

    let records = second.store.read_records(&[new_key, existing_key]).await.unwrap();
    assert_eq!(records, [None, current_record]);
    let scan = IndexScan::new(SHARD, Index::Timers, b"", 9);
    assert!(second.store.scan_indexes(&[scan]).await.unwrap()[0].is_empty());
}

async fn exactly_one_concurrent_commit_is_applied(first: Client, second: Client) {
    let key = RecordKind::Run.to_key(build_id(1));
    let commits: Vec<_> =
        (1..=40).map(|version| build_put_commit(key, ABSENT_VERSION, version)).collect();
    let clients = [&first, &second].into_iter().cycle();
    let calls = commits.iter().zip(clients).map(|(commit, client)| client.store.commit(commit));
    let results = try_join_all(calls).await.unwrap();
    assert_eq!(results.iter().filter(|result| **result == CommitResult::Applied).count(), 1);
}

async fn commit_supports_many_keys_and_large_records(first: Client, second: Client) {
    let log_keys: Vec<_> =
        (0..10_000).map(|page| RecordKind::Log.to_page_key(build_id(1), page)).collect();
    let mut large_commit = build_empty_commit();
    for key in &log_keys {
        large_commit.checks.push((*key, ABSENT_VERSION));
        large_commit.puts.push((*key, build_record(1, &key.page.to_be_bytes())));
    }
    large_commit
        .puts
        .push((RecordKind::Input.to_key(build_id(1)), build_record(1, &vec![7; 8 << 20])));
    assert_eq!(first.store.commit(&large_commit).await.unwrap(), CommitResult::Applied);

    let written_keys: Vec<_> = large_commit.puts.iter().map(|(key, _)| *key).collect();
    let expected: Vec<_> =
        large_commit.puts.iter().map(|(_, record)| Some(record.clone())).collect();
    let actual = second.store.read_records(&written_keys).await.unwrap();
    // `assert_eq!` would print megabytes on failure.
    assert!(actual == expected, "the records read differ from the records written");
    assert_eq!(second.store.count_records(RecordKind::Log).await.unwrap(), 10_000);

    let CommitResult::Conflict(conflicts) = first.store.commit(&large_commit).await.unwrap() else {
        panic!("expected the repeated commit to conflict");
    };
    assert!(conflicts.iter().map(|(key, _)| key).eq(&log_keys));

    let delete_commit = Commit { deletes: log_keys[1..].to_vec(), ..build_empty_commit() };
    first.store.commit(&delete_commit).await.unwrap();
    let remaining_records = second.store.read_all_records(RecordKind::Log).await.unwrap();
    assert_eq!(remaining_records, [build_record(1, &[0; 4])]);
}

async fn index_entries_are_scanned_in_byte_order(first: Client, second: Client) {
    let entries: [&[u8]; 5] = [b"a\0", b"b\0", b"b\x7f", b"b\xff\xff", b"c"];
    let entries = entries.map(Bytes::from_static);
    let added_entries = entries.iter().rev().map(|entry| (Index::Outbox, entry.clone())).collect();
    first.store.commit(&Commit { added_entries, ..build_empty_commit() }).await.unwrap();
    // The second removal names another index, so it has no effect.
    let removed_entries =
        vec![(Index::Outbox, entries[0].clone()), (Index::ClaimedAttempts, entries[1].clone())];
    first.store.commit(&Commit { removed_entries, ..build_empty_commit() }).await.unwrap();

    let build_scan = |prefix: &[u8], limit| IndexScan::new(SHARD, Index::Outbox, prefix, limit);
    let prefix_scan = build_scan(b"b", 9);
    let limited_scan = build_scan(b"", 2);
    let mut resumed_scan = build_scan(b"", 9);
    resumed_scan.advance_cursor(entries[2].clone());
    let reverse_scan = IndexScan { is_descending: true, ..build_scan(b"", 1) };
    let other_shard_scan = IndexScan { shard: SHARD + 1, ..build_scan(b"", 9) };
    let scans = [prefix_scan, limited_scan, resumed_scan, reverse_scan, other_shard_scan];
    let actual = second.store.scan_indexes(&scans).await.unwrap();
    assert_eq!(actual, [&entries[1..4], &entries[1..3], &entries[3..], &entries[4..], &[]]);
}

async fn only_applied_commits_notify_subscribers(first: Client, second: Client) {
    let mut notifications = second.store.subscribe_to_notifications().await.unwrap();
    let key = RecordKind::Run.to_key(build_id(1));
    let conflicting =
        Commit { notification: Some("conflict".into()), ..build_put_commit(key, 5, 6) };
    first.store.commit(&conflicting).await.unwrap();
    let applied =
        Commit { notification: Some("applied".into()), ..build_put_commit(key, ABSENT_VERSION, 6) };
    first.store.commit(&applied).await.unwrap();
    assert_eq!(receive_next(&mut notifications).await, "applied");
}

async fn status_reports_current_time_and_free_capacity(client: Client, _: Client) {
    let status = client.store.clone_with_new_connection().get_status().await.unwrap();
    let wall_clock_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    assert!(status.now.abs_diff(wall_clock_ms) < 60_000);
    assert_eq!(status.full_reason, None);
}

async fn messages_are_ordered_and_requeued_unless_acknowledged(first: Client, second: Client) {
    let queue = build_queue("发票 a.b");
    first.broker.check_publishing().await.unwrap();
    first.broker.publish(&build_queue("other"), "x".into()).await.unwrap();
    for body in ["1", "2", "3", "4"] {
        first.broker.publish(&queue, body.into()).await.unwrap();
    }
    assert_eq!(second.broker.get_queue_depth(&queue).await.unwrap().ready_count, 4);

    let mut consumer = second.broker.consume(&queue, 2).await.unwrap();
    let first_delivery = receive_next(&mut consumer).await;
    let second_delivery = receive_next(&mut consumer).await;
    assert_eq!(first_delivery.body, "1");
    assert_eq!(second_delivery.body, "2");
    assert!(!first_delivery.redelivered);
    let depth = first.broker.get_queue_depth(&queue).await.unwrap();
    assert_eq!(depth.ready_count, 2, "prefetch must bound the deliveries");
    first_delivery.ack.await;
    assert_eq!(receive_next(&mut consumer).await.body, "3");
    drop(consumer);
    while first.broker.get_queue_depth(&queue).await.unwrap().ready_count < 3 {
        tokio::task::yield_now().await;
    }

    let mut new_consumer = first.broker.consume(&queue, 9).await.unwrap();
    for (expected_body, expected_redelivered) in [("2", true), ("3", true), ("4", false)] {
        let delivery = receive_next(&mut new_consumer).await;
        assert_eq!(delivery.body, expected_body);
        assert_eq!(delivery.redelivered, expected_redelivered, "message {expected_body}");
    }
    second.broker.publish(&queue, "5".into()).await.unwrap();
    assert_eq!(receive_next(&mut new_consumer).await.body, "5");
}

async fn message_survives_more_requeues_than_the_default_delivery_limit(client: Client, _: Client) {
    let queue = build_queue("requeued");
    client.broker.publish(&queue, "1".into()).await.unwrap();
    for _ in 0..30 {
        let mut consumer = client.broker.consume(&queue, 1).await.unwrap();
        assert_eq!(receive_next(&mut consumer).await.body, "1");
    }
}

async fn deferred_messages_are_stored_per_parent(first: Client, second: Client) {
    let parent_id = build_id(1);
    let messages = vec![(When::Success, "s".into()), (When::Failure, "f".into())];
    assert_eq!(first.broker.publish_deferred(parent_id, messages).await.unwrap(), 0);
    let messages = vec![(When::Always, "a".into())];
    assert_eq!(second.broker.publish_deferred(parent_id, messages).await.unwrap(), 2);

    assert!(second.broker.drain_deferred(build_id(2)).await.unwrap().is_empty());
    let mut bodies = second.broker.drain_deferred(parent_id).await.unwrap();
    bodies.sort();
    assert_eq!(bodies, ["a", "f", "s"]);
    assert!(first.broker.drain_deferred(parent_id).await.unwrap().is_empty());
}

#[cfg(feature = "server-tests")]
async fn connect_to_servers(namespace: &str) -> Client {
    use runtree_storage::{Amqp, DurabilityOptions, Redis};

    let get_url = |variable_name| {
        std::env::var(variable_name).expect("tests/run starts the servers and sets their URLs")
    };
    let redis_url = get_url("TEST_REDIS_URL");
    let store = Redis::connect(&redis_url, namespace, DurabilityOptions::default()).await.unwrap();
    let broker = Amqp::new(&get_url("TEST_AMQP_URL"), namespace).unwrap();
    Client { store: Arc::new(store), broker: Arc::new(broker) }
}

/// Defines each test twice: on SQLite, and on Redis with RabbitMQ.
macro_rules! define_tests {
    ($($test_name:ident),* $(,)?) => {
        mod embedded {
            use super::*;
            $(#[tokio::test]
            async fn $test_name() {
                let directory = tempfile::tempdir().unwrap();
                let path = directory.path().join("store.db");
                let open_client = || async {
                    let sqlite = Arc::new(Sqlite::open(&path).await.unwrap());
                    Client { store: sqlite.clone(), broker: sqlite }
                };
                let (first, second) = tokio::join!(open_client(), open_client());
                super::$test_name(first, second).await;
            })*
        }

        #[cfg(feature = "server-tests")]
        mod servers {
            $(#[tokio::test]
            async fn $test_name() {
                let namespace = format!("conformance{}", fastrand::u64(..));
                let first = super::connect_to_servers(&namespace).await;
                let second = super::connect_to_servers(&namespace).await;
                super::$test_name(first, second).await;
            })*
        }
    };
}

define_tests!(
    conflict_writes_nothing_and_returns_current_records,
    exactly_one_concurrent_commit_is_applied,
    commit_supports_many_keys_and_large_records,
    index_entries_are_scanned_in_byte_order,
    only_applied_commits_notify_subscribers,
    status_reports_current_time_and_free_capacity,
    messages_are_ordered_and_requeued_unless_acknowledged,
    message_survives_more_requeues_than_the_default_delivery_limit,
    deferred_messages_are_stored_per_parent,
);
