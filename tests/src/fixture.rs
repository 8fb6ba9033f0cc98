//! The runtree command line, with the test activities registered.
//!
//! It registers the mixed workload if `TEST_MIXED` is set, and otherwise the scripted activities.

use runtree_tests::{mixed_workload, scripted_activity};

fn main() -> std::process::ExitCode {
    let register_activities = if std::env::var_os("TEST_MIXED").is_some() {
        mixed_workload::register_activities
    } else {
        scripted_activity::register_activities
    };
    runtree_cli::main(async move |worker| Ok(register_activities(worker)))
}
