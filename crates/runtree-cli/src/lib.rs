//! The `runtree` command line as a library, for a binary that adds its own Rust activities.
//!
//! ```no_run
//! use runtree::{Activity, Context, Result};
//!
//! const ADD_FIVE: Activity<i64, i64> = Activity::new("add-five");
//!
//! async fn add_five(_: Context, number: i64) -> Result<i64> {
//!     Ok(number + 5)
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     runtree_cli::main(async |worker| Ok(worker.register(ADD_FIVE, add_five)))
//! }
//! ```

#![warn(missing_docs)]

mod app;
mod args;
mod commands;
mod config;
mod escape;
mod input;
mod item_file;
mod listen;
mod logging;
mod output;
mod registration;
mod render;
mod signals;
mod table_args;

use std::process::ExitCode;

use clap::Parser;
use runtree::{Worker, telemetry};
use tokio::runtime::Builder;

use crate::{
    app::{App, RegisterActivities},
    commands::Cli,
    output::EarlyExit,
};

/// Runs the command line. Call it at the start of `main`, and return its result.
///
/// `register` adds Rust activities to those of `runtree.toml`, and may first construct their
/// dependencies. It is called only if the subcommand needs the activities.
pub fn main(register: impl AsyncFnOnce(Worker) -> runtree::Result<Worker> + 'static) -> ExitCode {
    // A generic function is compiled in every binary that calls it, so this one only boxes.
    run_command_line(Box::new(|worker| Box::pin(register(worker))))
}

fn run_command_line(register_activities: RegisterActivities) -> ExitCode {
    let Cli { global_args, subcommand } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return output::report_usage(&error),
    };
    let default_log_level = if subcommand.is_service() { "info" } else { "warn" };
    let _telemetry = logging::initialize_logging(
        default_log_level,
        global_args.log_format,
        subcommand.may_export_traces(),
    );
    // A service's runs belong to their publishers' traces, not to the trace of its parent process.
    let _trace_guard = (!subcommand.is_service()).then(telemetry::continue_from_env);

    let mut runtime_builder = if subcommand.needs_background_tasks() {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = match runtime_builder.enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return EarlyExit::from(error).report(),
    };
    let result = runtime.block_on(async {
        if subcommand.needs_background_tasks() && rustix::process::getpid().is_init() {
            return signals::run_init_process().await;
        }
        let mut app = App::new(global_args, register_activities);
        let result = subcommand.execute(&mut app).await;
        app.close().await;
        result
    });
    // Dropping the runtime would wait for the threads of fenced attempts, which may never return.
    runtime.shutdown_background();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(early_exit) => early_exit.report(),
    }
}
