//! Errors and timeouts that name a Redis or RabbitMQ server.

use std::{fmt::Display, sync::Arc, time::Duration};

use runtree_core::{Code, Problem};

use crate::Result;

/// Bounds the TCP, TLS and protocol handshakes with one host.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// Identifies a server in error messages.
#[derive(Clone)]
pub(crate) struct Server {
    display_name: Arc<str>,
}

impl Server {
    /// `display_name` must not contain the password.
    pub fn new(display_name: String) -> Self {
        Self { display_name: display_name.into() }
    }

    /// The message is the server's name followed by `description`, such as "cannot be reached".
    pub fn build_error(&self, code: Code, description: impl Display) -> Problem {
        code.with_message(format!("{} {description}", self.display_name))
    }

    /// Fails with [`Code::Unreachable`] if `call` takes longer than `timeout`.
    pub async fn run_with_timeout<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::time::timeout(timeout, call).await.unwrap_or_else(|_| {
            let description = format_args!("did not respond within {timeout:?}");
            Err(self.build_error(Code::Unreachable, description))
        })
    }
}
