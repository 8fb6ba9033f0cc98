//! One connection to the worker's socket, which has one request in progress at a time.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use runtree::{Code, Context, Problem};
use tokio::{io::Interest, net::UnixStream};
use tokio_util::codec::{AnyDelimiterCodec, Framed};

use crate::{
    executor::Caller,
    protocol::{
        MAX_REQUEST_BYTES, Operation, OperationResult, SocketRequest, SocketResponse, encode_value,
        parse_request,
    },
    session::ProcessSession,
};

/// How often a connection with a request in progress is checked for a disconnect.
const DISCONNECT_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The peer has closed the connection.
pub(crate) struct Disconnected;

pub(crate) struct Connection<'a> {
    session: &'a ProcessSession,
    lines: Framed<UnixStream, AnyDelimiterCodec>,
}

impl<'a> Connection<'a> {
    pub fn new(session: &'a ProcessSession, stream: UnixStream) -> Self {
        // Lines are framed as bytes, so that invalid UTF-8 does not close the connection.
        let codec =
            AnyDelimiterCodec::new_with_max_length(b"\n".into(), b"\n".into(), MAX_REQUEST_BYTES);
        Self { session, lines: Framed::new(stream, codec) }
    }

    /// Returns the next well-formed request. It responds to each malformed one with an error.
    pub async fn read_request(&mut self) -> Result<SocketRequest, Disconnected> {
        loop {
            let request = match self.lines.next().await.ok_or(Disconnected)? {
                Ok(line) => parse_request(&line),
                Err(_) => Err(Code::InvalidInput.with_message(format!(
                    "malformed request: the line exceeds the limit of {} MiB",
                    MAX_REQUEST_BYTES >> 20
                ))),
            };
            match request {
                Ok(request) => return Ok(request),
                Err(error) => self.send_response(Err(error)).await?,
            }
        }
    }

    pub async fn send_response(&mut self, result: OperationResult) -> Result<(), Disconnected> {
        let response = match result {
            Ok(value) => SocketResponse::Ok(value),
            Err(error) => SocketResponse::Error(error),
        };
        let response_line = serde_json::to_string(&response).map_err(|_| Disconnected)?;
        self.lines.send(response_line).await.map_err(|_| Disconnected)
    }

    /// Executes `request` and responds to it.
    pub async fn serve_request(&mut self, request: SocketRequest) -> Result<(), Disconnected> {
        let result = tokio::select! {
            result = execute_request(self.session, request) => result,
            // Dropping the request ends any wait in it, so the run counts as busy again.
            disconnected = self.wait_for_disconnect() => return Err(disconnected),
        };
        self.send_response(result).await
    }

    /// Returns when the peer has closed both directions. A peer that has only shut down writing can
    /// still read its response.
    pub async fn wait_for_disconnect(&self) -> Disconnected {
        loop {
            tokio::time::sleep(DISCONNECT_POLL_INTERVAL).await;
            match self.lines.get_ref().ready(Interest::WRITABLE).await {
                Ok(readiness) if !readiness.is_write_closed() => {}
                _ => return Disconnected,
            }
        }
    }
}

/// Whether the attempt has ended with a suspension or a replay mismatch. Its program is about to be
/// killed, and must get no response: an error would execute its error handlers.
pub(crate) fn must_withhold_responses(context: &Context) -> bool {
    context.is_interrupted() && context.is_stopped()
}

async fn execute_request(session: &ProcessSession, request: SocketRequest) -> OperationResult {
    let SocketRequest { operation, expected_run_id, step_name } = request;
    if let Some(step_name) = step_name
        && let Some(operation_name) = operation.get_name_if_forbidden_in_step()
    {
        return Err(create_inside_step_error(operation_name, &step_name));
    }
    if let Operation::Next(next_request) = operation {
        return encode_value(session.request_next_run(next_request).await);
    }
    let context = session.get_context(expected_run_id)?;
    if !must_withhold_responses(&context) {
        // Boxed, so that an idle connection does not hold the memory of this large future.
        let result = Box::pin(Caller::Run(&context).execute_operation(operation)).await;
        if !must_withhold_responses(&context) {
            return result;
        }
    }
    std::future::pending().await
}

fn create_inside_step_error(operation_name: &str, step_name: &str) -> Problem {
    Code::InvalidInput.with_message(format!(
        "{operation_name} is not allowed inside the step `{step_name}`, because a replay does not \
         execute the step again; move it outside the step"
    ))
}
