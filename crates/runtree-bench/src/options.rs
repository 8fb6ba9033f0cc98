//! The command-line options.

use crate::{systems::SystemKind, workload::Workload};

#[derive(clap::Parser)]
#[command(name = "tests/bench")]
pub struct Options {
    /// Run a tenth of each workload, and only the smallest size of each scaling case
    #[arg(long)]
    pub quick: bool,
    /// Print a line of JSON for each workload
    #[arg(long)]
    pub json: bool,
    /// The number of times that each system runs each workload
    #[arg(long, default_value_t = 3)]
    pub passes: usize,
    /// Run only these workloads
    #[arg(long, value_delimiter = ',')]
    pub workloads: Vec<Workload>,
    /// Run only these systems
    #[arg(long, value_delimiter = ',')]
    pub systems: Vec<SystemKind>,
    /// Run runtree's scaling cases in place of the comparison: the named ones, or else all
    #[arg(long, value_delimiter = ',', num_args = 0.., value_name = "CASE")]
    pub scaling: Option<Vec<String>>,
}
