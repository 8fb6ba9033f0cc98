//! A gauge of the work that is waiting to be sent to the broker.

use std::time::Duration;

use tokio::sync::watch;

/// Bounds each backpressure wait, so that a blocked broker slows producers without stopping them.
const MAX_BACKPRESSURE_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct BacklogGauge(watch::Sender<usize>);

impl BacklogGauge {
    pub fn get(&self) -> usize {
        *self.0.borrow()
    }

    pub fn add(&self, amount: usize) {
        self.0.send_modify(|backlog| *backlog += amount);
    }

    pub fn subtract(&self, amount: usize) {
        self.0.send_modify(|backlog| *backlog -= amount);
    }

    pub async fn wait_until_below(&self, threshold: usize) {
        let _ = self.0.subscribe().wait_for(|backlog| *backlog < threshold).await;
    }

    /// Waits until the backlog is below `threshold`, for at most [`MAX_BACKPRESSURE_DELAY`].
    pub async fn wait_for_capacity(&self, threshold: usize) {
        let _ =
            tokio::time::timeout(MAX_BACKPRESSURE_DELAY, self.wait_until_below(threshold)).await;
    }
}
