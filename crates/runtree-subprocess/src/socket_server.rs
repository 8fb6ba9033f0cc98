//! The private Unix socket on which the worker serves the requests of one subprocess.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::net::{UnixListener, UnixStream};

use crate::{
    connection::{Connection, Disconnected},
    protocol::Operation,
    session::ProcessSession,
    step_server::serve_step,
};

/// A listening socket. Dropping it removes the socket file.
pub(crate) struct SocketServer {
    listener: UnixListener,
    path: PathBuf,
}

impl SocketServer {
    pub fn bind(path: PathBuf) -> Result<Self, String> {
        let listener = UnixListener::bind(&path)
            .map_err(|error| format!("cannot listen on {}: {error}", path.display()))?;
        Ok(Self { listener, path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Serves any number of concurrent connections. It returns only if `accept` fails.
    pub async fn serve_connections(&self, session: &ProcessSession) -> io::Error {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accept_result = self.listener.accept() => match accept_result {
                    Ok((stream, _)) => connections.push(handle_connection(session, stream)),
                    Err(error) => return error,
                },
                Some(Err(Disconnected)) = connections.next() => {}
            }
        }
    }
}

impl Drop for SocketServer {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

async fn handle_connection(
    session: &ProcessSession,
    stream: UnixStream,
) -> Result<Infallible, Disconnected> {
    let mut connection = Connection::new(session, stream);
    loop {
        let request = connection.read_request().await?;
        match &request.operation {
            Operation::BeginStep(step) if request.step_name.is_none() => {
                match session.get_context(request.expected_run_id) {
                    Ok(context) => {
                        Box::pin(serve_step(&mut connection, &context, &step.name)).await?
                    }
                    Err(error) => connection.send_response(Err(error)).await?,
                }
            }
            _ => connection.serve_request(request).await?,
        }
    }
}
