//! Retry from the failure.

use futures_util::StreamExt;
use runtree::{Code, Filter, Flow, Json, Status, When};

use crate::*;

const MIDDLE: Activity<(), String> = Activity::new("middle");

async fn start_nested_kit(settings: Settings) -> (TestKit, Effects) {
    start_kit_with(settings, |worker, effects| {
        worker
            .register_with(PARENT, effects.clone(), async |cx, (), effects| {
                cx.queue(EFFECT, "follow-up".into()).await?;
                if cx.param::<bool>("is_checked").await?.is_none() {
                    effects.perform("check")?;
                    cx.set_param("is_checked", true).await?;
                }
                cx.call(EFFECT, "first".into()).await?;
                cx.call(MIDDLE, ()).await?;
                cx.call(EFFECT, "last".into()).await
            })
            .register_with(MIDDLE, effects, async |cx, (), effects| {
                cx.step("price", async || effects.perform("price")).await?;
                cx.call(EFFECT, "pay".into()).await?;
                cx.call(EFFECT, "notify".into()).await
            })
    })
    .await
}

async fn start_failed_run(kit: &TestKit, effects: &Effects, failing_event: &str) -> RunId<String> {
    effects.set_failing(&[failing_event]);
    let id = kit.start(PARENT, ()).key("K").await.unwrap();
    wait_for_error(kit, id).await;
    kit.wait_family(id).await.unwrap();
    effects.set_failing(&[]);
    effects.take_events();
    id
}

#[tokio::test]
async fn a_retry_executes_only_what_has_not_succeeded_at_any_depth() {
    let (kit, effects) = start_nested_kit(Settings::default()).await;
    let id = start_failed_run(&kit, &effects, "notify").await;
    effects.set_failing(&["last"]);
    let first_retry_id = kit.retry(id).await.unwrap();
    wait_for_error(&kit, first_retry_id).await;
    assert_eq!(effects.take_events(), ["notify", "last"]);
    assert_eq!(kit.retry(id).await.unwrap(), first_retry_id);
    assert_contains(&kit.retry(id).from_start().await.unwrap_err().to_string(), "already retried");

    let tree = kit.tree(first_retry_id).await.unwrap();
    let list_marks =
        |tree: &runtree::Tree| Vec::from_iter(tree.children.iter().map(|child| child.reused));
    assert_eq!(list_marks(&tree), [false, true, false, false]);
    assert_eq!(list_marks(&tree.children[2]), [true, false]);

    effects.set_failing(&[]);
    let second_retry_id = kit.retry(first_retry_id).await.unwrap();
    kit.wait_family(second_retry_id).await.unwrap();
    assert_eq!(effects.take_events(), ["last", "follow-up"]);
    let mut filter = Filter::default();
    filter.key = Some("K".into());
    assert_eq!(kit.list(filter).count().await, 3);

    assert_contains(&kit.retry(second_retry_id).await.unwrap_err().to_string(), "--from-start");
    kit.wait_family(kit.retry(second_retry_id).from_start().await.unwrap()).await.unwrap();
    assert_eq!(
        effects.take_events(),
        ["check", "first", "price", "pay", "notify", "last", "follow-up"]
    );
}

#[tokio::test]
async fn a_child_is_represented_by_its_own_retry() {
    let (kit, effects) = start_nested_kit(Settings::default()).await;
    let id = start_failed_run(&kit, &effects, "pay").await;
    let middle_id = kit.tree(id).await.unwrap().children[2].run.id;
    assert_eq!(wait_for_output(&kit, kit.retry(middle_id).await.unwrap()).await, "notify");
    kit.wait_family(kit.retry(id).await.unwrap()).await.unwrap();
    assert_eq!(effects.take_events(), ["pay", "notify", "last", "follow-up"]);
}

#[tokio::test]
async fn the_old_tree_is_retained_exactly_as_long_as_its_retry() {
    let mut settings = Settings::default();
    settings.set("retention", "10h").unwrap();
    let (kit, effects) = start_nested_kit(settings).await;
    let id = start_failed_run(&kit, &effects, "notify").await;
    kit.advance(8 * HOUR).await;
    effects.set_failing(&["notify"]);
    let retry_id = kit.retry(id).await.unwrap();
    kit.advance(8 * HOUR).await;
    effects.set_failing(&[]);
    kit.wait_family(kit.retry(retry_id).await.unwrap()).await.unwrap();
    assert_eq!(effects.take_events(), ["notify", "notify", "last", "follow-up"]);
    kit.advance(20 * HOUR).await;
    assert_eq!(kit.list(Filter::default()).count().await, 0);
}

#[tokio::test]
async fn a_running_child_is_attached_and_cancelled_with_the_retry() {
    let (kit, effects) = start_kit(PARENT.suspend_after(SECOND), async |cx, effects| {
        let ids = cx.start_all(SLEEP, [5, 50]).await?;
        effects.perform("middle")?;
        effects.perform(&format!("{:?}", cx.wait(ids[0]).await?))?;
        cx.wait(ids[1]).await.map(|_| String::new())
    })
    .await;
    effects.set_failing(&["middle"]);
    let id = kit.start(PARENT, ()).await.unwrap();
    wait_for_error(&kit, id).await;
    effects.set_failing(&[]);
    let retry_id = kit.retry(id).await.unwrap();
    kit.advance(6 * HOUR).await;
    assert!(effects.take_events().contains(&"Succeeded(5)".into()));
    kit.cancel(retry_id).await.unwrap();
    kit.wait_family(retry_id).await.unwrap();
    assert!(kit.elapsed() < 7 * HOUR);
    assert_eq!(kit.inputs(SLEEP).len(), 2);
}

#[tokio::test]
async fn a_released_compensation_requires_a_mode_if_a_result_would_be_reused() {
    let (kit, effects) = start_kit(PARENT, async |cx, _| {
        cx.queue(EFFECT, "refund".into()).when(When::Failure).await?;
        cx.call(EFFECT, "charge".into()).await?;
        cx.call(EFFECT, "ship".into()).await
    })
    .await;
    let id = start_failed_run(&kit, &effects, "charge").await;
    effects.set_failing(&["ship"]);
    let retry_id = kit.retry(id).await.unwrap();
    kit.wait_family(retry_id).await.unwrap();
    assert_eq!(effects.take_events(), ["charge", "ship", "refund"]);

    let error = kit.retry(retry_id).await.unwrap_err();
    assert_eq!(error.code(), Code::RetryModeRequired);
    let refund_id = kit.tree(retry_id).await.unwrap().children[0].run.id;
    assert_contains(&error.to_string(), &format!("(run {refund_id}) was released"));
    kit.wait_family(kit.retry(retry_id).keep_results().await.unwrap()).await.unwrap();
    assert_eq!(effects.take_events(), ["ship", "refund"]);
}

#[tokio::test]
async fn a_child_that_is_compensated_after_the_retry_was_requested_is_not_retried() {
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker
            .register_with(PARENT, effects, async |cx, (), effects| {
                tokio::time::sleep(2 * HOUR).await;
                let id = cx.start(MIDDLE, ()).await?;
                effects.perform("parent")?;
                Ok(cx.wait(id).await?.status().to_string())
            })
            .register(MIDDLE, async |cx, ()| {
                cx.queue(EFFECT, "refund".into()).when(When::Failure).await?;
                cx.call(EFFECT, "charge".into()).await?;
                cx.call(SLEEP, -1).await.map(|_| String::new())
            })
    })
    .await;
    effects.set_failing(&["parent"]);
    let id = kit.start(PARENT, ()).await.unwrap();
    wait_for_error(&kit, id).await;
    effects.set_failing(&[]);
    assert_eq!(wait_for_output(&kit, kit.retry(id).await.unwrap()).await, "failed");
    assert_eq!(effects.take_events(), ["parent", "charge", "refund", "parent"]);
}

#[tokio::test]
async fn an_interrupted_at_most_once_run_requires_a_mode() {
    const PAY: Activity<i32, i32> = Activity::new("pay").recoveries(0);
    let (kit, _) = start_kit_with(Settings::default(), |worker, _| {
        worker
            .register(PAY, sleep_for_hours)
            .register(PARENT, async |cx, ()| Ok(cx.call(PAY, 2).await?.to_string()))
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR).await;
    kit.cancel(id).await.unwrap();
    wait_for_run(&kit, id).await;
    assert_contains(&kit.retry(id).await.unwrap_err().to_string(), "`pay` (run");
    assert_eq!(wait_for_output(&kit, kit.retry(id).keep_results().await.unwrap()).await, "2");
}

#[tokio::test]
async fn retrying_a_succeeded_run_executes_only_its_failed_descendants() {
    let (kit, effects) = start_kit(PARENT, async |cx, effects| {
        cx.start_all(EFFECT, ["a".into(), "b".into()]).await?;
        effects.perform("parent")
    })
    .await;
    effects.set_failing(&["b"]);
    let mut id = kit.start(PARENT, ()).await.unwrap();
    kit.wait_family(id).await.unwrap();
    effects.take_events();
    for failing_events in [&["b"][..], &[]] {
        effects.set_failing(failing_events);
        id = kit.retry(id).await.unwrap();
        kit.wait_family(id).await.unwrap();
        assert_eq!(effects.take_events(), ["b"]);
        assert_eq!(wait_for_output(&kit, id).await, "parent");
    }
    assert_contains(&kit.retry(id).await.unwrap_err().to_string(), "no failed item or descendant");
}

#[tokio::test]
async fn a_flow_continues_with_its_failed_and_unprocessed_items() {
    const HOOK: Activity<Json, Json> = Activity::new("hook");
    const FLOW: Flow<String> = Flow::new("flow", EFFECT).before(HOOK).after(HOOK);
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker.declare(FLOW).register_with(HOOK, effects, async |_, input, effects| {
            effects.perform(if input.as_str().contains("status") { "after" } else { "before" })?;
            Ok(Json::null())
        })
    })
    .await;
    for (on_failure, status, expected_events) in [
        ("stop", Status::Failed, &["3", "4", "5", "after"][..]),
        ("fail", Status::Failed, &["3", "after"]),
        ("ignore", Status::Succeeded, &["3", "after"]),
    ] {
        effects.set_failing(&["3"]);
        let options =
            format!(r#"{{"assignment_size":2,"parallel":1,"on_failure":"{on_failure}"}}"#);
        let items = (1..=5).map(|number| Ok(number.to_string()));
        let id = kit.start_flow(FLOW, options.parse().unwrap(), items).await.unwrap();
        kit.wait_family(id).await.unwrap();
        assert_eq!(kit.show(id).await.unwrap().status, status);
        effects.set_failing(&[]);
        effects.take_events();

        let retry_id = kit.retry(id).await.unwrap();
        kit.wait_family(retry_id).await.unwrap();
        assert_eq!(effects.take_events(), expected_events, "{on_failure}");
        let run = kit.show(retry_id).await.unwrap();
        let progress = run.progress.unwrap();
        assert_eq!(
            (run.status, progress.done, progress.failed, progress.total),
            (Status::Succeeded, 5, Some(0), 5)
        );
        assert_eq!(run.output.decode::<runtree::Progress>().unwrap(), progress);
    }
}
