//! Tests of the Rust API, using the test kit.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::StreamExt;
use runtree::{
    Activity, Code, Context, FailureKind, Outcome, Permanent, Problem, Result, RunId, Settings,
    Status::{self, *},
    When, Worker,
    testing::TestKit,
};
use tokio::time::sleep;

const HOUR: Duration = Duration::from_hours(1);
const PARENT: Activity<(), String> = Activity::new("parent");
/// Sleeps for the absolute value of its input, in hours. Returns the input, or fails if it is
/// negative.
const SLEEP: Activity<i32, i32> = Activity::new("sleep");

async fn sleep_for_hours(_: Context, hours: i32) -> Result<i32> {
    sleep(HOUR * hours.unsigned_abs()).await;
    if hours < 0 { Err("negative hours".into()) } else { Ok(hours) }
}

/// Starts a test kit with `SLEEP`, and with `parent` as the handler of `activity`.
async fn start_kit<R: Future<Output = Result<String>> + Send + 'static>(
    activity: Activity<(), String>,
    parent: impl Fn(Context) -> R + Send + Sync + 'static,
) -> TestKit {
    let register = |worker: Worker| {
        worker.register(SLEEP, sleep_for_hours).register(activity, move |cx, ()| parent(cx))
    };
    TestKit::start(register).await.unwrap()
}

async fn wait_for_child_statuses<O>(kit: &TestKit, id: RunId<O>) -> Vec<Status> {
    kit.wait_family(id).await.unwrap();
    kit.tree(id).await.unwrap().children.iter().map(|child| child.run.status).collect()
}

/// Waits for the run tree of `id`, and returns the run's attempt number, failure kind and message.
async fn wait_for_failure<O>(kit: &TestKit, id: RunId<O>) -> (u32, FailureKind, String) {
    kit.wait_family(id).await.unwrap();
    let run = kit.show(id).await.unwrap();
    let error = run.error.unwrap();
    (run.attempt, error.kind, error.message)
}

#[tokio::test]
async fn retries_back_off_until_a_permanent_error() {
    let kit = start_kit(PARENT.attempts(9).backoff(Duration::from_mins(1)), async |cx| {
        let parsed = "x".parse::<u8>();
        Ok(if cx.attempt() < 4 { parsed? } else { parsed.permanent()? }.to_string())
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    assert_eq!(
        wait_for_failure(&kit, id).await,
        (4, FailureKind::Error, "invalid digit found in string".into())
    );
    assert!(
        (420..=526).contains(&kit.elapsed().as_secs()),
        "expected delays of 1, 2 and 4 minutes, plus jitter"
    );
    assert_eq!(kit.logs(id).await.unwrap().len(), 3);
}

#[tokio::test]
async fn timeout_applies_to_each_attempt_and_includes_waiting() {
    let kit = start_kit(PARENT.attempts(2).timeout(HOUR), async |cx| {
        cx.queue(SLEEP, 0).when(When::Failure).await?;
        Ok(cx.call(SLEEP, 5).await?.to_string())
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    assert_eq!(wait_for_child_statuses(&kit, id).await, [Succeeded, Cancelled]);
    let (_, kind, _) = wait_for_failure(&kit, id).await;
    assert_eq!(kind, FailureKind::Timeout);
    assert_eq!(kit.elapsed().as_secs() / 3600, 2);
    assert_eq!(kit.inputs(SLEEP), [5, 0], "the second attempt must reuse the first call");
}

#[tokio::test]
async fn first_failure_in_call_all_cancels_other_calls_and_is_not_retried() {
    let kit = start_kit(PARENT.attempts(3), async |cx| {
        assert_eq!(cx.call_all(SLEEP, [2, 0, 1, 0]).await?, [2, 0, 1, 0]);
        assert!(cx.call_all(SLEEP, []).await?.is_empty());
        Ok(format!("{:?}", cx.call_all(SLEEP, [9, -1, 0]).await?))
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    assert_eq!(wait_for_child_statuses(&kit, id).await[4..], [Cancelled, Failed, Succeeded]);
    let (attempt, _, message) = wait_for_failure(&kit, id).await;
    assert_eq!(attempt, 1, "{message}");
    assert!(message.starts_with("negative hours (in `sleep`"), "{message}");
}

#[tokio::test]
async fn changed_input_on_retry_creates_a_new_child_unless_it_has_a_key() {
    let kit = start_kit(PARENT.attempts(2), async |cx| {
        let changing_input = cx.attempt() as i32;
        let keyed_output = cx.call(SLEEP, changing_input).key("k").await?;
        assert_eq!(cx.call(SLEEP, 7).key("k").await?, keyed_output);
        cx.start(SLEEP, changing_input).await?;
        if cx.attempt() == 1 {
            Err("first attempt fails".into())
        } else {
            Ok(keyed_output.to_string())
        }
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    assert_eq!(wait_for_child_statuses(&kit, id).await, [Succeeded; 3]);
    assert_eq!(kit.wait(id).await.unwrap(), Outcome::Succeeded("1".into()));
    let log_entries = kit.logs(id).await.unwrap();
    assert!(
        log_entries.len() == 2 && log_entries[1].text.contains("start of `sleep` made a new child"),
        "{log_entries:?}"
    );
}

#[tokio::test]
async fn cancel_propagates_to_started_descendants_but_not_detached_ones() {
    let kit = start_kit(PARENT, async |cx| {
        if cx.parent().await?.is_none() {
            cx.start(SLEEP, 5).detached().await?;
            cx.call(PARENT, ()).await?;
            cx.queue(SLEEP, 0).await?;
            cx.queue(SLEEP, 0).when(When::Failure).await?;
            sleep(HOUR * 9).await;
        }
        cx.start_all(SLEEP, [9; 100]).await?;
        cx.start_all(SLEEP, [0; 600]).delay(HOUR * 9).await?;
        Ok(String::new())
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR).await;
    kit.cancel(id).await.unwrap();
    assert_eq!(wait_for_child_statuses(&kit, id).await[1..], [Succeeded, Skipped, Succeeded]);
    let tree = kit.tree(id).await.unwrap();
    assert_eq!(wait_for_child_statuses(&kit, tree.children[1].run.id).await, [Cancelled; 700]);
    assert_eq!(kit.wait(tree.children[0].run.id).await.unwrap().status(), Succeeded);
}

#[tokio::test]
async fn many_queued_children_are_all_released() {
    let kit = start_kit(PARENT, async |cx| {
        let conditions = [When::Success, When::Failure].into_iter().cycle().take(1_200);
        futures_util::future::try_join_all(
            conditions.map(|when| cx.queue(SLEEP, 0).when(when).into_future()),
        )
        .await?;
        sleep(HOUR).await;
        Ok(String::new())
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    let statuses = wait_for_child_statuses(&kit, id).await;
    assert_eq!(
        [Succeeded, Skipped]
            .map(|status| statuses.iter().filter(|actual| **actual == status).count()),
        [600; 2]
    );
}

#[tokio::test]
async fn wait_on_a_deadlocked_or_unknown_run_fails_immediately() {
    let kit = start_kit(PARENT, async |cx| {
        let deferred_id = cx.queue(SLEEP, 0).await?.id();
        let dependent_id = cx.client().queue(SLEEP, 0, deferred_id).await?;
        let unknown_id = "01a00000-0000-8000-8000-000000000000".parse()?;
        let mut codes = Vec::new();
        for id in [cx.id(), deferred_id, dependent_id.cast(), unknown_id] {
            codes.extend(cx.wait(id).await.unwrap_err().downcast_ref().map(Problem::code));
        }
        Ok(format!("{codes:?}"))
    })
    .await;
    assert_eq!(kit.call(PARENT, ()).await.unwrap(), "[Deadlock, Deadlock, Deadlock, UnknownRun]");
}

#[tokio::test]
async fn run_tree_depth_limit_excludes_detached_children() {
    const CHAIN: Activity<(u32, bool)> = Activity::new("chain");
    let max_depth = Arc::new(AtomicU32::new(0));
    let chain =
        async |cx: Context, (depth, should_detach): (u32, bool), max_depth: Arc<AtomicU32>| {
            max_depth.store(depth, SeqCst);
            match (depth, should_detach) {
                (1_005, _) => Ok(()),
                (1_000, true) => {
                    cx.wait(cx.start(CHAIN, (depth + 1, true)).detached().await?).await.map(drop)
                }
                _ => cx.call(CHAIN, (depth + 1, should_detach)).await,
            }
        };
    let kit = TestKit::start(|worker| worker.register_with(CHAIN, max_depth.clone(), chain))
        .await
        .unwrap();
    let error = kit.call(CHAIN, (0, false)).await.unwrap_err().to_string();
    assert!(error.contains("depth limit of 1000") && max_depth.load(SeqCst) == 1_000, "{error}");
    kit.call(CHAIN, (0, true)).await.unwrap();
    assert_eq!(max_depth.load(SeqCst), 1_005);
}

#[tokio::test]
async fn slots_limit_the_number_of_executing_runs() {
    let register = |worker: Worker| {
        worker.slots(2).register(SLEEP, sleep_for_hours).register(PARENT, async |cx, ()| {
            tokio::try_join!(cx.call(SLEEP, 1), cx.call(SLEEP, 1))?;
            sleep(HOUR).await;
            Ok(String::new())
        })
    };
    let kit = TestKit::start(register).await.unwrap();
    kit.call_all(PARENT, [(); 4]).await.unwrap();
    assert_eq!(
        kit.elapsed().as_secs() / 3600,
        6,
        "expected 6 hours for 12 hours of work in 2 slots"
    );
}

#[tokio::test]
async fn typed_run_waits_for_a_worker_and_an_unknown_name_is_rejected() {
    let kit = TestKit::start(|worker| worker).await.unwrap();
    let id = kit.start(SLEEP, 0).await.unwrap();
    assert_eq!(
        kit.start("sleep", "0".parse().unwrap()).await.unwrap_err().code(),
        Code::UnknownActivity
    );
    kit.advance(HOUR).await;
    assert_eq!(kit.show(id).await.unwrap().status, Pending);

    let duplicate_result = Worker::new(&kit)
        .register(SLEEP, sleep_for_hours)
        .register(SLEEP, sleep_for_hours)
        .spawn()
        .await;
    assert!(duplicate_result.is_err_and(|error| error.to_string().contains("registered twice")));
    let _worker = Worker::new(&kit)
        .register(SLEEP, sleep_for_hours)
        .stub(SLEEP, |_| Ok(42))
        .spawn()
        .await
        .unwrap();
    assert_eq!(kit.wait(id).await.unwrap(), Outcome::Succeeded(42));
}

#[tokio::test]
async fn unstorable_output_fails_the_run() {
    const RATIO: Activity<(), f64> = Activity::new("ratio").attempts(3);
    let register = |worker: Worker| {
        worker.stub(RATIO, |()| Ok(f64::NAN)).stub(PARENT, |()| Ok("x".repeat(1 << 20)))
    };
    let kit = TestKit::start(register).await.unwrap();
    let (attempt, _, message) = wait_for_failure(&kit, kit.start(RATIO, ()).await.unwrap()).await;
    assert_eq!(attempt, 1, "{message}");
    assert!(message.contains("NaN"), "{message}");
    assert!(kit.call(PARENT, ()).await.unwrap_err().to_string().contains("limit of 1048576 bytes"));
}

#[tokio::test]
async fn retention_deletes_by_age_and_count_but_never_within_ten_minutes() {
    let mut settings = Settings::default();
    settings.max_runs = 2;
    let kit = TestKit::start_with(settings, |worker| worker.register(SLEEP, sleep_for_hours))
        .await
        .unwrap();
    let mut ids = Vec::new();
    for _ in 0..4 {
        ids.push(kit.start(SLEEP, 0).key(ids.len().to_string()).await.unwrap());
        kit.advance(Duration::from_secs(1)).await;
    }
    for (duration, expected_count) in
        [(HOUR / 7, 4), (HOUR * 3, 2), (HOUR * 24 * 6, 2), (HOUR * 25, 0)]
    {
        kit.advance(duration).await;
        assert_eq!(kit.list(Default::default()).count().await, expected_count);
        assert_eq!(kit.show(ids[3]).await.is_ok(), expected_count > 0);
    }
    kit.start(SLEEP, 1).key("0").await.expect("the idempotency key must have expired");
}

#[tokio::test]
async fn blocking_activity_can_create_children_and_stops_before_its_failure_child_runs() -> Result {
    let data_directory = tempfile::tempdir()?;
    let client = runtree::Client::embedded(&data_directory).await?;
    let (started_sender, mut started_receiver) = tokio::sync::mpsc::unbounded_channel();
    let has_returned = Arc::new(AtomicU32::new(0));
    let stub_has_returned = has_returned.clone();
    let worker =
        Worker::new(&client).stub(SLEEP, move |_| Ok(stub_has_returned.load(SeqCst) as i32));
    let worker = worker.slots(2).register_blocking(PARENT, move |cx, ()| {
        cx.block_on(cx.queue(SLEEP, 0).when(When::Failure))?;
        started_sender.send(cx.block_on(cx.call(SLEEP, 0))?)?;
        while !cx.is_stopped() {
            std::thread::sleep(Duration::from_millis(5));
        }
        std::thread::sleep(Duration::from_millis(200));
        has_returned.store(1, SeqCst);
        Ok("too late".into())
    });
    let worker = worker.spawn().await?;
    let id = client.start(PARENT, ()).await?;
    assert_eq!(started_receiver.recv().await, Some(0));
    client.cancel(id).await?;
    client.wait_family(id).await?;
    let tree = client.tree(id).await?;
    assert_eq!((tree.run.status, tree.children[0].run.output.as_str()), (Cancelled, "1"));
    worker.stop().await;
    Ok(())
}

#[tokio::test]
async fn panic_while_dropping_an_activity_still_ends_the_run() {
    struct PanicOnDrop;
    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            panic!("dropped");
        }
    }
    let kit = start_kit(PARENT.timeout(HOUR), async |_| {
        let _panic_on_drop = PanicOnDrop;
        std::future::pending().await
    })
    .await;
    assert_eq!(
        wait_for_failure(&kit, kit.start(PARENT, ()).await.unwrap()).await.1,
        FailureKind::Timeout
    );
}

#[tokio::test]
async fn wait_that_outlives_its_attempt_fails() {
    let (result_sender, mut result_receiver) = tokio::sync::mpsc::unbounded_channel();
    let parent = async |cx: Context, (), result_sender: tokio::sync::mpsc::UnboundedSender<_>| {
        let child = cx.start(SLEEP, 2).await?;
        tokio::spawn(async move { result_sender.send(cx.wait(child).await) });
        sleep(HOUR).await;
        Ok(String::new())
    };
    let register = |worker: Worker| {
        worker.register(SLEEP, sleep_for_hours).register_with(PARENT, result_sender, parent)
    };
    let kit = TestKit::start(register).await.unwrap();
    kit.call(PARENT, ()).await.unwrap();
    let error = result_receiver.recv().await.unwrap().unwrap_err();
    assert_eq!(error.downcast_ref().map(Problem::code), Some(Code::Fenced));
}

#[tokio::test]
async fn call_all_cancels_other_calls_that_occupy_every_slot() {
    let parent =
        async |cx: Context, ()| Ok(format!("{:?}", cx.call_all(SLEEP, [-1, 9, 9, 9]).await?));
    let register =
        |worker: Worker| worker.slots(2).register(SLEEP, sleep_for_hours).register(PARENT, parent);
    let kit = TestKit::start(register).await.unwrap();
    let id = kit.start(PARENT, ()).await.unwrap();
    assert_eq!(wait_for_child_statuses(&kit, id).await, [Failed, Cancelled, Cancelled, Cancelled]);
    assert!(kit.elapsed() < HOUR * 2);
}

#[tokio::test]
async fn inline_polled_runs_have_separate_tokio_coop_budgets() {
    const LOCKS: Activity<(), bool> = Activity::new("locks");
    let locks = async |_, ()| {
        let lock = tokio::sync::Mutex::new(());
        Ok((0..100).all(|_| futures_util::FutureExt::now_or_never(lock.lock()).is_some()))
    };
    let kit = TestKit::start(|worker| worker.register(LOCKS, locks)).await.unwrap();
    assert_eq!(kit.call_all(LOCKS, [(); 8]).await.unwrap(), [true; 8]);
}
