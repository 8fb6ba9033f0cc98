//! Celery, which `celery/peer.py` drives and measures.

use runtree::Result;
use tokio::process::Command;

use crate::{harness, workload::Workload};

/// Celery is much slower than the other systems, so its root counts are divided by these.
const THROUGHPUT_DIVISOR: i64 = 40;
const LATENCY_DIVISOR: i64 = 4;

pub async fn measure_workload(workload: Workload, root_count: i64) -> Result<f64> {
    let divisor = if workload.measures_latency() { LATENCY_DIVISOR } else { THROUGHPUT_DIVISOR };
    let output = Command::new(harness::read_env_variable("BENCH_PYTHON")?)
        .args(["-B", "peer.py", &workload.format_name(), &(root_count / divisor).to_string()])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/celery"))
        .output()
        .await?;
    if !output.status.success() {
        return Err(format!("peer.py failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}
