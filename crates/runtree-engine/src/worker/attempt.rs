//! The in-memory state of an attempt, and the updates that it sends to the state store.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use runtree_core::{
    Definition, Millis, Progress, Run, Trace,
    lifecycle::{AttemptUpdate, LogAction, LogBuffer, UpdateAttempt},
    to_millis,
};
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};

use super::{
    children::ChildTracker, journal::RecordedOperations, operation::Interruption, session::Session,
    shared::WorkerShared, wait_state::Waits,
};
use crate::engine::Engine;

/// Progress is committed at most once per interval, and when the attempt ends.
const PROGRESS_FLUSH_INTERVAL: Duration = Duration::from_millis(100);
/// The interval for the tail of a long log. It is longer because the whole tail is written each
/// time.
const LOG_TAIL_FLUSH_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct AttemptState {
    /// Held while the attempt is not in a wait.
    pub slot: Option<OwnedSemaphorePermit>,
    pub waits: Waits,
    /// Whether the activity's code may have started.
    pub has_started: bool,
    pub is_over: bool,
    pub interruption: Option<Box<Interruption>>,
    /// `interruption` was set, and has become the outcome.
    pub was_interrupted: bool,
    /// The number of steps whose function is executing, or whose result is being recorded.
    pub step_count: u32,
    log: LogBuffer,
    /// The latest progress, if it has not been sent yet.
    progress: Option<Progress>,
    /// Closes when a blocking activity's thread has returned, or an instance's cleanup hook has.
    background_work: Option<oneshot::Receiver<()>>,
}

impl AttemptState {
    /// Whether the attempt has ended or is interrupted, so that no operation may begin.
    pub fn is_ending(&self) -> bool {
        self.is_over || self.interruption.is_some()
    }
}

pub struct Attempt {
    pub(super) session: Arc<Session>,
    /// The run's record at the time of the claim.
    pub run: Arc<Run>,
    pub(super) children: Mutex<ChildTracker>,
    pub(super) recorded_operations: OnceLock<Box<RecordedOperations>>,
    /// The time from which `timeout` is measured. A suspension does not reset it.
    pub(super) timeout_started_at: Millis,
    /// The context of the attempt's span, if tracing is enabled in this worker.
    pub(super) span: OnceLock<Box<Trace>>,
    pub(super) state: Mutex<AttemptState>,
    /// Notified when the attempt ends or must be interrupted and, if its run has a limit, when its waits or its permit
    /// change.
    pub(super) changed: Notify,
    /// Notified when the attempt ends. Every wait listens to it, and so must not be woken by `changed`.
    pub(super) ended: Notify,
}

impl Attempt {
    pub(super) fn new(
        session: Arc<Session>,
        run: Arc<Run>,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Self {
        let state = Mutex::new(AttemptState {
            slot,
            waits: Waits::default(),
            has_started: false,
            is_over: false,
            interruption: None,
            was_interrupted: false,
            step_count: 0,
            log: LogBuffer::new(&run),
            progress: None,
            background_work: None,
        });
        let timeout_started_at = match run.metadata().continuation {
            Some(continuation) => continuation.timeout_started_at,
            None => session.engine().clock.now(),
        };
        Self {
            session,
            run,
            recorded_operations: OnceLock::new(),
            timeout_started_at,
            children: Mutex::default(),
            span: OnceLock::new(),
            state,
            changed: Notify::new(),
            ended: Notify::new(),
        }
    }

    pub fn engine(&self) -> &Engine {
        self.session.engine()
    }

    pub fn get_worker(&self) -> &Arc<WorkerShared> {
        &self.session.worker
    }

    /// Returns the definition of the run's activity. A flow is routed through the queue of its item
    /// activity, whose settings do not apply to it.
    pub(super) fn get_definition(&self) -> Option<&Definition> {
        if self.run.is_built_in() {
            return None;
        }
        self.session
            .worker
            .registrations
            .get(&self.run.activity)
            .map(|registration| &registration.definition)
    }

    pub(super) fn get_timeout(&self) -> Option<Duration> {
        self.run.timeout_ms.map(Duration::from_millis).or_else(|| self.get_definition()?.timeout)
    }

    pub(super) fn get_timeout_deadline(&self) -> Option<Millis> {
        self.get_timeout().map(|timeout| self.timeout_started_at + to_millis(timeout))
    }

    /// Returns the parent span for the attempt's work, if its run is traced.
    pub fn get_trace(&self) -> Option<Trace> {
        self.span.get().or(self.run.trace.as_ref()).map(|trace| Trace::clone(trace))
    }

    /// Whether the run holds a permit of a concurrency limit.
    pub fn has_limit(&self) -> bool {
        self.run.get_limit_key().is_some()
    }

    pub fn is_over(&self) -> bool {
        self.state.lock().is_over
    }

    pub fn is_interrupted(&self) -> bool {
        let state = self.state.lock();
        state.interruption.is_some() || state.was_interrupted
    }

    /// Returns once `condition` holds. It is checked whenever `changed` is notified.
    pub(super) async fn wait_until(&self, mut condition: impl FnMut(&mut AttemptState) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(&mut self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Marks the attempt as ended. Returns its slot, and a receiver for its background work if it
    /// has any.
    pub(super) fn close(&self) -> (Option<OwnedSemaphorePermit>, Option<oneshot::Receiver<()>>) {
        let mut state = self.state.lock();
        self.flush_updates(&mut state);
        state.is_over = true;
        self.ended.notify_waiters();
        self.changed.notify_waiters();
        (state.slot.take(), state.background_work.take())
    }

    /// Registers work that may outlive the attempt's future. The work must drop the returned sender
    /// when it finishes.
    pub fn register_background_work(&self) -> oneshot::Sender<()> {
        let (sender, receiver) = oneshot::channel();
        self.state.lock().background_work = Some(receiver);
        sender
    }

    /// Enqueues `update` for the run's record, without waiting for the commit.
    pub fn send_update(&self, update: AttemptUpdate) {
        let command = UpdateAttempt { run_id: self.run.id, attempt: self.run.attempt, update };
        self.engine().committer.enqueue_command(self.run.id.shard(), command);
    }

    /// Appends a log line. Lines are accepted until the attempt's outcome is committed, which
    /// includes those of the `term` hook.
    pub fn append_log(self: &Arc<Self>, text: String) {
        let mut state = self.state.lock();
        match state.log.push(text, self.engine().clock.now()) {
            LogAction::Append(text) => self.send_update(AttemptUpdate::Log(text)),
            LogAction::ScheduleFlush => {
                self.schedule_flush(LOG_TAIL_FLUSH_INTERVAL, Self::flush_log_tail)
            }
            LogAction::None => {}
        }
    }

    pub fn set_progress(self: &Arc<Self>, progress: Progress) {
        if self.state.lock().progress.replace(progress).is_none() {
            self.schedule_flush(PROGRESS_FLUSH_INTERVAL, Self::flush_progress);
        }
    }

    fn schedule_flush(self: &Arc<Self>, delay: Duration, flush: fn(&Self, &mut AttemptState)) {
        let attempt = self.clone();
        self.session.worker.runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            flush(&attempt, &mut attempt.state.lock());
        });
    }

    pub(super) fn flush_updates(&self, state: &mut AttemptState) {
        self.flush_progress(state);
        self.flush_log_tail(state);
    }

    fn flush_progress(&self, state: &mut AttemptState) {
        if let Some(progress) = state.progress.take() {
            self.send_update(AttemptUpdate::Progress(progress));
        }
    }

    fn flush_log_tail(&self, state: &mut AttemptState) {
        if let Some(lines) = state.log.take_tail() {
            self.send_update(AttemptUpdate::LogTail(lines));
        }
    }
}
