//! Tests when submitted runs are published to the broker, and in how many messages, in virtual
//! time.

use std::{sync::Arc, time::Duration};

use runtree::{
    Activity, Client, Settings,
    testing::{RuntimeOptions, connect_with},
};
use runtree_core::schema::{Queue, QueueClass};
use runtree_storage::{Broker, Sqlite};
use tokio::time::{sleep, timeout};

const WORK: Activity<u8> = Activity::new("work");
const TICK: Duration = Duration::from_millis(1);

/// Returns a client with no worker, and a function that sleeps for `TICK` and then counts the
/// messages of a queue class.
async fn connect_without_worker() -> (Client, impl AsyncFn(QueueClass) -> u32) {
    let store = Arc::new(Sqlite::open_in_memory(1_800_000_000_000).unwrap());
    let runtime = RuntimeOptions { linger_warm_up_count: Some(0), ..RuntimeOptions::default() };
    let client = connect_with(store.clone(), store.clone(), Settings::default(), runtime);
    (client.await.unwrap(), async move |class| {
        sleep(TICK).await;
        store.get_queue_depth(&Queue { class, activity: "work".into() }).await.unwrap().ready_count
    })
}

#[tokio::test(start_paused = true)]
async fn first_roots_are_published_immediately_and_later_ones_are_merged() {
    let (client, count_messages) = connect_without_worker().await;
    for _ in 0..3 {
        client.start_all(WORK, [1, 2]).await.unwrap();
        assert_eq!(count_messages(QueueClass::Roots).await, 1);
    }
    sleep(3 * TICK).await;
    assert_eq!(count_messages(QueueClass::Roots).await, 2);
}

#[tokio::test(start_paused = true)]
async fn full_message_is_published_immediately() {
    let (client, count_messages) = connect_without_worker().await;
    client.start_all(WORK, [1, 2]).await.unwrap();
    for _ in 0..4 {
        client.start_all(WORK, 0..64).await.unwrap();
    }
    assert_eq!(count_messages(QueueClass::Roots).await, 2);
}

#[tokio::test(start_paused = true)]
async fn awaited_and_high_priority_runs_do_not_linger() {
    let (client, count_messages) = connect_without_worker().await;
    client.start_all(WORK, [1, 2]).await.unwrap();
    let ids = client.start_all(WORK, [3, 4]).await.unwrap();
    assert_eq!(count_messages(QueueClass::Roots).await, 1);
    timeout(TICK, client.wait_all(ids)).await.unwrap_err();
    assert_eq!(count_messages(QueueClass::Roots).await, 2);

    timeout(TICK, client.call_all(WORK, [5, 6])).await.unwrap_err();
    assert_eq!(count_messages(QueueClass::Roots).await, 3);

    for expected_count in 1..=2 {
        client.start_all(WORK, [7, 8]).priority().await.unwrap();
        assert_eq!(count_messages(QueueClass::Children).await, expected_count);
    }
}
