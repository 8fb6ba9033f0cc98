//! The response time of dashboard pages, with many stored runs and one wide run tree.

use std::time::{Duration, Instant};

use runtree::Result;

use super::http::HttpApi;
use crate::{
    activities::{ADD, FAN_OUT, SLEEP},
    harness::compute_median,
    workload::{Input, split_into_batches},
};

const REQUESTS_PER_PAGE: usize = 5;
/// Part of the error of a run that has timed out.
const TIMEOUT_TEXT: &str = "attempt exceeded";

/// The runs that the filters match are the oldest, so each search must pass over all other runs.
pub async fn measure_dashboard(run_count: i64) -> Result<String> {
    let api = HttpApi::start().await?;
    let client = &api.system.client;
    let failed_id =
        client.start(SLEEP, 60_000).timeout(Duration::from_millis(1)).key("first").await?;
    client.start(SLEEP, 0).delay(Duration::from_hours(1)).await?;
    client.wait(failed_id).await?;
    let child_count = run_count / 10;
    let parent_id = client.start(FAN_OUT, child_count).await?;
    client.wait(parent_id).await?;
    let last_row = client.inspect().get_timeline(parent_id, u32::MAX).await?.rows.pop();
    let last_child_id = last_row.ok_or("the parent's timeline is empty")?.run.id;
    for batch in split_into_batches(run_count - child_count, 10_000) {
        client.call_all(ADD, batch.map(Input::new)).await?;
    }

    let mut measurements = Vec::new();
    for (label, path, expected_text) in [
        ("overview", "".into(), "Workers"),
        ("runs", "runs".into(), "Older runs"),
        ("failed", "runs?status=failed".into(), TIMEOUT_TEXT),
        ("scheduled", "runs?status=scheduled".into(), "status scheduled"),
        ("one activity", "runs?activity=wide".into(), "status succeeded"),
        ("a key", "runs?find=first".into(), TIMEOUT_TEXT),
        ("the parent", format!("runs/{parent_id}"), "children"),
        ("its last child", format!("runs/{last_child_id}"), "children"),
        ("a confirmation", "confirm/retry?status=succeeded".into(), "Retry 1,000"),
    ] {
        let mut latencies_ms = Vec::new();
        for _ in 0..REQUESTS_PER_PAGE {
            let started_at = Instant::now();
            if !api.get_text(&path).await?.contains(expected_text) {
                return Err(format!("the page /{path} does not contain {expected_text:?}").into());
            }
            latencies_ms.push(started_at.elapsed().as_secs_f64() * 1e3);
        }
        measurements.push(format!("{label} {:.1} ms", compute_median(latencies_ms)));
    }
    Ok(measurements.join(", "))
}
