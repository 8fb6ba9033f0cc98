//! Deterministic simulation testing: the real engine runs in several simulated processes, in
//! virtual time, on a state store and a broker with injected faults.
//!
//! `SEEDS=500..600` selects the seeds. A failing seed reproduces exactly, provided that the order
//! of random draws is unchanged. `MAX_FAILED_SEEDS=1` stops at the first one.

mod broker;
mod coverage;
mod late_crashes;
mod oracle;
mod process;
mod simulation;
mod store;
mod workload;

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::{
    coverage::Coverage,
    simulation::{
        COMPLETION_POLL_INTERVAL, FAULT_PERIOD_MS, LEASE_MS, Simulation, generate_duration,
        run_simulation, sample_bernoulli,
    },
};

/// A range that includes these seeds must reach every [`coverage::Event`].
const DEFAULT_SEEDS: Range<u64> = 0..300;
/// These two keep the report short when most seeds fail.
const DEFAULT_MAX_FAILED_SEEDS: usize = 8;
const MAX_VIOLATIONS_PER_SEED: usize = 4;

fn get_seed_range() -> Range<u64> {
    let Ok(range) = std::env::var("SEEDS") else { return DEFAULT_SEEDS };
    let (start, end) = range.split_once("..").expect("SEEDS must be a range such as 500..600");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn invariants_hold_for_every_seed() {
    let Range { start, end } = get_seed_range();
    let failures = Mutex::new(Vec::new());
    let max_failed_seeds = std::env::var("MAX_FAILED_SEEDS")
        .map_or(DEFAULT_MAX_FAILED_SEEDS, |count| {
            count.parse().expect("MAX_FAILED_SEEDS must be an integer")
        });
    let coverage = Mutex::new(Coverage::default());
    let next_seed = AtomicU64::new(start);
    let run_seeds = || loop {
        let seed = next_seed.fetch_add(1, Relaxed);
        if seed >= end {
            break;
        }
        match run_simulation(seed) {
            Ok(report) => coverage.lock().add_counts(&report.coverage),
            Err(mut violations) => {
                violations.dedup();
                violations.truncate(MAX_VIOLATIONS_PER_SEED);
                let mut failures = failures.lock();
                failures.push(format!("seed {seed}: {}", violations.join("\n    ")));
                if failures.len() >= max_failed_seeds {
                    // Skips the remaining seeds in every thread.
                    next_seed.fetch_add(end, Relaxed);
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(run_seeds);
        }
    });
    let (failures, coverage) = (failures.into_inner(), coverage.into_inner());
    println!("{coverage:?}");
    assert!(failures.is_empty(), "an invariant was violated\n{}", failures.join("\n"));
    if start == DEFAULT_SEEDS.start && end >= DEFAULT_SEEDS.end {
        assert_eq!(coverage.list_missing_events(), [], "no seed reached these events");
    }
}

#[test]
fn same_seed_produces_the_same_commits() {
    let run_seeds = || Vec::from_iter(get_seed_range().take(20).map(run_simulation));
    let first_results = run_seeds();
    // The replay is in another thread, where tokio's own random numbers differ.
    let replayed_results = std::thread::spawn(run_seeds).join().unwrap();
    assert_eq!(replayed_results, first_results);
    assert!(first_results.windows(2).all(|pair| pair[0] != pair[1]));
}
