//! The state that connects a subprocess's socket to the task that supervises the subprocess.
//!
//! Each `next` request reports the result of the previous run and asks for another run.

use parking_lot::Mutex;
use runtree::{Code, Context, Json, Problem, Result, RunId};
use tokio::sync::{mpsc, oneshot};

use crate::protocol::{NextRequest, RunAssignment};

/// A `next` request that awaits its response.
pub(crate) struct NextRunRequest {
    /// The result of the previous run. It is meaningless in a process's first request.
    pub previous_result: Result<Json>,
    /// See [`NextRequest::cleanup_pid`].
    pub cleanup_pid: Option<u32>,
    /// Dropping it responds with `null`, which tells the program to unload and exit.
    pub responder: oneshot::Sender<RunAssignment>,
}

/// The state that all connections of one subprocess share.
pub(crate) struct ProcessSession {
    /// The context of the run that the process is executing. `None` between runs.
    current_context: Mutex<Option<Context>>,
    next_run_sender: mpsc::UnboundedSender<NextRunRequest>,
}

impl ProcessSession {
    /// Returns a session whose current run is that of `context`, and the receiver of its `next`
    /// requests.
    pub fn new(context: &Context) -> (Self, mpsc::UnboundedReceiver<NextRunRequest>) {
        let (next_run_sender, next_run_receiver) = mpsc::unbounded_channel();
        let current_context = Mutex::new(Some(context.clone()));
        (Self { current_context, next_run_sender }, next_run_receiver)
    }

    pub fn set_context(&self, context: Option<Context>) {
        *self.current_context.lock() = context;
    }

    /// Returns the context of the current run.
    ///
    /// It fails if `expected_run_id` names another run, so that a thread left over from an earlier
    /// run cannot act as the current one.
    pub fn get_context(&self, expected_run_id: Option<RunId>) -> Result<Context, Problem> {
        let current_context = self.current_context.lock().clone();
        match current_context {
            Some(context) if expected_run_id.is_none_or(|run_id| run_id == context.id()) => {
                Ok(context)
            }
            _ => Err(Code::Fenced.with_message("this attempt is over")),
        }
    }

    /// Reports the result in `request` and waits for the next run. `None` tells the program to exit.
    pub async fn request_next_run(&self, request: NextRequest) -> Option<RunAssignment> {
        let (responder, response) = oneshot::channel();
        let NextRequest { result, cleanup_pid } = request;
        let request =
            NextRunRequest { previous_result: result.into_result(), cleanup_pid, responder };
        self.next_run_sender.send(request).ok()?;
        response.await.ok()
    }
}
