//! Suspension by `suspend_after` and by `max_waiting`.

use runtree::{FailureKind, Status, When};

use crate::*;

const SUSPENDING: Activity<(), String> = PARENT.suspend_after(Duration::from_mins(1));

fn build_settings(max_waiting: usize) -> Settings {
    let mut settings = Settings::default();
    settings.max_waiting = max_waiting;
    settings
}

async fn count_suspended<O>(kit: &TestKit, ids: &[RunId<O>]) -> usize {
    let runs = kit.inspect().get_run_summaries(ids.iter().map(|id| id.cast())).await.unwrap();
    runs.iter().filter(|run| run.suspended).count()
}

#[tokio::test]
async fn a_suspended_run_is_woken_only_when_its_wait_can_return() {
    let (kit, _) = start_kit(SUSPENDING, async |cx, _| {
        Ok(format!("{:?} in attempt {}", cx.call_all(SLEEP, [1, 3, 2]).await?, cx.attempt()))
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR + HOUR / 2).await;
    let run = kit.show(id).await.unwrap();
    assert_eq!(
        (run.status, run.waiting, run.suspended, run.worker),
        (Status::Running, true, true, None)
    );
    assert_eq!(run.waiting_for.unwrap().runs.len(), 2);
    assert_eq!(kit.workers().await.unwrap()[0].waiting_count, 0);
    assert_eq!(wait_for_output(&kit, id).await, "[1, 3, 2] in attempt 2");
}

#[tokio::test]
async fn any_failure_among_many_calls_wakes_their_suspended_caller() {
    let (kit, _) = start_kit(SUSPENDING, async |cx, _| {
        let hours = (0..100).map(|index| if index == 50 { -1 } else { 100 });
        cx.call_all(SLEEP, hours).await.map(|_| String::new())
    })
    .await;
    assert_contains(
        &wait_for_error(&kit, kit.start(PARENT, ()).await.unwrap()).await,
        "negative hours",
    );
    assert!(kit.elapsed() < 2 * HOUR);
}

#[tokio::test]
async fn a_wait_on_many_runs_survives_early_wake_ups() {
    let (kit, _) = start_kit(SUSPENDING, async |cx, _| {
        let ids = cx.start_all(SLEEP, (1..=70).rev()).await?;
        let (_, first) = cx.wait_any(ids.clone()).await?;
        Ok(format!("{first:?} {} {}", cx.wait_all(ids).await?.len(), cx.attempt() <= 5))
    })
    .await;
    assert_eq!(kit.call(PARENT, ()).await.unwrap(), "Succeeded(1) 70 true");
}

#[tokio::test]
async fn a_step_or_a_starting_operation_beside_a_wait_delays_suspension() {
    let (kit, effects) = start_kit(PARENT.suspend_after(Duration::ZERO), async |cx, effects| {
        let work = async {
            cx.step("slow", async || {
                effects.perform("began")?;
                tokio::time::sleep(HOUR).await;
                effects.perform("ended")
            })
            .await?;
            cx.send_signal(cx.id(), "done", "value").await
        };
        let (value, _) = tokio::try_join!(cx.wait_for_signal("done").into_future(), work)?;
        Ok(value)
    })
    .await;
    assert_eq!(wait_for_output(&kit, kit.start(PARENT, ()).await.unwrap()).await, "value");
    assert_eq!(effects.take_events(), ["began", "ended"]);
}

#[tokio::test]
async fn suspension_does_not_restart_the_timeout() {
    let (kit, _) = start_kit(SUSPENDING.timeout(10 * HOUR), async |cx, _| {
        loop {
            cx.sleep(3 * HOUR).await?;
        }
    })
    .await;
    let run = wait_for_run(&kit, kit.start(PARENT, ()).await.unwrap()).await;
    assert_eq!(run.error.unwrap().kind, FailureKind::Timeout);
    assert!((10 * HOUR..10 * HOUR + SECOND).contains(&kit.elapsed()), "{:?}", kit.elapsed());
    assert_eq!(kit.inputs(PARENT).len(), 4);
}

#[tokio::test]
async fn cancelling_a_suspended_run_ends_it_without_an_attempt() {
    let (kit, effects) = start_kit(SUSPENDING, async |cx, _| {
        cx.queue(EFFECT, "compensation".into()).when(When::Failure).await?;
        cx.call(SLEEP, 100).await.map(|_| String::new())
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR).await;
    let run = kit.cancel(id).await.unwrap();
    assert_eq!((run.status, run.suspended, run.attempt), (Status::Cancelled, false, 1));
    kit.wait_family(id).await.unwrap();
    assert_eq!(effects.take_events(), ["compensation"]);
    assert!(kit.elapsed() < 2 * HOUR);
}

#[tokio::test]
async fn a_suspended_run_keeps_its_permit_and_delegates_it_to_its_call() {
    const LIMITED: Activity<u32, String> =
        Activity::new("limited").limit(1).suspend_after(Duration::ZERO);
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker.register_with(LIMITED, effects, async |cx, number, effects| {
            cx.step("begin", async || effects.perform(&format!("begin {number}"))).await?;
            cx.sleep(HOUR).await?;
            if number == 1 {
                cx.call(LIMITED, 2).await?;
            }
            effects.perform(&format!("end {number}"))
        })
    })
    .await;
    let ids = kit.start_all(LIMITED, [1, 3]).await.unwrap();
    wait_for_output(&kit, ids[1]).await;
    assert_eq!(effects.take_events(), ["begin 1", "begin 2", "end 2", "end 1", "begin 3", "end 3"]);
}

#[tokio::test]
async fn a_deadlock_between_suspended_runs_fails_one_wait() {
    const WAITER: Activity<(), String> = Activity::new("waiter").suspend_after(Duration::ZERO);
    let (kit, _) = start_kit_with(Settings::default(), |worker, _| {
        worker.register(WAITER, async |cx, ()| {
            let other_id: RunId = cx.wait_for_signal("other").await?;
            Ok(cx.wait(other_id).await?.status().to_string())
        })
    })
    .await;
    let ids = kit.start_all(WAITER, [(), ()]).await.unwrap();
    kit.send_signal(ids[0], "other", ids[1]).await.unwrap();
    kit.advance(HOUR).await;
    kit.send_signal(ids[1], "other", ids[0]).await.unwrap();
    let runs = [wait_for_run(&kit, ids[0]).await, wait_for_run(&kit, ids[1]).await];
    let errors = Vec::from_iter(runs.iter().filter_map(|run| run.error.as_ref()));
    assert_eq!(errors.len(), 1);
    assert_contains(&errors[0].message, "deadlock");
    assert!(kit.elapsed() < HOUR + 10 * SECOND, "{:?}", kit.elapsed());
}

#[tokio::test]
async fn waiting_runs_over_max_waiting_block_no_other_root() {
    const DECLARED: Activity<(), String> =
        Activity::new("declared").suspend_after(Duration::from_hours(99));
    let wait_for_note = async |cx: Context, ()| cx.wait_for_signal("note").await;
    let (kit, _) = start_kit_with(build_settings(4), |worker, _| {
        worker.register(PARENT, wait_for_note).register(DECLARED, wait_for_note)
    })
    .await;
    let oldest_id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(SECOND).await;
    let declared_ids = kit.start_all(DECLARED, [(); 3]).await.unwrap();
    kit.advance(SECOND).await;
    let mut ids = kit.start_all(PARENT, [(); 3]).await.unwrap();
    kit.advance(SECOND).await;
    assert_eq!(count_suspended(&kit, &declared_ids).await, 3);
    assert_eq!(count_suspended(&kit, &[oldest_id]).await, 0);

    ids.extend(kit.start_all(PARENT, [(); 20]).await.unwrap());
    kit.advance(SECOND).await;
    assert_eq!(count_suspended(&kit, &[oldest_id]).await, 1);
    assert_eq!(count_suspended(&kit, &ids).await, 19);
    assert_eq!(kit.call(EFFECT, "callback".into()).await.unwrap(), "callback");
    for id in ids.into_iter().chain(declared_ids).chain([oldest_id]) {
        kit.send_signal(id, "note", "done").await.unwrap();
        assert_eq!(wait_for_output(&kit, id).await, "done");
    }
}

#[tokio::test]
async fn a_run_with_its_own_timer_restarts_when_the_worker_has_capacity() {
    let (kit, _) = start_kit_with(build_settings(2), |worker, _| {
        worker.register(PARENT, async |cx, ()| {
            let wait = tokio::time::timeout(10 * SECOND, cx.wait_for_signal::<String>("never"));
            Ok(wait.await.is_err().to_string())
        })
    })
    .await;
    for id in kit.start_all(PARENT, [(); 5]).await.unwrap() {
        assert_eq!(wait_for_output(&kit, id).await, "true");
    }
    assert!(kit.elapsed() < 60 * SECOND, "{:?}", kit.elapsed());
}

#[tokio::test]
async fn an_at_most_once_activity_at_max_waiting_holds_back_only_its_own_roots() {
    const ONCE: Activity<(), String> = Activity::new("once").recoveries(0);
    const OTHER_ONCE: Activity<(), String> = Activity::new("other-once").recoveries(0);
    let (kit, _) = start_kit_with(build_settings(2), |worker, _| {
        worker
            .register(ONCE, async |cx, ()| cx.wait_for_signal("note").await)
            .register(OTHER_ONCE, async |_, ()| Ok("other".into()))
    })
    .await;
    let mut ids = kit.start_all(ONCE, [(); 2]).await.unwrap();
    kit.advance(SECOND).await;
    ids.push(kit.start(ONCE, ()).await.unwrap());
    kit.advance(5 * SECOND).await;
    assert_eq!(kit.show(ids[2]).await.unwrap().status, Status::Pending);
    assert_eq!(kit.call(OTHER_ONCE, ()).await.unwrap(), "other");
    for id in ids {
        kit.send_signal(id, "note", "done").await.unwrap();
        assert_eq!(wait_for_run(&kit, id).await.attempt, 1);
    }
}

#[tokio::test]
async fn suspending_at_every_wait_exposes_an_effect_outside_a_step() {
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker.suspend_at_every_wait().register_with(PARENT, effects, async |cx, (), effects| {
            effects.perform("unsafe")?;
            cx.call(EFFECT, "child".into()).await?;
            cx.sleep(SECOND).await?;
            Ok(String::new())
        })
    })
    .await;
    kit.call(PARENT, ()).await.unwrap();
    assert_eq!(effects.take_events(), ["unsafe", "child", "unsafe", "unsafe"]);
}
