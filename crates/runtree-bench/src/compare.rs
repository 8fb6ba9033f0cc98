//! Runs each workload on each system, and compares runtree with the fastest peer.

use std::collections::BTreeMap;

use clap::ValueEnum;
use runtree::Result;

use crate::{
    harness::{self, compute_median},
    options::Options,
    systems::SystemKind,
    workload::Workload,
};

/// The median measurement of each system, in the unit of the workload.
type Medians = BTreeMap<SystemKind, f64>;

pub async fn run_comparison(options: &Options) -> Result {
    let mut peer_latencies = Medians::new();
    for &workload in select_variants(&options.workloads) {
        let mut medians = measure_systems(workload, options).await?;
        let runtree_value = medians.remove(&SystemKind::Runtree);
        match workload {
            Workload::Latency => peer_latencies = medians.clone(),
            // No peer supports `call`, so it is compared with their `latency`.
            Workload::Call => medians = peer_latencies.clone(),
            _ => {}
        }
        print_comparison(workload, runtree_value, &medians, options);
    }
    Ok(())
}

/// Returns `selected`, or every variant if it is empty.
fn select_variants<T: ValueEnum>(selected: &[T]) -> &[T] {
    if selected.is_empty() { T::value_variants() } else { selected }
}

/// The systems alternate within each pass, so that a change in the machine's speed affects all.
async fn measure_systems(workload: Workload, options: &Options) -> Result<Medians> {
    let root_count = workload.get_root_count() / if options.quick { 10 } else { 1 };
    let workload_name = workload.format_name();
    let mut samples = BTreeMap::<SystemKind, Vec<f64>>::new();
    for pass_index in 0..options.passes {
        for &system in select_variants(&options.systems) {
            if !system.supports_workload(workload) {
                continue;
            }
            // Celery is never close to the fastest, and its worker is slow to start.
            if options.quick && pass_index > 0 && system == SystemKind::Celery {
                continue;
            }
            harness::reset_redis().await?;
            let value = system
                .measure_workload(workload, root_count)
                .await
                .map_err(|error| format!("{workload_name} on {}: {error}", system.as_str()))?;
            eprintln!("{workload_name:8} {:16} {}", system.as_str(), workload.format_value(value));
            samples.entry(system).or_default().push(value);
        }
    }
    Ok(samples.into_iter().map(|(system, values)| (system, compute_median(values))).collect())
}

/// Prints one line. A ratio above 1 means that runtree is faster than every peer.
fn print_comparison(
    workload: Workload,
    runtree_value: Option<f64>,
    peer_values: &Medians,
    options: &Options,
) {
    let to_speed = |value: f64| if workload.measures_latency() { value.recip() } else { value };
    let fastest_peer = peer_values
        .iter()
        .max_by(|(_, left), (_, right)| to_speed(**left).total_cmp(&to_speed(**right)));
    let ratio = runtree_value
        .zip(fastest_peer)
        .map(|(runtree_value, (_, peer_value))| to_speed(runtree_value) / to_speed(*peer_value));
    if options.json {
        let line = serde_json::json!({
            "workload": workload.format_name(),
            "ours": runtree_value,
            "peer": fastest_peer.map(|(system, _)| system.as_str()),
            "peer_value": fastest_peer.map(|(_, value)| value),
            "ratio": ratio,
        });
        println!("{line}");
        return;
    }
    let runtree_entry = runtree_value.iter().map(|value| (&SystemKind::Runtree, value));
    let entries: Vec<_> = runtree_entry
        .chain(peer_values)
        .map(|(system, value)| format!("{} {}", system.as_str(), workload.format_value(*value)))
        .collect();
    let ratio = ratio.map(|ratio| format!("{ratio:.2}×")).unwrap_or_default();
    println!("{:8} {ratio:7} {}", workload.format_name(), entries.join(", "));
}
