//! Lazy connection and reconnection.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::Instant};

use crate::Result;

/// How long a connection error is cached, so that the callers that waited for a failed attempt
/// share its error and do not each make another attempt.
const ERROR_CACHE_TTL: Duration = Duration::from_millis(100);
/// A younger connection is not discarded, so that an error which reconnecting does not fix cannot
/// keep all callers waiting for new connections.
const MIN_DISCARD_AGE: Duration = Duration::from_secs(1);

/// A connection or channel that is opened on first use, and reopened when it is no longer alive.
pub(crate) struct Reconnecting<T> {
    last_attempt: Mutex<Option<ConnectAttempt<T>>>,
}

struct ConnectAttempt<T> {
    finished_at: Instant,
    result: Result<Arc<T>>,
}

impl<T> Default for Reconnecting<T> {
    fn default() -> Self {
        Self { last_attempt: Mutex::new(None) }
    }
}

impl<T> Reconnecting<T> {
    /// Returns the current connection if `is_alive` accepts it, and otherwise calls `connect`.
    pub async fn get_or_connect<F: Future<Output = Result<T>>>(
        &self,
        is_alive: impl FnOnce(&T) -> bool,
        connect: impl FnOnce() -> F,
    ) -> Result<Arc<T>> {
        let mut last_attempt = self.last_attempt.lock().await;
        if let Some(attempt) = &*last_attempt {
            let is_reusable = match &attempt.result {
                Ok(connection) => is_alive(connection),
                Err(_) => attempt.finished_at.elapsed() < ERROR_CACHE_TTL,
            };
            if is_reusable {
                return attempt.result.clone();
            }
        }
        // Boxed so that the large connect future does not add to the size of every caller's future.
        let result = Box::pin(connect()).await.map(Arc::new);
        *last_attempt =
            Some(ConnectAttempt { finished_at: Instant::now(), result: result.clone() });
        result
    }

    /// Makes the next caller reconnect, if `connection` is still the current one and is at least
    /// [`MIN_DISCARD_AGE`] old.
    pub async fn discard(&self, connection: &Arc<T>) {
        let mut last_attempt = self.last_attempt.lock().await;
        last_attempt.take_if(|attempt| {
            attempt.finished_at.elapsed() >= MIN_DISCARD_AGE
                && attempt.result.as_ref().is_ok_and(|current| Arc::ptr_eq(current, connection))
        });
    }

    /// Removes the current connection. Returns `None` if there is none, or if it is locked.
    pub fn take(&self) -> Option<Arc<T>> {
        let attempt = self.last_attempt.try_lock().ok()?.take()?;
        attempt.result.ok()
    }
}
