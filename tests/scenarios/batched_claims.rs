//! Runs that a worker claims in one batch.

use std::sync::{Arc, Barrier};

use runtree::{Activity, FailureKind, Outcome, Worker};
use runtree_tests::{Backend, TestEnvironment, run_with_timeout};

use crate::FIXTURE_BINARY;

const TEST_ACTIVITY: Activity<u32, u32> = Activity::new("work");

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn run_that_blocks_its_thread_does_not_delay_the_rest_of_its_batch() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Embedded, FIXTURE_BINARY).await;
        let barrier = Arc::new(Barrier::new(2));
        let worker = Worker::new(&env.client).register_with(
            TEST_ACTIVITY,
            barrier.clone(),
            async |_, index, barrier| {
                if index == 0 {
                    barrier.wait();
                }
                Ok(index)
            },
        );
        let _worker = worker.spawn().await.unwrap();
        let mut ids = env.client.start_all(TEST_ACTIVITY, 0..16).await.unwrap();
        let other_outcomes = env.client.wait_all(ids.split_off(1)).await.unwrap();
        assert_eq!(other_outcomes, Vec::from_iter((1..16).map(Outcome::Succeeded)));
        barrier.wait();
        assert_eq!(env.client.wait(ids[0]).await.unwrap(), Outcome::Succeeded(0));
    })
    .await;
}

#[tokio::test]
async fn each_run_of_a_batch_has_its_own_outcome_and_releases_its_slot() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Embedded, FIXTURE_BINARY).await;
        let worker = Worker::new(&env.client).slots(9).register(TEST_ACTIVITY, async |_, index| {
            match index % 4 {
                0 => Ok(index),
                1 => Err("injected error".into()),
                2 => std::panic::resume_unwind(Box::new("injected panic")),
                _ => {
                    tokio::task::yield_now().await;
                    Ok(index)
                }
            }
        });
        let _worker = worker.spawn().await.unwrap();
        let ids = env.client.start_all(TEST_ACTIVITY, 0..400).await.unwrap();
        for (index, outcome) in (0..).zip(env.client.wait_all(ids).await.unwrap()) {
            match (index % 4, outcome) {
                (1, Outcome::Failed(failure)) => assert_eq!(failure.kind, FailureKind::Error),
                (2, Outcome::Failed(failure)) => assert_eq!(failure.kind, FailureKind::Panic),
                (remainder, outcome) => {
                    assert!(matches!(remainder, 0 | 3), "run {index}: {outcome:?}");
                    assert_eq!(outcome, Outcome::Succeeded(index));
                }
            }
        }
        assert!(env.list_runs().await.iter().all(|run| run.attempt == 1));
    })
    .await;
}
