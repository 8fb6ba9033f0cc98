//! Steps, sleeps and the recorded outcomes of waits.

use std::time::Duration;

use futures_util::StreamExt;
use runtree::{Code, Inbox, ItemSelection, Outcome, Settings, Status};

use crate::*;

const THREE_ATTEMPTS: Activity<(), String> = PARENT.attempts(3);

#[tokio::test]
async fn a_later_attempt_reuses_steps_and_executes_the_failed_one_again() {
    let (kit, effects) = start_kit(THREE_ATTEMPTS, async |cx, effects| {
        effects.set_failing(if cx.attempt() < 3 { &["ship"] } else { &[] });
        let mut outputs = Vec::new();
        for name in ["reserve", "reserve", "ship"] {
            outputs.push(
                cx.step(name, async || Ok(format!("{}@{}", effects.perform(name)?, cx.attempt())))
                    .await?,
            );
        }
        Ok(outputs.join(" "))
    })
    .await;
    assert_eq!(kit.call(PARENT, ()).await.unwrap(), "reserve@1 reserve@1 ship@3");
    assert_eq!(effects.take_events(), ["reserve", "reserve", "ship", "ship", "ship"]);
}

#[tokio::test]
async fn a_handled_failure_replays_once_its_fallback_has_succeeded() {
    let (kit, effects) = start_kit(THREE_ATTEMPTS, async |cx, effects| {
        effects.set_failing(if cx.attempt() == 1 { &["card", "receipt"] } else { &[] });
        let method = match cx.step("card", async || effects.perform("card")).await {
            Ok(method) => method,
            Err(error) => format!("{} after {error}", cx.call(EFFECT, "transfer".into()).await?),
        };
        cx.step("receipt", async || effects.perform("receipt")).await?;
        Ok(method)
    })
    .await;
    assert_eq!(kit.call(PARENT, ()).await.unwrap(), "transfer after card failed");
    assert_eq!(effects.take_events(), ["card", "transfer", "receipt", "receipt"]);
}

#[tokio::test]
async fn the_success_of_a_concurrent_step_does_not_make_a_failure_final() {
    let (kit, effects) = start_kit(THREE_ATTEMPTS, async |cx, effects| {
        effects.set_failing(if cx.attempt() == 1 { &["fast"] } else { &[] });
        let run_step = |name: &'static str, delay: Duration| {
            let effects = &effects;
            cx.step(name, async move || {
                tokio::time::sleep(delay).await;
                effects.perform(name)
            })
        };
        let (fast, slow) = tokio::join!(run_step("fast", SECOND), run_step("slow", HOUR));
        Ok(fast? + &slow?)
    })
    .await;
    assert_eq!(kit.call(PARENT, ()).await.unwrap(), "fastslow");
    assert_eq!(effects.take_events(), ["fast", "slow", "fast"]);
}

#[tokio::test]
async fn a_step_allows_reads_and_rejects_other_operations() {
    let (kit, _) = start_kit(PARENT, async |cx, _| {
        let slow_step = || {
            cx.step("same", async || {
                tokio::time::sleep(SECOND).await;
                Ok(())
            })
        };
        let (first, second) = tokio::join!(slow_step(), slow_step());
        first?;
        let mut messages = vec![second.unwrap_err().to_string()];
        let outer = cx.step("outer", async || {
            cx.log("allowed");
            assert_eq!(cx.param::<u32>("unset").await?, None);
            let errors = [
                cx.step("inner", async || Ok(())).await.unwrap_err(),
                cx.call(SLEEP, 0).await.unwrap_err(),
                cx.sleep(SECOND).await.unwrap_err(),
                cx.set_param("key", 1).await.unwrap_err(),
            ];
            Ok(errors.map(|error| error.to_string()))
        });
        let (outer, beside) = tokio::join!(outer, cx.call(SLEEP, 1));
        assert_eq!(beside?, 1);
        messages.extend(outer?);
        Ok(messages.join("\n"))
    })
    .await;
    let output = kit.call(PARENT, ()).await.unwrap();
    assert_contains(&output, "a step named `same` is already executing");
    for operation in ["step", "call", "sleep", "set_param"] {
        assert_contains(&output, &format!("{operation} is not allowed inside the step `outer`"));
    }
}

#[tokio::test]
async fn a_blocking_activity_records_steps() {
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker.register_blocking(THREE_ATTEMPTS, move |cx, ()| {
            let message = cx.step_blocking("once", || {
                effects.perform("once")?;
                Ok(cx.block_on(cx.sleep(SECOND)).unwrap_err().to_string())
            })?;
            if cx.attempt() == 1 { Err("transient".into()) } else { Ok(message) }
        })
    })
    .await;
    assert_contains(&kit.call(PARENT, ()).await.unwrap(), "inside the step `once`");
    assert_eq!(effects.take_events(), ["once"]);
}

#[tokio::test]
async fn the_operation_over_the_limit_fails_before_it_executes() {
    let (kit, effects) = start_kit(THREE_ATTEMPTS, async |cx, effects| {
        for batch in 0..100 {
            let names = Vec::from_iter((0..100).map(|index| format!("{batch}/{index}")));
            let steps = names.iter().map(|name| cx.step(name, async || Ok(())));
            futures_util::future::try_join_all(steps).await?;
        }
        cx.step("excess", async || effects.perform("excess")).await
    })
    .await;
    let run = wait_for_run(&kit, kit.start(PARENT, ()).await.unwrap()).await;
    assert_contains(
        &run.error.unwrap().message,
        "limit of 10000 steps, sleeps and consumed signals",
    );
    assert_eq!((run.attempt, effects.take_events().len()), (1, 0));
}

#[tokio::test]
async fn a_later_attempt_sleeps_only_for_the_remainder() {
    let activity = THREE_ATTEMPTS.timeout(10 * HOUR);
    let (kit, _) = start_kit(activity, async |cx, _| {
        cx.sleep(24 * HOUR).await?;
        Ok(cx.attempt().to_string())
    })
    .await;
    assert_eq!(kit.call(PARENT, ()).await.unwrap(), "3");
    assert!((24 * HOUR..24 * HOUR + SECOND).contains(&kit.elapsed()), "{:?}", kit.elapsed());
}

#[tokio::test]
async fn timeouts_and_the_first_ended_run_replay_as_they_happened() {
    let (kit, effects) = start_kit(THREE_ATTEMPTS, async |cx, effects| {
        let ids = cx.start_all(SLEEP, [9, 5]).await?;
        let mut timeout_count = 0;
        while cx.wait_timeout(ids[1], 2 * HOUR).await?.is_none() {
            timeout_count += 1;
        }
        let (first_id, outcome) = cx.wait_any(ids.clone()).await?;
        assert_eq!((first_id, outcome), (ids[1], Outcome::Succeeded(5)));
        let has_timed_out = cx.wait_any_timeout([ids[0]], HOUR).await?.is_none();
        cx.step("confirm", async || Ok(())).await?;
        cx.wait_all(ids).await?;
        effects.perform(&format!("{timeout_count} {has_timed_out}"))?;
        if cx.attempt() == 1 { Err("transient".into()) } else { Ok(String::new()) }
    })
    .await;
    kit.call(PARENT, ()).await.unwrap();
    assert_eq!(effects.take_events(), ["2 true", "2 true"]);
}

#[tokio::test]
async fn the_outcome_of_a_run_in_another_tree_survives_its_deletion() {
    const WAITER: Activity<Vec<RunId<i32>>, String> = Activity::new("waiter").suspend_after(SECOND);
    let mut settings = Settings::default();
    settings.set("retention", "1h").unwrap();
    let (kit, _) = start_kit_with(settings, |worker, _| {
        worker.register(WAITER, async |cx, ids| Ok(format!("{:?}", cx.wait_all(ids).await?)))
    })
    .await;
    let ids = kit.start_all(SLEEP, [1, 20]).await.unwrap();
    let waiter_id = kit.start(WAITER, ids.clone()).await.unwrap();
    kit.advance(10 * HOUR).await;
    assert_eq!(kit.show(ids[0]).await.unwrap_err().code(), Code::UnknownRun);
    assert_eq!(wait_for_output(&kit, waiter_id).await, "[Succeeded(1), Succeeded(20)]");
}

#[tokio::test]
async fn a_replay_repeats_no_push_signal_or_queued_run() {
    const RECEIVER: Activity<(), String> = Activity::new("receiver");
    const SENDER: Activity<RunId<String>> =
        Activity::new("sender").attempts(3).backoff(Duration::from_hours(48));
    let (kit, effects) = start_kit_with(Settings::default(), |worker, _| {
        worker
            .inbox(Inbox::new("audit"))
            .register(RECEIVER, async |cx, ()| {
                let mut values = Vec::new();
                while let Some(value) =
                    cx.wait_for_signal::<String>("note").timeout(50 * HOUR).await?
                {
                    values.push(value);
                }
                Ok(values.concat())
            })
            .register(SENDER, async |cx, receiver_id| {
                for value in ["a", "a", "b"] {
                    cx.send_signal(receiver_id, "note", value).await?;
                    cx.push("audit", value).await?;
                }
                cx.queue_after(EFFECT, "after".into(), receiver_id).await?;
                if cx.attempt() < 3 { Err("transient".into()) } else { Ok(()) }
            })
    })
    .await;
    let receiver_id = kit.start(RECEIVER, ()).await.unwrap();
    let sender = wait_for_run(&kit, kit.start(SENDER, receiver_id).await.unwrap()).await;
    assert_eq!((sender.status, sender.attempt), (Status::Succeeded, 3));
    assert_eq!(wait_for_output(&kit, receiver_id).await, "aab");
    assert_eq!(effects.take_events(), ["after"]);
    assert_eq!(kit.list_items("audit", ItemSelection::Pending).count().await, 3);
}

#[tokio::test]
async fn a_step_does_not_start_after_its_attempt_has_ended() {
    let (kit, effects) = start_kit(PARENT, async |cx, effects| {
        tokio::spawn(async move {
            tokio::time::sleep(HOUR).await;
            let error = cx.step("late", async || effects.perform("late")).await.unwrap_err();
            effects.perform(&error.to_string())
        });
        Ok(String::new())
    })
    .await;
    kit.call(PARENT, ()).await.unwrap();
    kit.advance(2 * HOUR).await;
    assert_eq!(effects.take_events(), ["this attempt is over"]);
}

#[tokio::test]
async fn a_push_that_is_repeated_after_an_error_is_not_repeated_by_a_replay() {
    let (kit, _) = start_kit(THREE_ATTEMPTS, async |cx, _| {
        while cx.push("audit", "item").await.is_err() {
            tokio::time::sleep(HOUR).await;
        }
        if cx.attempt() == 1 { Err("transient".into()) } else { Ok(String::new()) }
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR / 2).await;
    let _worker = Worker::new(&kit).inbox(Inbox::new("audit")).spawn().await.unwrap();
    assert_eq!(wait_for_run(&kit, id).await.attempt, 2);
    assert_eq!(kit.list_items("audit", ItemSelection::Pending).count().await, 1);
}
