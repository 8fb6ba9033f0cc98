//! Rate-limited logging of a task's errors.

use std::time::Duration;

use parking_lot::Mutex;

use crate::Result;

/// The minimum interval between warnings, so that an outage does not flood the log.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Logs consecutive errors at most once in `LOG_INTERVAL`, and logs the recovery that follows them.
#[derive(Default)]
pub struct ErrorLogThrottle(Mutex<Option<tokio::time::Instant>>);

impl ErrorLogThrottle {
    pub fn log_result<T>(&self, task_name: &str, result: &Result<T>) {
        let mut last_logged_at = self.0.lock();
        match result {
            Ok(_) if last_logged_at.take().is_some() => tracing::info!("{task_name} has recovered"),
            Err(error)
                if last_logged_at.is_none_or(|logged_at| logged_at.elapsed() >= LOG_INTERVAL) =>
            {
                *last_logged_at = Some(tokio::time::Instant::now());
                tracing::warn!("{task_name} failed and will be retried: {error}");
            }
            _ => {}
        }
    }
}
