//! A child whose input changes between attempts.

use runtree::{Json, MismatchDecision, OnInputChange, PendingReason, Status, When};

use crate::*;

/// The parent uses its new inputs once this event is set to fail.
const OLD_CODE: &str = "old code";
const PAY: Activity<Json, Json> = Activity::new("pay");
const REPLAYED: Activity<(), String> = PARENT.suspend_after(Duration::ZERO);

/// The parent calls `pay` with each of `old_inputs`, and then with each of `new_inputs` once it has
/// been suspended for an hour. If `has_next_stage`, it also calls another activity.
async fn start_changing_parent(
    (parent, pay): (Activity<(), String>, Activity<Json, Json>),
    [old_inputs, new_inputs]: [&'static [&'static str]; 2],
    has_next_stage: bool,
) -> (TestKit, Effects, RunId<String>) {
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker
            .register_with(pay, effects.clone(), async |_, input, effects| {
                effects.perform(input.as_str())?;
                Ok(input)
            })
            .register_with(parent, effects, move |cx, (), effects| async move {
                cx.queue(EFFECT, "compensation".into()).when(When::Failure).await?;
                let mut outputs = Vec::new();
                for input in if effects.is_failing(OLD_CODE) { new_inputs } else { old_inputs } {
                    outputs.push(cx.call(pay, input.parse()?).await?.to_string());
                }
                if has_next_stage {
                    cx.call(SLEEP, 0).await?;
                }
                cx.sleep(HOUR).await?;
                cx.sleep(2 * HOUR).await?;
                Ok(outputs.join(" "))
            })
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR / 2).await;
    effects.set_failing(&[OLD_CODE]);
    effects.take_events();
    kit.advance(HOUR).await;
    (kit, effects, id)
}

async fn assert_blocked(kit: &TestKit, effects: &Effects, id: RunId<String>) -> String {
    let run = kit.show(id).await.unwrap();
    assert_eq!((run.status, run.awaits), (Status::Pending, Some(PendingReason::ReplayMismatch)));
    assert_eq!(effects.take_events(), [""; 0]);
    run.error.unwrap().message
}

const ADDED_FIELD: [&[&str]; 2] = [
    &[r#"{"id":1,"to":{"bank":"a"}}"#, r#"{"id":2,"to":{"bank":"a"}}"#],
    &[r#"{"id":1,"to":{"bank":"a","iban":null}}"#, r#"{"id":2,"to":{"bank":"a","iban":null}}"#],
];

#[tokio::test]
async fn an_added_field_blocks_the_parent_until_it_is_matched_by_order() {
    let (kit, effects, id) = start_changing_parent((REPLAYED, PAY), ADDED_FIELD, false).await;
    let message = assert_blocked(&kit, &effects, id).await;
    assert_contains(&message, ADDED_FIELD[0][0]);
    assert_contains(&message, ADDED_FIELD[1][0]);
    kit.resume(id, None).await.unwrap();
    kit.advance(HOUR).await;
    assert_blocked(&kit, &effects, id).await;

    kit.resume(id, Some(MismatchDecision::MatchByOrder)).await.unwrap();
    assert_eq!(wait_for_output(&kit, id).await, ADDED_FIELD[0].join(" "));
    assert_eq!(effects.take_events(), [""; 0]);
    assert_contains(&kit.resume(id, None).await.unwrap_err().to_string(), "nothing to resume");
}

#[tokio::test]
async fn start_new_creates_each_changed_child_once() {
    let (kit, effects, id) =
        start_changing_parent((REPLAYED, PAY.recoveries(0)), ADDED_FIELD, false).await;
    kit.resume(id, Some(MismatchDecision::StartNew)).await.unwrap();
    assert_eq!(wait_for_output(&kit, id).await, ADDED_FIELD[1].join(" "));
    assert_eq!(effects.take_events(), ADDED_FIELD[1]);
}

#[tokio::test]
async fn a_changed_value_blocks_the_parent_of_an_at_most_once_child() {
    let inputs = [&["1", "2"][..], &["1", "3"]];
    let (kit, effects, id) =
        start_changing_parent((REPLAYED, PAY.recoveries(0)), inputs, false).await;
    assert_blocked(&kit, &effects, id).await;
    kit.cancel(id).await.unwrap();
    kit.wait_family(id).await.unwrap();
    assert_eq!(effects.take_events(), ["compensation"]);
}

#[tokio::test]
async fn a_changed_value_blocks_the_parent_that_went_on_to_another_activity() {
    let (kit, effects, id) = start_changing_parent((REPLAYED, PAY), [&["1"], &["2"]], true).await;
    assert_blocked(&kit, &effects, id).await;
}

#[tokio::test]
async fn a_changed_value_blocks_the_parent_that_went_on_to_wait_for_a_signal() {
    let (kit, effects) = start_kit(REPLAYED, async |cx, effects| {
        let currency = if effects.is_failing(OLD_CODE) { "eur" } else { "EUR" };
        cx.call(EFFECT, currency.into()).await?;
        cx.wait_for_signal("settled").await
    })
    .await;
    let id = kit.start(PARENT, ()).await.unwrap();
    kit.advance(HOUR).await;
    effects.set_failing(&[OLD_CODE]);
    assert_eq!(effects.take_events(), ["EUR"]);
    kit.send_signal(id, "settled", "yes").await.unwrap();
    kit.advance(HOUR).await;
    assert_blocked(&kit, &effects, id).await;
}

#[tokio::test]
async fn a_loop_over_other_rows_creates_new_children() {
    let rows = [&[r#"{"id":1}"#, r#"{"id":2}"#][..], &[r#"{"id":3,"note":1}"#, r#"{"id":2}"#]];
    let (kit, effects, id) = start_changing_parent((REPLAYED, PAY), rows, true).await;
    assert_eq!(wait_for_output(&kit, id).await, rows[1].join(" "));
    assert_eq!(effects.take_events(), rows[1][..1]);
}

#[tokio::test]
async fn on_input_change_start_new_turns_the_check_off() {
    let parent = REPLAYED.on_input_change(OnInputChange::StartNew);
    let (kit, effects, id) = start_changing_parent((parent, PAY), ADDED_FIELD, false).await;
    wait_for_output(&kit, id).await;
    assert_eq!(effects.take_events(), ADDED_FIELD[1]);
}

#[tokio::test]
async fn a_retry_under_new_code_does_not_repeat_the_partial_work_of_a_failed_child() {
    const PROCESS: Activity<Json, String> = Activity::new("process");
    let (kit, effects) = start_kit_with(Settings::default(), |worker, effects| {
        worker
            .register_with(PARENT, effects, async |cx, (), effects| {
                let input =
                    if effects.is_failing("notify") { r#"{"id":1}"# } else { r#"{"id":1,"v":2}"# };
                cx.call(PROCESS, input.parse()?).await
            })
            .register(PROCESS, async |cx, _| {
                cx.call(EFFECT, "pay".into()).await?;
                cx.call(EFFECT, "notify".into()).await
            })
    })
    .await;
    effects.set_failing(&["notify"]);
    let id = kit.start(PARENT, ()).await.unwrap();
    wait_for_error(&kit, id).await;
    effects.set_failing(&[]);
    effects.take_events();
    let retry_id = kit.retry(id).await.unwrap();
    kit.advance(HOUR).await;
    assert_blocked(&kit, &effects, retry_id).await;
    kit.resume(retry_id, Some(MismatchDecision::MatchByOrder)).await.unwrap();
    wait_for_output(&kit, retry_id).await;
    assert_eq!(effects.take_events(), ["notify"]);
}
