//! Executes a command as a step, for a process that runs inside a command activity.

use std::{
    ffi::{OsStr, OsString},
    io::Write,
    path::Path,
    pin::pin,
    process::Stdio,
};

use runtree::{Code, Json, Permanent, Problem};
use runtree_core::limits;
use tokio::{io::AsyncReadExt, process::Command, time::timeout};

use crate::{
    program::{DRAIN_TIMEOUT, create_exit_error, forward_stderr},
    protocol::{
        FailureReport, Operation, ResultReport, STEP_NAME_VARIABLE, StepRequest, StepState,
        StepStatus,
    },
    socket_client::SocketClient,
};

/// Executes `program` with `arguments`, unless the step `step_name` has a recorded result. Returns
/// the step's recorded stdout or failure.
///
/// # Errors
/// Fails if the worker rejects the step.
pub async fn run_command_as_step(
    socket_path: &Path,
    step_name: &str,
    program: &OsStr,
    arguments: &[OsString],
) -> Result<Result<String, FailureReport>, Problem> {
    let mut client = SocketClient::connect(socket_path).await?;
    let begin_step = Operation::BeginStep(StepRequest { name: step_name.into() });
    let mut state = send_step_request(&mut client, begin_step).await?;
    if state.status == StepStatus::Running {
        let result = execute_command(step_name, program, arguments).await;
        let end_step = Operation::EndStep(ResultReport::from_result(result));
        state = send_step_request(&mut client, end_step).await?;
    }
    Ok(match state.error {
        Some(failure) => Err(failure),
        // A library in another language may have recorded any JSON value under this name.
        None => Ok(state.output.decode().unwrap_or_else(|_| format!("{}\n", state.output))),
    })
}

async fn send_step_request(
    client: &mut SocketClient,
    operation: Operation,
) -> Result<StepState, Problem> {
    serde_json::from_str(client.send_request(&operation).await?.get()).map_err(|error| {
        Code::Unreadable.with_message(format!("cannot decode the worker's response: {error}"))
    })
}

/// Returns the command's stdout as a JSON string. Its stderr is copied to that of this process.
async fn execute_command(
    step_name: &str,
    program: &OsStr,
    arguments: &[OsString],
) -> runtree::Result<Json> {
    let mut child = Command::new(program)
        .args(arguments)
        .env(STEP_NAME_VARIABLE, step_name)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| format!("cannot run `{}`: {error}", program.display()))?;
    let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) else {
        return Err("the command's stdout and stderr are not pipes".into());
    };
    let mut stdout_bytes = Vec::new();
    let mut last_log_line = String::new();

    // `None` if stdout has exceeded every possible `max_payload`, so that reading it has stopped.
    let exit_status = {
        let print_line = |line| drop(writeln!(std::io::stderr(), "{line}"));
        let mut read_stderr = pin!(forward_stderr(stderr, &mut last_log_line, print_line));
        let mut wait_for_exit = pin!(async {
            let mut stdout = stdout.take(limits::MAX_PAYLOAD_BYTES as u64 + 1);
            stdout.read_to_end(&mut stdout_bytes).await?;
            if stdout.limit() == 0 { Ok(None) } else { child.wait().await.map(Some) }
        });
        tokio::select! {
            status = &mut wait_for_exit => {
                let _ = timeout(DRAIN_TIMEOUT, read_stderr).await;
                status?
            }
            _ = &mut read_stderr => wait_for_exit.await?,
        }
    };
    let text = match exit_status {
        // The worker rejects it, with an error that names the namespace's limit.
        None => String::from_utf8_lossy(&stdout_bytes).into_owned(),
        Some(status) if !status.success() => return Err(create_exit_error(status, &last_log_line)),
        Some(_) => String::from_utf8(stdout_bytes)
            .map_err(|_| "the command's stdout is not UTF-8; encode it, for example with base64")
            .permanent()?,
    };
    Ok(Json::encode(&text)?)
}
