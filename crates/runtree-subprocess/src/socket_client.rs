//! The client of the worker's socket, for a process that runs inside a command activity.

use std::{env, fmt::Display, path::Path, time::Duration};

use futures_util::{SinkExt, StreamExt};
use runtree::{Code, Problem};
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LinesCodec};

use crate::protocol::{
    MAX_REQUEST_BYTES, Operation, OperationResult, STEP_NAME_VARIABLE, SocketResponse,
};

/// How long the error for a lost connection is delayed. If the worker has died, its watchdog kills
/// the program during that time, before an error handler can act on a run that will be recovered.
const CONNECTION_ERROR_DELAY: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct Request<'a> {
    #[serde(flatten)]
    operation: &'a Operation,
    /// The step in which this process executes.
    #[serde(rename = "step", skip_serializing_if = "Option::is_none")]
    step_name: Option<String>,
}

/// Sends `operation` on a new connection to `socket_path`, and returns the response's `ok` value.
pub async fn send_request(
    socket_path: &Path,
    operation: &Operation,
) -> Result<Box<RawValue>, Problem> {
    SocketClient::connect(socket_path).await?.send_request(operation).await
}

pub(crate) struct SocketClient {
    lines: Framed<UnixStream, LinesCodec>,
}

impl SocketClient {
    pub async fn connect(socket_path: &Path) -> Result<Self, Problem> {
        match UnixStream::connect(socket_path).await {
            Ok(stream) => Ok(Self { lines: Framed::new(stream, LinesCodec::new()) }),
            Err(error) => Err(delay_connection_error(error).await),
        }
    }

    pub async fn send_request(&mut self, operation: &Operation) -> OperationResult {
        let request = Request { operation, step_name: env::var(STEP_NAME_VARIABLE).ok() };
        let request_line = serde_json::to_string(&request)
            .map_err(|error| Code::InvalidInput.with_message(error.to_string()))?;
        if request_line.len() > MAX_REQUEST_BYTES {
            return Err(Code::OverLimit.with_message(format!(
                "inside an activity, a request has a limit of {} MiB, got {} bytes",
                MAX_REQUEST_BYTES >> 20,
                request_line.len()
            )));
        }
        match self.exchange_lines(request_line).await {
            Ok(SocketResponse::Ok(value)) => Ok(value),
            Ok(SocketResponse::Error(error)) => Err(error),
            Err(error) => Err(delay_connection_error(error).await),
        }
    }

    async fn exchange_lines(&mut self, request_line: String) -> runtree::Result<SocketResponse> {
        self.lines.send(request_line).await?;
        let response_line = self.lines.next().await.ok_or("the connection was closed")??;
        Ok(serde_json::from_str(&response_line)?)
    }
}

/// The code is not `unreachable`, which a program would take for the timeout of its wait.
async fn delay_connection_error(cause: impl Display) -> Problem {
    let message = format!("the worker did not respond, so this attempt is over: {cause}");
    tokio::time::sleep(CONNECTION_ERROR_DELAY).await;
    Code::Fenced.with_message(message)
}
