//! Retries for operations on an unreachable server.

use std::time::Duration;

use runtree_core::Code;

use crate::{Result, config::STORE_TIMEOUT};

/// Short, so that a dropped connection adds little latency.
const INITIAL_DELAY: Duration = Duration::from_millis(25);
/// Bounds the time that it takes to notice a server's recovery.
const MAX_DELAY: Duration = Duration::from_millis(500);
/// Bounds the delay that an unresponsive server adds to [`check_permanent_error`].
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long [`check_permanent_error`] retries while the server is unreachable.
const CHECK_RETRY_PERIOD: Duration = Duration::from_millis(300);

/// Exponential back-off with equal jitter: each sleep lasts from half to all of the current delay.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self::new()
    }
}

impl Backoff {
    pub fn new() -> Self {
        Self(INITIAL_DELAY)
    }

    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.0.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        self.0 = (self.0 * 2).min(MAX_DELAY);
    }
}

/// Retries `operation` while it fails with `Unreachable`, until `timeout` has elapsed.
async fn retry_while_unreachable<T, F: Future<Output = Result<T>>>(
    timeout: Duration,
    mut operation: impl FnMut() -> F,
) -> Result<T> {
    let started_at = tokio::time::Instant::now();
    let mut backoff = Backoff::new();
    loop {
        match operation().await {
            Err(error) if error.code() == Code::Unreachable && started_at.elapsed() < timeout => {
                backoff.sleep().await;
            }
            result => return result,
        }
    }
}

/// Retries a read while its server is unreachable, for up to [`STORE_TIMEOUT`].
pub async fn retry_with_timeout<T, F: Future<Output = Result<T>>>(
    operation: impl FnMut() -> F,
) -> Result<T> {
    retry_while_unreachable(STORE_TIMEOUT, operation).await
}

/// Retries a read for as long as its server is unreachable. Attempts read this way, so that an
/// outage does not fail them.
pub async fn retry_indefinitely<T, F: Future<Output = Result<T>>>(
    operation: impl FnMut() -> F,
) -> Result<T> {
    retry_while_unreachable(Duration::MAX, operation).await
}

/// Returns the error of `operation` only if it is permanent. Transient errors and timeouts are
/// ignored.
///
/// A transient error can hide a permanent one: a server that rejects a TLS client may reset the
/// connection before the client has read the alert. `operation` is therefore repeated for
/// [`CHECK_RETRY_PERIOD`] while its server is unreachable.
pub async fn check_permanent_error<F: Future<Output = Result<()>>>(
    operation: impl FnMut() -> F,
) -> Result<()> {
    let retries = retry_while_unreachable(CHECK_RETRY_PERIOD, operation);
    match tokio::time::timeout(CHECK_TIMEOUT, retries).await {
        Ok(Err(error)) if !error.is_transient() => Err(error),
        _ => Ok(()),
    }
}
