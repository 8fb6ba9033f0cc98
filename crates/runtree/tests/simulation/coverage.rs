//! Counts the rare events that the seeds have reached. An invariant about an event that never
//! occurs would hold trivially.

use std::collections::BTreeMap;

macro_rules! define_events {
    ($($(#[$attribute:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Event {
            $($(#[$attribute])* $name,)*
        }

        const ALL_EVENTS: &[Event] = &[$(Event::$name),*];
    };
}

define_events! {
    /// A wake condition is met after it was stored, and before the worker has released the run.
    WaitEndedDuringSuspension,
    /// The worker is killed in that same interval.
    WorkerDiedDuringSuspension,
    TimeoutElapsedWhileSuspended,
    /// A commit that would wake a run conflicts with another one that has woken it.
    WakeUpsCoincided,
    SuspendedAtMaxWaiting,
    SuspendedWithPermit,
    SuspendedRunCancelled,
    SuspendedDeadlockVictimWoken,
    StepReplayed,
    StepFailureReplayed,
    StepFailureDiscarded,
    TimeoutReplayed,
    WaitAnyReplayed,
    SignalArrivedBeforeRun,
    SignalDeduplicated,
    SignalFromRunReplayed,
    PushOrQueueReplayed,
    ChildReused,
    ChildRetried,
    RunningChildAttached,
    SucceededRunRetried,
    FlowRetried,
    RetriesCoincided,
    RetryRequiredDecision,
    RetriedFromStart,
    RetriedDuringRetention,
    MismatchMatchedByOrder,
    MismatchStartedNewChild,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage(BTreeMap<Event, u64>);

impl Coverage {
    pub fn count_event(&mut self, event: Event) {
        *self.0.entry(event).or_default() += 1;
    }

    pub fn count_event_if(&mut self, condition: bool, event: Event) {
        if condition {
            self.count_event(event);
        }
    }

    pub fn add_counts(&mut self, other: &Self) {
        for (event, count) in &other.0 {
            *self.0.entry(*event).or_default() += count;
        }
    }

    pub fn list_missing_events(&self) -> Vec<Event> {
        ALL_EVENTS.iter().copied().filter(|event| !self.0.contains_key(event)).collect()
    }
}
