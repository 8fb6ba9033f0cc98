//! Batch flows and their retries, streaming flows, inboxes and triggers.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use runtree::{Activity, Batch, Client, Context, Flow, Json, MisfirePolicy, Result, Trigger};
use tokio::time::sleep;

use super::{check_and_maybe_cancel, retry_run, start_attempt};
use crate::{FAULT_PERIOD_MS, Simulation, generate_duration, process::Process, sample_bernoulli};

pub const ITEM: Activity<u32> = Activity::new("item").external();
pub const HOOK: Activity<Json> = Activity::new("hook").external();
const BATCH_FLOW: Flow<u32> =
    Flow::new("batch", ITEM).before(HOOK).after(HOOK).options(r#"{"assignment_size":2}"#);
const STREAMING_FLOW: Flow<u32> =
    Flow::new("streaming", ITEM).inbox("feed").after(HOOK).options(r#"{"parallel":2}"#);

/// Fails for a multiple of 7, except in the retry of an even one.
pub async fn execute_item(cx: Context, item: u32, process: Arc<Process>) -> Result {
    start_attempt(&cx, &process).await;
    sleep(Duration::from_millis((item % 200).into())).await;
    let is_retry = process.simulation.oracle.lock().get_run(cx.id().to_raw()).retry_of.is_some();
    if item.is_multiple_of(7) && !(is_retry && item.is_multiple_of(2)) {
        return Err("injected failure".into());
    }
    Ok(())
}

pub async fn submit_batch_flow(simulation: &Simulation) {
    sleep(generate_duration(0..FAULT_PERIOD_MS / 2)).await;
    let items: Vec<_> = (0..fastrand::usize(..7)).map(|_| fastrand::u32(..)).collect();
    let on_failure = fastrand::choice(["fail", "stop", "ignore"]).unwrap();
    let options = Json::encode(&serde_json::json!({ "on_failure": on_failure })).unwrap();
    let start = |client: Client| {
        let batch = Batch::items(items.clone()).options(options.clone());
        client.start(BATCH_FLOW, batch).key("k").into_future()
    };
    let mut id = simulation.retry_until_success(start).await.cast();
    check_and_maybe_cancel(simulation, id, 300).await;
    for _ in 0..fastrand::u8(..3) {
        simulation.retry_until_success(async |client| client.wait(id).await).await;
        let Some(retry_id) = retry_run(simulation, id, None).await else { break };
        id = retry_id;
    }
}

/// Pushes random items to `inbox`. Some have an idempotency key and are retried until they are
/// accepted, and the others are sent once.
async fn push_items(simulation: &Simulation, inbox: &'static str) {
    let push_item = async |item: u32| {
        sleep(generate_duration(0..FAULT_PERIOD_MS * 2 / 3)).await;
        if sample_bernoulli(500) {
            let push_with_key =
                |client: Client| client.push(inbox, item).key(&item.to_string()).into_future();
            simulation.retry_until_success(push_with_key).await;
        } else {
            let response =
                simulation.try_once(|client| client.push(inbox, item).into_future()).await;
            if response.is_none() {
                return;
            }
        }
        simulation.oracle.lock().pushed_items.push(item);
    };
    join_all((0..8).map(|_| push_item(fastrand::u32(..)))).await;
}

pub async fn exercise_triggers(simulation: &Simulation) {
    let mut odd_trigger = Trigger::new("odd", "item").inbox("odd");
    let mut cron_trigger = Trigger::new("clock", "hook").cron("* * * * * *", Json::null());
    odd_trigger.max_running = Some(1);
    cron_trigger.missed = MisfirePolicy::All;
    let definitions =
        runtree::Definitions::default().trigger(Trigger::new("even", "item").inbox("in"));
    let definitions = definitions.trigger(odd_trigger).trigger(cron_trigger);
    let apply = simulation
        .retry_until_success(async |client| client.apply(&definitions, Default::default()).await);
    futures_util::future::join(apply, push_items(simulation, "in")).await;
    simulation.retry_until_success(async |client| client.pause_trigger("clock").await).await;
}

pub async fn submit_streaming_flow(simulation: &Simulation) {
    let start = simulation.retry_until_success(|client| {
        client.start(STREAMING_FLOW, Batch::from_source()).key("k").into_future()
    });
    let (id, ()) = futures_util::future::join(start, push_items(simulation, "feed")).await;
    check_and_maybe_cancel(simulation, id.cast(), 1_000).await;
}
