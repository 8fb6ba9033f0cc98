//! Polling and timeouts, which turn a hang into a test failure.

use std::time::{Duration, Instant};

/// Far longer than any scenario takes, even on a loaded machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(150);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Polls `condition` until it returns true.
///
/// Panics with `description` after half of [`TEST_TIMEOUT`], so that this more specific failure
/// normally precedes the timeout of the whole test.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    let timeout = TEST_TIMEOUT / 2;
    while !condition().await {
        assert!(
            started_at.elapsed() < timeout,
            "timed out after {timeout:?} waiting until {description}"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Runs `test`, and panics if it takes longer than [`TEST_TIMEOUT`].
pub async fn run_with_timeout(test: impl Future<Output = ()>) {
    let result = tokio::time::timeout(TEST_TIMEOUT, Box::pin(test)).await;
    assert!(result.is_ok(), "the test timed out after {TEST_TIMEOUT:?}");
}
