//! Benchmarks runtree and its peers on the same servers. `tests/bench` starts the servers and runs
//! this binary, which also spawns itself as each system's worker.

mod activities;
mod compare;
mod harness;
mod options;
mod scaling;
mod systems;
mod workload;

use std::process::ExitCode;

use clap::Parser;
use runtree::Result;

use crate::options::Options;

// Every Rust system uses the same allocator, so that it does not affect the comparison.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let role = std::env::var(harness::ROLE_VARIABLE).ok();
    if role.as_deref() == Some("runtree") {
        return runtree_cli::main(async |worker| Ok(activities::register_activities(worker)));
    }
    match run_role(role.as_deref()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the worker of the peer that `role` names, or else the benchmarks.
fn run_role(role: Option<&str>) -> Result {
    tokio::runtime::Runtime::new()?.block_on(async {
        match role {
            #[cfg(feature = "peers")]
            Some("bullmq") => systems::bullmq::run_worker().await,
            #[cfg(feature = "peers")]
            Some("apalis") => systems::apalis::run_worker().await,
            _ => run_benchmarks(Options::parse()).await,
        }
    })
}

async fn run_benchmarks(options: Options) -> Result {
    match &options.scaling {
        Some(case_names) => scaling::run_cases(case_names, options.quick).await,
        None => compare::run_comparison(&options).await,
    }
}
