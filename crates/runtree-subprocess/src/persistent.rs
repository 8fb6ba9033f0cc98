//! A subprocess that stays alive between runs, for an activity with `keep_active`.

use std::{io, sync::Arc, time::Duration};

use runtree::{Context, Instance, Json, Result};
use rustix::process::Signal;
use tokio::{
    process::Child,
    sync::{mpsc, oneshot},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    launcher::{LaunchMode, LaunchedProcess, Launcher},
    output_reader::OutputReader,
    program::{MISSING_RESULT_MESSAGE, Program, create_exit_error},
    protocol::RunAssignment,
    session::{NextRunRequest, ProcessSession},
    watchdog::ProcessGroup,
};

/// The time between the first signal and SIGKILL for a process that is stopped during a run.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);

/// Asks a process to call its hooks and exit, without unwinding the code of its suspended run.
const CLEANUP_SIGNAL: Signal = Signal::USR2;

/// The error for a program that exited with status 0 before its first `next` request.
const MISSING_FIRST_REQUEST_MESSAGE: &str = "the program exited, but with keep_active it must \
    request the `next` run on the worker's socket";

/// A long-lived subprocess that requests each run with `next`. Dropping it kills its process group.
pub struct PersistentProcess {
    child: Child,
    /// It is dropped before `_socket_task`, so that the program cannot see its connections close.
    process_group: ProcessGroup,
    session: Arc<ProcessSession>,
    next_run_requests: mpsc::UnboundedReceiver<NextRunRequest>,
    /// Responds to the pending `next` request. It is `Some` while the process is idle.
    idle_responder: Option<oneshot::Sender<RunAssignment>>,
    /// The process that handles [`CLEANUP_SIGNAL`], if the program has named one.
    cleanup_pid: Option<u32>,
    output_reader: OutputReader,
    _socket_task: AbortOnDropHandle<io::Error>,
}

impl PersistentProcess {
    /// Spawns `program` and waits for its first `next` request. Until then its output goes to the
    /// log of the run of `context`.
    pub async fn spawn(
        context: Context,
        launcher: Arc<Launcher>,
        program: Arc<Program>,
    ) -> Result<Self> {
        let (pipe_reader, pipe_writer) = io::pipe()?;
        let mode = LaunchMode::Persistent {
            stdout: pipe_writer.try_clone()?.into(),
            stderr: pipe_writer.into(),
        };
        let LaunchedProcess { child, process_group, socket_server } =
            launcher.launch_program(&context, &program, mode)?;

        let (session, next_run_requests) = ProcessSession::new(&context);
        let session = Arc::new(session);
        let socket_task = AbortOnDropHandle::new(tokio::spawn({
            let session = session.clone();
            async move { socket_server.serve_connections(&session).await }
        }));

        let output_reader = OutputReader::new(pipe_reader)?;
        let mut process = Self {
            child,
            process_group,
            session,
            next_run_requests,
            idle_responder: None,
            cleanup_pid: None,
            output_reader,
            _socket_task: socket_task,
        };
        process.wait_for_next_request(&context, MISSING_FIRST_REQUEST_MESSAGE).await?;
        Ok(process)
    }

    /// Waits for a `next` request, and returns the result that it reports. If the process exits
    /// with status 0 instead, the error is `exit_message`.
    async fn wait_for_next_request(
        &mut self,
        context: &Context,
        exit_message: &'static str,
    ) -> Result<Json> {
        let request_or_exit = tokio::select! {
            biased;
            Some(request) = self.next_run_requests.recv() => Ok(request),
            status = self.child.wait() => Err(status?),
            error = self.output_reader.forward_output(Some(context)) => return Err(error.into()),
        };
        // All output of this run is in the pipe by now, and the next run has printed nothing yet.
        self.output_reader.drain_pipe(Some(context));
        self.session.set_context(None);
        let last_log_line = self.output_reader.take_last_line();
        match request_or_exit {
            Ok(NextRunRequest { previous_result, cleanup_pid, responder }) => {
                self.cleanup_pid = cleanup_pid.or(self.cleanup_pid);
                self.idle_responder = Some(responder);
                previous_result
            }
            Err(status) if status.success() => Err(exit_message.into()),
            Err(status) => Err(create_exit_error(status, &last_log_line)),
        }
    }
}

impl Instance for PersistentProcess {
    type Input = Json;
    type Output = Json;

    async fn run(&mut self, context: Context, input: Json) -> Result<Json> {
        self.output_reader.drain_pipe(None);
        self.session.set_context(Some(context.clone()));
        if let Some(responder) = self.idle_responder.take() {
            // If the process has exited, the wait below reports its exit status.
            let _ = responder.send(RunAssignment::new(&context, input));
        }
        self.wait_for_next_request(&context, MISSING_RESULT_MESSAGE).await
    }

    async fn unload(&mut self) -> Result {
        // Dropping the responder tells an idle process to exit.
        let is_busy = self.idle_responder.take().is_none();
        if self.session.get_context(None).is_ok_and(|context| context.is_interrupted()) {
            // The run will continue in another attempt, so no error handler of the program may
            // execute. It gets no SIGTERM, and the session keeps the context, which makes the
            // socket withhold its responses.
            let send_signal = |pid| self.process_group.signal_member(pid, CLEANUP_SIGNAL);
            if !self.cleanup_pid.is_some_and(send_signal) {
                return Ok(());
            }
        } else {
            self.session.set_context(None);
            self.next_run_requests.close();
            if is_busy && self.child.try_wait()?.is_none() {
                self.process_group.send_sigterm();
            }
        }
        tokio::select! {
            _ = self.child.wait() => {}
            _ = self.output_reader.forward_output(None) => {}
            () = tokio::time::sleep(TERMINATION_TIMEOUT), if is_busy => {}
        }
        self.output_reader.drain_pipe(None);
        Ok(())
    }

    fn is_usable(&mut self) -> bool {
        let is_alive = matches!(self.child.try_wait(), Ok(None));
        is_alive && self.idle_responder.as_ref().is_some_and(|responder| !responder.is_closed())
    }
}
