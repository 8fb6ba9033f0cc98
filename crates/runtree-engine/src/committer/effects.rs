//! Performs the side effects of a commit: messages, replies, spans and wake-ups.

use std::sync::Arc;

use parking_lot::Mutex;
use runtree_core::{Effects, schema::QueueClass};

use super::{publish_delay, shard::ShardCommitter};
use crate::{
    clock::Wakeups, linger_backoff::LingerBackoff, notification::NotificationHub,
    publisher::Publisher, replier::Replier, scope::SharedScope, trace,
};

pub struct EffectRunner {
    pub publisher: Publisher,
    pub replier: Arc<Replier>,
    pub notifications: Arc<NotificationHub>,
    pub wakeups: Arc<Wakeups>,
    pub scope: SharedScope,
    /// See [`EngineConfig::may_lose_commits`](crate::config::EngineConfig::may_lose_commits).
    pub may_lose_commits: bool,
    /// Decides when the message of a single run is delayed.
    pub(crate) publish_delay_backoff: Mutex<LingerBackoff>,
}

impl EffectRunner {
    /// Performs `effects`. `committer` belongs to the commit's shard, and receives the follow-up
    /// commands.
    pub(super) fn run_effects(self: &Arc<Self>, effects: Effects, committer: &ShardCommitter) {
        let is_awaited = !self.notifications.has_no_watchers()
            || effects.changed_runs.iter().any(|run| run.pending_replies.is_some());
        for (queue, message) in effects.messages {
            if self.scope.get().is_some_and(|scope| scope.takes_message(&queue, &message)) {
                continue;
            } else if effects.is_single_run {
                publish_delay::publish_after_delay(self, committer, queue, message);
            } else if queue.class != QueueClass::Roots || is_awaited {
                self.publisher.publish(queue, message);
            } else {
                self.publisher.publish_with_linger(queue, message);
            }
        }
        trace::record_status_spans(effects.status_spans);
        for run in effects.runs_to_reply {
            let committer = committer.clone();
            self.replier.send_replies(run, move |command| committer.enqueue_command(command));
        }
        self.notifications
            .notify_watchers(effects.changed_runs.iter().map(|run| (run.id, Some(run))));
        let wakeups = &self.wakeups;
        for (timer, due_at) in [
            (&wakeups.timers, effects.earliest_timer_at),
            (&wakeups.limiters, effects.earliest_limiter_check_at),
            (&wakeups.deadlock_checks, effects.earliest_deadlock_check_at),
            (&wakeups.deferred_exchanges, effects.earliest_exchange_task_at),
        ] {
            if let Some(due_at) = due_at {
                timer.wake_at(due_at);
            }
        }
    }
}
