//! Sending and consuming signals.

use runtree::{Code, Json, Status};

use crate::*;

async fn receive_three(cx: Context, _: Effects) -> Result<String> {
    cx.sleep(HOUR).await?;
    let mut values = vec![cx.wait_for_signal::<String>("other").await?];
    for _ in 0..3 {
        values.push(cx.wait_for_signal("note").await?);
    }
    Ok(values.concat())
}

#[tokio::test]
async fn signals_are_kept_ordered_and_deduplicated_across_suspensions() {
    let (kit, _) = start_kit(PARENT.suspend_after(Duration::ZERO), receive_three).await;
    let early = kit.send_signal_by_key(PARENT, "L1", "note", "a").key("first").await.unwrap();
    kit.advance(23 * HOUR).await;
    let id = kit.start(PARENT, ()).key("L1").await.unwrap();
    assert_eq!((early.run, early.duplicate), (id.cast(), false));
    assert!(kit.send_signal(id, "note", "x").key("first").await.unwrap().duplicate);
    let large_value = "b".repeat(1_000);
    kit.send_signal(id, "note", &large_value).await.unwrap();
    kit.advance(48 * HOUR).await;
    let run = kit.show(id).await.unwrap();
    assert_eq!((run.suspended, run.waiting_for.unwrap().signals), (true, vec!["other".into()]));
    kit.send_signal(id, "other", "o").await.unwrap();
    kit.advance(HOUR).await;
    kit.send_signal_by_key(PARENT, "L1", "note", "c").key("last").await.unwrap();
    assert_eq!(wait_for_output(&kit, id).await, format!("oa{large_value}c"));

    assert!(kit.send_signal(id, "note", "c").key("last").await.unwrap().duplicate);
    let error = kit.send_signal(id, "note", "late").await.unwrap_err();
    assert_eq!(error.code(), Code::WrongStatus);
    assert_contains(&error.to_string(), "has ended as succeeded");
}

#[tokio::test]
async fn an_early_signal_expires_after_24_hours() {
    let (kit, _) = start_kit(PARENT, async |cx, _| {
        Ok(cx.wait_for_signal("note").timeout(HOUR).await?.unwrap_or("none".into()))
    })
    .await;
    kit.send_signal_by_key(PARENT, "L1", "note", "a").await.unwrap();
    kit.advance(25 * HOUR).await;
    assert_eq!(kit.call(PARENT, ()).key("L1").await.unwrap(), "none");
}

#[tokio::test]
async fn invalid_signals_are_refused_with_their_cause() {
    let (kit, _) = start_kit(PARENT, receive_three).await;
    let id = kit.start(PARENT, ()).await.unwrap();
    let unknown_id: RunId = "01a00000-0000-8000-8000-000000000000".parse().unwrap();
    assert_eq!(kit.send_signal(unknown_id, "note", 1).await.unwrap_err().code(), Code::UnknownRun);
    let error = kit.send_signal_by_key("parnet", "L1", "note", 1).await.unwrap_err();
    assert_contains(&error.to_string(), "the nearest is `parent`");
    let error = kit.send_signal(id, "note", "x".repeat(1 << 20)).await.unwrap_err();
    assert_contains(&error.to_string(), "the signal's value is larger than the limit");
    assert_contains(&kit.send_signal(id, " ", 1).await.unwrap_err().to_string(), "is blank");
    let sends = (0..1_000).map(|index| kit.send_signal(id, "unread", index).into_future());
    futures_util::future::try_join_all(sends).await.unwrap();
    let error = kit.send_signal(id, "unread", 0).await.unwrap_err();
    assert_contains(&error.to_string(), "has 1000 unconsumed signals");
}

#[tokio::test]
async fn a_signal_of_the_wrong_type_is_reported_once_and_stays_unconsumed() {
    let (kit, _) = start_kit(PARENT, async |cx, _| {
        let decision: bool = cx.wait_for_signal("decision").await?;
        let rejected: Json = cx.wait_for_signal("decision").await?;
        Ok(format!("{decision} {rejected}"))
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.send_signal(id, "decision", "yes").await.unwrap();
    assert_contains(&wait_for_error(&kit, id).await, "the signal `decision` has the wrong type");

    let retry_id = kit.retry(id).await.unwrap();
    kit.advance(HOUR).await;
    assert_eq!(kit.show(retry_id).await.unwrap().status, Status::Running);
    assert_eq!(kit.send_signal(id, "decision", true).await.unwrap().run, retry_id);
    assert_eq!(wait_for_output(&kit, retry_id).await, r#"true "yes""#);
}

#[tokio::test]
async fn a_dropped_wait_loses_no_signal() {
    let (kit, _) = start_kit(PARENT, async |cx, _| {
        // One poll is enough to start the commit that consumes the signal.
        cx.sleep(HOUR).await?;
        let dropped = futures_util::FutureExt::now_or_never(
            cx.wait_for_signal::<String>("note").into_future(),
        );
        assert!(dropped.is_none());
        tokio::time::sleep(SECOND).await;
        cx.wait_for_signal("note").await
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.send_signal(id, "note", "only").await.unwrap();
    assert_eq!(wait_for_output(&kit, id).await, "only");
}

#[tokio::test]
async fn only_the_last_timeout_is_tried_again_by_a_retry() {
    let (kit, effects) = start_kit(PARENT.suspend_after(SECOND), async |cx, _| {
        if let Some(decision) = cx.wait_for_signal("decision").timeout(24 * HOUR).await? {
            return Ok(decision);
        }
        cx.call(EFFECT, "reminder".into()).await?;
        let decision: Option<String> = cx.wait_for_signal("decision").timeout(48 * HOUR).await?;
        Ok(format!("reminded, {}", decision.ok_or("no decision")?))
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    assert_eq!(wait_for_error(&kit, id).await, "no decision");
    assert!((72 * HOUR..72 * HOUR + SECOND).contains(&kit.elapsed()), "{:?}", kit.elapsed());
    let retry_id = kit.retry(id).await.unwrap();
    kit.advance(47 * HOUR).await;
    kit.send_signal(retry_id, "decision", "approved").await.unwrap();
    assert_eq!(wait_for_output(&kit, retry_id).await, "reminded, approved");
    assert_eq!(effects.take_events(), ["reminder"]);
}

#[tokio::test]
async fn a_dropped_wait_does_not_pass_on_its_deadline() {
    let (kit, _) = start_kit(PARENT, async |cx, _| {
        let first_wait = cx.wait_for_signal::<String>("note").timeout(HOUR);
        assert!(tokio::time::timeout(SECOND, first_wait).await.is_err());
        cx.sleep(2 * HOUR).await?;
        Ok(cx.wait_for_signal("note").timeout(24 * HOUR).await?.unwrap_or("none".into()))
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(25 * HOUR).await;
    kit.send_signal(id, "note", "in time").await.unwrap();
    assert_eq!(wait_for_output(&kit, id).await, "in time");
}

#[tokio::test]
async fn a_wait_that_is_no_longer_polled_blocks_no_other_wait() {
    let (kit, _) = start_kit(PARENT, async |cx, _| {
        let mut item = cx.wait_for_signal::<String>("item").into_future();
        let mut idle = cx.wait_for_signal::<String>("idle").into_future();
        assert!(futures_util::poll!(&mut item).is_pending());
        assert!(futures_util::poll!(&mut idle).is_pending());
        Ok(item.await? + &cx.wait_for_signal::<String>("ack").await?)
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    for name in ["item", "ack"] {
        kit.send_signal(id, name, name).await.unwrap();
    }
    assert_eq!(wait_for_output(&kit, id).await, "itemack");
}
