//! Measures runtree alone, on cases beyond the six workloads. Most cases run at two sizes that
//! differ by a factor of ten, which shows whether their cost is linear.

mod amqp;
mod command_line;
mod dashboard;
mod features;
mod http;
mod inboxes;
mod long_running;
mod resources;
mod runs;
mod support;
mod tracing;

use futures_util::future::LocalBoxFuture;
use runtree::Result;

use crate::harness;

struct Case {
    /// The name that `--scaling` accepts.
    name: &'static str,
    /// In ascending order.
    sizes: &'static [i64],
    /// Runs the case at one size, and returns its formatted measurements.
    measure: fn(i64) -> LocalBoxFuture<'static, Result<String>>,
}

macro_rules! define_cases {
    ($($name:literal: $measure:path, $sizes:expr;)*) => {
        &[$(Case { name: $name, sizes: &$sizes, measure: |size| Box::pin($measure(size)) }),*]
    };
}

const CASES: &[Case] = define_cases! {
    "input_10kb": runs::measure_10_kb_inputs, [2_000, 20_000];
    "input_1mib": runs::measure_1_mib_inputs, [30, 300];
    "wide": runs::measure_wide_tree, [10_000, 100_000];
    "deep": runs::measure_deep_tree, [100, 1_000];
    "activities": runs::measure_many_activities, [20, 200];
    "backlog": resources::measure_backlog, [100_000, 1_000_000];
    "each": command_line::measure_start_each, [20_000, 200_000];
    "csv": command_line::measure_csv_parsing, [100_000, 1_000_000];
    "keyed": runs::measure_keyed_runs, [6_400, 64_000];
    "intake": amqp::measure_ingress, [20_000, 200_000];
    "intake_keyed": amqp::measure_keyed_ingress, [20_000, 200_000];
    "replies": amqp::measure_replies, [2_000, 20_000];
    "http": http::measure_http_api, [20_000, 200_000];
    "traced": tracing::measure_tracing, [20_000, 200_000];
    "python": features::measure_python, [5_000, 50_000];
    "sequence": features::measure_instance_reuse, [200];
    "flow": features::measure_batch_flow, [100_000, 1_000_000];
    "limited": features::measure_limiters, [2_000, 20_000];
    "params": features::measure_parameters, [200, 2_000];
    "inbox": inboxes::measure_inbox, [20_000, 200_000];
    "live_flow": inboxes::measure_streaming_flow, [20_000, 200_000];
    "calendar": command_line::measure_calendar_parsing, [1_000, 10_000];
    "dashboard": dashboard::measure_dashboard, [100_000, 1_000_000];
    "commands": features::measure_command_activities, [300, 3_000];
    "embedded": runs::measure_embedded_mode, [20_000, 200_000];
    "parked": runs::measure_deferred_children, [100, 1_000];
    "parked_at_once": runs::measure_immediately_deferred_children, [100, 1_000];
    "workers": resources::measure_worker_scaling, [1, 2, 4, 8];
    "waiting": resources::measure_waiting_parents, [10_000, 100_000];
    "suspended": long_running::measure_suspended_runs, [100_000, 1_000_000];
    "signals": long_running::measure_signals, [10_000, 100_000];
    "steps": long_running::measure_steps, [999, 9_999];
    "retry": long_running::measure_retry, [10_000, 100_000];
    "cpu": resources::measure_cpu_time, [200_000];
};

/// Runs the cases in `case_names`, or all if it is empty. `is_quick` selects only the smallest
/// size.
pub async fn run_cases(case_names: &[String], is_quick: bool) -> Result {
    for name in case_names {
        if !CASES.iter().any(|case| case.name == name) {
            let known_names: Vec<_> = CASES.iter().map(|case| case.name).collect();
            let known_names = known_names.join(", ");
            return Err(
                format!("--scaling has no case `{name}`; the cases are {known_names}").into()
            );
        }
    }
    for case in CASES {
        if !case_names.is_empty() && !case_names.iter().any(|name| name == case.name) {
            continue;
        }
        let sizes = if is_quick { &case.sizes[..1] } else { case.sizes };
        for &size in sizes {
            harness::reset_redis().await?;
            let measurements = (case.measure)(size).await?;
            println!("{:15} {size:>9}  {measurements}", case.name);
        }
    }
    Ok(())
}
