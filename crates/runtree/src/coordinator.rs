//! Runs the background tasks in a process that has no worker.

use std::time::Duration;

use runtree_core::Problem;

use crate::client::Client;

/// How long [`Coordinator::stop`] waits for messages to be acknowledged.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the background tasks: AMQP ingress, triggers, timers, limiter admission, recovery of lost
/// workers' runs, redelivery of lost messages, deferred exchanges and retention.
///
/// Every worker runs these tasks too, unless it was built with
/// [`Worker::no_coordinator`](crate::Worker::no_coordinator). Dropping the coordinator stops the
/// tasks and loses no data, but can duplicate a run: see [`Coordinator::stop`].
#[must_use = "the background tasks stop when this is dropped"]
pub struct Coordinator(runtree_engine::coordinator::Coordinator);

impl Coordinator {
    /// Starts the background tasks.
    ///
    /// # Errors
    /// Fails if the broker denies the user access.
    pub async fn spawn(client: &Client) -> Result<Self, Problem> {
        runtree_engine::coordinator::Coordinator::spawn(client.get_services()).await.map(Self)
    }

    /// Stops the background tasks within 5 s.
    ///
    /// It first acknowledges the ingress messages for which it has created runs, because a
    /// redelivered message without an idempotency key would create a second run.
    pub async fn stop(mut self) {
        self.0.stop_ingress(STOP_TIMEOUT).await;
    }
}
