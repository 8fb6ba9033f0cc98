//! `runtree step`.

use std::ffi::OsString;

use runtree_subprocess::{PERMANENT_FAILURE_EXIT_CODE, run_command_as_step};

use crate::{
    app::App,
    output::{self, CommandResult, EXIT_RUN_FAILED, EarlyExit},
};

#[derive(clap::Args)]
pub(crate) struct StepArgs {
    /// The step's name; steps of one name are told apart by their order
    name: String,
    /// The program and its arguments; if it fails, exit with 1, or with 65 if it did
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) async fn run_step(app: &App, StepArgs { name, command }: StepArgs) -> CommandResult {
    let socket_path = app.require_socket_path("step")?;
    match run_command_as_step(socket_path, &name, &command[0], &command[1..]).await? {
        Ok(stdout) if app.is_json_output() => output::print_json_lines([stdout]),
        Ok(stdout) => output::print_verbatim(&stdout),
        Err(failure) => {
            output::print_error(&format!("the step `{name}` failed: {}", failure.message));
            // Under `set -e` the program exits with the same status, which keeps it permanent.
            let exit_code =
                if failure.is_permanent { PERMANENT_FAILURE_EXIT_CODE } else { EXIT_RUN_FAILED };
            Err(EarlyExit::Silent(exit_code))
        }
    }
}
