//! Delays a group commit for closed-loop callers, which submit again as soon as they get a reply.
//!
//! Without a delay they split into two groups, each of which waits for the other's commit. So the
//! next commit lingers briefly for the callers that the previous commit replied to.

use std::time::Duration;

use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{Instant, timeout_at},
};

use crate::linger_backoff::LingerBackoff;

/// A commit does not linger for fewer commands than this, since the gain would be small.
const MIN_GROUP_SIZE: usize = 8;
/// Bounds the latency that lingering adds to a commit.
const MAX_LINGER: Duration = Duration::from_millis(1);

pub(super) struct GroupCommitLinger {
    backoff: LingerBackoff,
    /// The number of commands that the next commit waits for, or 0 if it does not linger.
    expected_count: usize,
    deadline: Instant,
}

impl GroupCommitLinger {
    pub fn new(warm_up_count: Option<u64>) -> Self {
        Self {
            backoff: LingerBackoff::new(warm_up_count),
            expected_count: 0,
            deadline: Instant::now(),
        }
    }

    /// Plans the next linger, after a commit that replied to `closed_loop_count` closed-loop
    /// callers while `queued_count` other commands were waiting.
    pub fn record_commit(
        &mut self,
        closed_loop_count: usize,
        queued_count: usize,
        commit_duration: Duration,
    ) {
        let expected_count = closed_loop_count + queued_count;
        let should_linger = closed_loop_count > 0
            && expected_count >= MIN_GROUP_SIZE
            && self.backoff.should_linger();
        self.expected_count = if should_linger { expected_count } else { 0 };
        // For callers that are slower than a commit, overlapping with one is faster than lingering.
        self.deadline = Instant::now() + MAX_LINGER.min(commit_duration);
    }

    /// Waits for the next command of a batch that has `collected_count` commands. Returns `None` if
    /// no more are expected or the deadline passes.
    pub async fn receive_expected_command<T>(
        &mut self,
        collected_count: usize,
        receiver: &mut UnboundedReceiver<T>,
    ) -> Option<T> {
        if collected_count >= self.expected_count || Instant::now() > self.deadline {
            return None;
        }
        let command = timeout_at(self.deadline, receiver.recv()).await.ok().flatten();
        let timed_out = command.is_none() || Instant::now() > self.deadline;
        if timed_out || collected_count + 1 == self.expected_count {
            self.backoff.record_result(timed_out);
            self.expected_count = 0;
        }
        command
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    /// Simulates a commit that replies to `answered_count` callers, of which `returning_count`
    /// submit again. Returns the size of the next batch, and whether collecting it took any time.
    async fn collect_batch(
        linger: &mut GroupCommitLinger,
        answered_count: usize,
        returning_count: usize,
    ) -> (usize, bool) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let started_at = Instant::now();
        linger.record_commit(answered_count, 0, Duration::from_secs(10));
        let task_sender = sender.clone();
        tokio::spawn(async move { (1..returning_count).try_for_each(|_| task_sender.send(())) });
        let mut collected_count = 1;
        while linger.receive_expected_command(collected_count, &mut receiver).await.is_some() {
            collected_count += 1;
        }
        assert!(started_at.elapsed() <= 2 * MAX_LINGER);
        (collected_count, !started_at.elapsed().is_zero())
    }

    #[tokio::test(start_paused = true)]
    async fn lingers_for_a_large_group_and_backs_off_after_a_timeout() {
        let linger = &mut GroupCommitLinger::new(Some(0));
        assert_eq!(collect_batch(linger, MIN_GROUP_SIZE - 1, 1).await, (1, false));
        assert_eq!(collect_batch(linger, 64, 64).await, (64, false));
        assert_eq!(collect_batch(linger, 64, 60).await, (60, true));
        assert_eq!(collect_batch(linger, 64, 1).await, (1, false));
    }
}
