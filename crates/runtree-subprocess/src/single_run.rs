//! A subprocess that executes one attempt, with the input on stdin and the output on stdout.

use std::{convert::Infallible, pin::pin, process::ExitStatus, sync::Arc, time::Duration};

use runtree::{Context, Json, Permanent, Problem, Result};
use runtree_core::limits;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, ChildStdin, ChildStdout},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    launcher::{LaunchMode, LaunchedProcess, Launcher},
    program::{
        DRAIN_TIMEOUT, MISSING_RESULT_MESSAGE, OutputFormat, Program, create_exit_error,
        forward_stderr,
    },
    protocol::RunAssignment,
    session::ProcessSession,
    watchdog::ProcessGroup,
};

/// How long a program has to exit after it has sent its result on the socket.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The length of CRLF, which may follow an output of the maximum size.
const MAX_LINE_TERMINATOR_BYTES: usize = 2;

/// Executes one attempt in a new process. Dropping the future kills the whole process group before
/// it closes the socket, so the program never sees a pending request fail.
///
/// The signature is that of a handler for `Worker::register_with`.
pub async fn run_program(
    context: Context,
    input: Json,
    (launcher, program): (Arc<Launcher>, Arc<Program>),
) -> Result<Json> {
    let LaunchedProcess { mut child, process_group, socket_server } =
        launcher.launch_program(&context, &program, LaunchMode::SingleRun)?;
    let (session, mut next_run_requests) = ProcessSession::new(&context);
    let assignment = RunAssignment::new(&context, input.clone());

    // A separate task, so that the timers of its connections do not wake this future.
    let serve_socket = async move { socket_server.serve_connections(&session).await };
    let mut socket_task = AbortOnDropHandle::new(tokio::spawn(serve_socket.in_current_span()));

    let (Some(stdin), Some(stdout), Some(stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err("the program's stdin, stdout and stderr are not pipes".into());
    };
    let max_output_bytes = context.client().get_max_payload();
    let mut stdout_bytes = Vec::new();
    let mut last_log_line = String::new();
    let mut is_run_assigned = false;
    let mut socket_result = None;

    // `None` if the program sent its result on the socket and did not exit within `EXIT_TIMEOUT`.
    let exit_status = {
        let read_pipes = pin!(async {
            tokio::try_join!(
                read_stdout(stdout, max_output_bytes, &mut stdout_bytes),
                forward_stderr(stderr, &mut last_log_line, |line| context.log(line)),
            )?;
            Ok(())
        });
        // The program may also request its one run on the socket, as a persistent process does.
        let serve_next_requests = async {
            let first_request = next_run_requests.recv().await?;
            is_run_assigned = true;
            let _ = first_request.responder.send(assignment);
            socket_result = Some(next_run_requests.recv().await?.previous_result);
            next_run_requests.close();
            tokio::time::sleep(EXIT_TIMEOUT).await;
            Some(())
        };
        tokio::select! {
            status = wait_for_exit(&mut child, process_group, read_pipes) => Some(status?),
            Some(()) = serve_next_requests => None,
            never = write_input(stdin, input) => match never {},
            error = &mut socket_task => {
                return Err(format!("the activity's socket failed: {}", error?).into());
            }
        }
    };

    if let Some(result) = socket_result {
        return result;
    }
    if let Some(status) = exit_status
        && !status.success()
    {
        return Err(create_exit_error(status, &last_log_line));
    }
    if is_run_assigned {
        // A program may exit without waiting for the response, so its result may still be unread.
        return match timeout(DRAIN_TIMEOUT, next_run_requests.recv()).await {
            Ok(Some(request)) => request.previous_result,
            Ok(None) | Err(_) => Err(MISSING_RESULT_MESSAGE.into()),
        };
    }
    parse_output(stdout_bytes, program.output_format).permanent()
}

/// Drives `read_pipes` until `child` has exited and the pipes are drained. It kills
/// `process_group` as soon as `child` exits, which closes the pipes that descendants inherited.
async fn wait_for_exit(
    child: &mut Child,
    process_group: ProcessGroup,
    mut read_pipes: impl Future<Output = Result> + Unpin,
) -> Result<ExitStatus> {
    tokio::select! {
        status = child.wait() => {
            drop(process_group);
            if let Ok(read_result) = timeout(DRAIN_TIMEOUT, read_pipes).await {
                read_result?;
            }
            Ok(status?)
        }
        read_result = &mut read_pipes => {
            read_result?;
            Ok(child.wait().await?)
        }
    }
}

/// Writes `input` as one line and closes `stdin`. The future never completes.
async fn write_input(mut stdin: ChildStdin, input: Json) -> Infallible {
    // A write error is ignored, because a program need not read its input.
    let _ = stdin.write_all(format!("{input}\n").as_bytes()).await;
    drop(stdin);
    std::future::pending().await
}

/// Reads `stdout` into `buffer`, and fails as soon as the output exceeds `max_output_bytes`.
async fn read_stdout(stdout: ChildStdout, max_output_bytes: usize, buffer: &mut Vec<u8>) -> Result {
    let max_stdout_bytes = max_output_bytes + MAX_LINE_TERMINATOR_BYTES;
    let byte_count = stdout.take(max_stdout_bytes as u64 + 1).read_to_end(buffer).await?;
    if byte_count > max_stdout_bytes {
        return Err(limits::build_payload_size_error("the output", max_output_bytes).into());
    }
    Ok(())
}

fn parse_output(stdout_bytes: Vec<u8>, format: OutputFormat) -> Result<Json> {
    let text = String::from_utf8(stdout_bytes).map_err(|_| "the program's output is not UTF-8")?;
    if matches!(format, OutputFormat::Text) && !text.is_empty() {
        return Ok(Json::encode(text.trim_end_matches(['\r', '\n']))?);
    }
    if text.trim().is_empty() {
        return Ok(Json::null());
    }
    text.parse().map_err(|error: Problem| {
        format!(
            "the program's output: {error}; write log messages to stderr, or set output = \"text\""
        )
        .into()
    })
}
