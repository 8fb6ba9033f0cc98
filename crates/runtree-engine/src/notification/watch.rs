//! Waiting for runs to end. A watch is registered before its runs are read, so that no change
//! between the two steps is missed.

use std::{collections::hash_map::Entry, sync::Arc, time::Duration};

use runtree_core::{
    Code, Id, Json, Problem, Run, Status,
    schema::RecordKind,
    types::{HashMap, HashSet},
};
use serde::de::DeserializeOwned;

use super::{NotificationHub, Watcher};
use crate::{
    Result,
    reader::{Reader, get_inline_payload},
    retry::retry_indefinitely,
};

/// A stop request older than this cannot be for an attempt that has just started.
const RECENT_STOP_WINDOW: Duration = Duration::from_secs(1);

/// The maximum number of one wait's targets that deadlock detection follows at a time.
pub const OPEN_SAMPLE_SIZE: usize = 32;

/// The inbox items in one read, which is small since an item includes its payload.
const ITEM_PAGE_SIZE: usize = 64;

/// Tracks a list of runs until they end.
pub struct RunWatch {
    hub: Arc<NotificationHub>,
    watcher: Arc<Watcher>,
    ids: Vec<Id>,
    /// The runs that are not known to have ended.
    open_ids: HashSet<Id>,
    ended_runs: HashMap<Id, Arc<Run>>,
    /// The run to report as the cause, among those that ended without success.
    failure_cause: Option<Arc<Run>>,
    /// How many of `ids` have been considered for the watcher's sample, if one is kept.
    sampled_count: Option<u32>,
    early_outputs: Option<Box<EarlyOutputs>>,
    /// The runs that have ended since they were last taken, if those are tracked.
    new_ends: Option<Vec<Arc<Run>>>,
}

/// A run that has ended. Its output is `null` unless it has succeeded.
#[derive(Clone)]
pub struct EndedRun {
    pub run: Arc<Run>,
    pub output: Json,
}

impl EndedRun {
    pub fn decode_output<O: DeserializeOwned>(&self) -> Result<O> {
        self.output.decode().map_err(|error| {
            error.with_context(format_args!(
                "the output of `{}`, run {}",
                self.run.activity, self.run.id
            ))
        })
    }
}

/// The large outputs of runs that have ended, read before retention can delete them.
#[derive(Default)]
struct EarlyOutputs {
    unread_runs: Vec<Arc<Run>>,
    outputs_by_run: HashMap<Id, Json>,
}

impl RunWatch {
    pub fn new(hub: &Arc<NotificationHub>, ids: Vec<Id>) -> Self {
        hub.start_tasks();
        Self::register(hub, ids, Watcher::default())
    }

    /// For a caller that needs the outputs of runs in other trees. It reads each output when its
    /// run ends, since retention may delete it before the last run has ended.
    pub fn with_early_outputs(mut self) -> Self {
        self.early_outputs = (self.open_ids.len() > 1).then(Box::default);
        self
    }

    async fn read_early_outputs(&mut self) -> Result<()> {
        let Some(early_outputs) = &mut self.early_outputs else { return Ok(()) };
        let outputs = retry_indefinitely(|| {
            self.hub.reader.read_payloads(RecordKind::Output, &early_outputs.unread_runs)
        })
        .await?;
        early_outputs
            .outputs_by_run
            .extend(early_outputs.unread_runs.drain(..).map(|run| run.id).zip(outputs));
        Ok(())
    }

    /// Reads the runs, and treats a missing one as ended. Returns those that have ended.
    pub async fn read_existing_runs(&mut self) -> Result<Vec<Id>> {
        let reader = &self.hub.reader;
        let runs = match reader.read_durable_runs(&self.ids).await {
            Err(error) if error.code() == Code::Unreadable => {
                reader.read_intact_runs(&self.ids).await?
            }
            runs => runs?,
        };
        for (index, run) in runs.into_iter().enumerate() {
            match run {
                Some(run) => self.update_run(&run),
                None => {
                    self.open_ids.remove(&self.ids[index]);
                }
            }
        }
        Ok(self.ids.iter().copied().filter(|id| !self.open_ids.contains(id)).collect())
    }

    /// Waits until `attempt` of the run `id` must stop, because the run is being cancelled or the
    /// attempt is no longer current.
    pub async fn wait_for_stop_request(hub: &Arc<NotificationHub>, id: Id, attempt: u32) {
        hub.start_tasks();
        let mut watch =
            Self::register(hub, vec![id], Watcher { attempt: Some(attempt), ..Watcher::default() });
        // Stop requests are rare, so most attempts need no read to check for a missed one.
        if hub.last_stop_request_at.lock().elapsed() < RECENT_STOP_WINDOW {
            hub.schedule_read(&[id]);
        }
        let _ = watch.wait_for_all().await;
    }

    fn register(hub: &Arc<NotificationHub>, ids: Vec<Id>, watcher: Watcher) -> Self {
        let hub = hub.clone();
        let watcher = Arc::new(watcher);
        let open_ids: HashSet<_> = ids.iter().copied().collect();
        let mut watchers_by_run = hub.watchers_by_run.lock();
        for id in &open_ids {
            watchers_by_run
                .entry(*id)
                .or_insert_with(|| Vec::with_capacity(1))
                .push(watcher.clone());
        }
        drop(watchers_by_run);
        Self {
            hub,
            watcher,
            ids,
            open_ids,
            ended_runs: HashMap::default(),
            failure_cause: None,
            sampled_count: None,
            early_outputs: None,
            new_ends: None,
        }
    }

    pub fn get_ids(&self) -> &[Id] {
        &self.ids
    }

    pub fn list_open_ids(&self) -> impl Iterator<Item = Id> {
        self.open_ids.iter().copied()
    }

    /// The handle by which deadlock detection reads this watch's targets, and ends it.
    pub fn share_watcher(&mut self) -> Arc<Watcher> {
        self.sampled_count = Some(0);
        self.update_sample();
        self.watcher.clone()
    }

    fn update_sample(&mut self) {
        let Some(sampled_count) = &mut self.sampled_count else { return };
        let mut sample = self.watcher.open_sample.lock();
        sample.retain(|id| self.open_ids.contains(id));
        let missing_count = OPEN_SAMPLE_SIZE.min(self.open_ids.len()).saturating_sub(sample.len());
        sample.reserve_exact(missing_count);
        let unsampled = self.ids[*sampled_count as usize..].iter().inspect(|_| *sampled_count += 1);
        sample.extend(unsampled.filter(|id| self.open_ids.contains(id)).take(missing_count));
    }

    pub fn list_ended_runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.ended_runs.values()
    }

    pub fn get_ended_run(&self, id: Id) -> Option<&Arc<Run>> {
        self.ended_runs.get(&id)
    }

    /// Begins to collect the runs that [`RunWatch::take_new_ends`] returns.
    pub fn track_new_ends(&mut self) {
        self.new_ends.get_or_insert_default();
    }

    pub fn list_new_ends(&self) -> &[Arc<Run>] {
        self.new_ends.as_deref().unwrap_or_default()
    }

    /// Returns the runs that have ended since the last call.
    pub fn take_new_ends(&mut self) -> Vec<Arc<Run>> {
        self.new_ends.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn is_done(&self) -> bool {
        self.open_ids.is_empty()
    }

    /// Records the state of `run`, which must have been read after the watch was registered.
    pub fn update_run(&mut self, run: &Arc<Run>) {
        if !self.watcher.is_satisfied_by(run) || !self.open_ids.remove(&run.id) {
            return;
        }
        // A failed run takes precedence over a run that was cancelled because of it.
        let has_failed_cause =
            self.failure_cause.as_ref().is_some_and(|cause| cause.status == Status::Failed);
        if run.status != Status::Succeeded && !has_failed_cause {
            self.failure_cause = Some(run.clone());
        }
        if let Some(early_outputs) = &mut self.early_outputs
            && get_inline_payload(RecordKind::Output, run).is_none()
        {
            early_outputs.unread_runs.push(run.clone());
        }
        if let Some(new_ends) = &mut self.new_ends {
            new_ends.push(run.clone());
        }
        self.ended_runs.insert(run.id, run.clone());
    }

    /// Reads the runs, and returns those that have not ended. Fails if an id is unknown.
    pub async fn refresh_runs(&mut self) -> Result<Vec<Arc<Run>>> {
        let runs = read_known_runs(&self.hub.reader, &self.ids).await?;
        Ok(self.update_runs(runs))
    }

    /// Like [`RunWatch::refresh_runs`], but retries for as long as the state store is unreachable.
    pub async fn refresh_runs_indefinitely(&mut self) -> Result<Vec<Arc<Run>>> {
        let runs = retry_indefinitely(|| read_known_runs(&self.hub.reader, &self.ids)).await?;
        Ok(self.update_runs(runs))
    }

    /// Records the states of `runs`. Returns those that have not ended, and adds them to the
    /// process's scope if it has one.
    fn update_runs(&mut self, mut runs: Vec<Arc<Run>>) -> Vec<Arc<Run>> {
        for run in &runs {
            self.update_run(run);
        }
        runs.retain(|run| !run.status.is_final());
        if let Some(scope) = self.hub.scope.get() {
            for run in runs.iter().filter(|run| !scope.contains(run)) {
                scope.add_run(run.id, true);
            }
        }
        runs
    }

    /// Waits for the next updates from the hub, and applies them.
    async fn process_updates(&mut self) -> Result<()> {
        if self
            .early_outputs
            .as_ref()
            .is_some_and(|early_outputs| !early_outputs.unread_runs.is_empty())
        {
            Box::pin(self.read_early_outputs()).await?;
        }
        self.watcher.updated.notified().await;
        if let Some(error) = self.watcher.failure.get() {
            return Err(Problem::clone(error));
        }
        let updates = std::mem::take(&mut *self.watcher.updates.lock());
        for (_, run) in &updates {
            if let Some(run) = run {
                self.update_run(run);
            }
        }
        let missing_ids: Vec<_> = updates
            .into_iter()
            .filter(|(id, run)| run.is_none() && self.open_ids.contains(id))
            .map(|(id, _)| id)
            .collect();
        if !missing_ids.is_empty() {
            let runs =
                Box::pin(retry_indefinitely(|| read_known_runs(&self.hub.reader, &missing_ids)))
                    .await?;
            for run in &runs {
                self.update_run(run);
            }
        }
        self.update_sample();
        Ok(())
    }

    pub async fn wait_for_all(&mut self) -> Result<()> {
        while !self.is_done() {
            self.process_updates().await?;
        }
        Ok(())
    }

    /// Waits until one more run has ended. It never returns if all have ended already.
    pub async fn wait_for_next(&mut self) -> Result<()> {
        let open_count = self.open_ids.len();
        while self.open_ids.len() == open_count {
            self.process_updates().await?;
        }
        Ok(())
    }

    /// Waits until all runs have succeeded, or one has ended without success.
    pub async fn wait_for_all_or_failure(&mut self) -> Result<()> {
        while !self.is_done() && self.failure_cause.is_none() {
            self.process_updates().await?;
        }
        Ok(())
    }

    /// Returns the ended runs, in the order of `ids`.
    pub fn get_ended_runs_in_order(&self) -> Vec<Arc<Run>> {
        self.ids.iter().filter_map(|id| self.ended_runs.get(id).cloned()).collect()
    }

    /// Returns the ended runs with their outputs, in the order of `ids`.
    pub async fn read_outcomes(&self) -> Result<Vec<EndedRun>> {
        let runs = self.get_ended_runs_in_order();
        let get_early_output =
            |run: &Run| self.early_outputs.as_ref()?.outputs_by_run.get(&run.id).cloned();
        let unread_runs =
            Vec::from_iter(runs.iter().filter(|run| get_early_output(run).is_none()).cloned());
        let mut late_outputs =
            retry_indefinitely(|| self.hub.reader.read_payloads(RecordKind::Output, &unread_runs))
                .await?
                .into_iter();
        let add_output = |run: Arc<Run>| {
            let output = get_early_output(&run).or_else(|| late_outputs.next())?;
            Some(EndedRun { run, output })
        };
        Ok(runs.into_iter().filter_map(add_output).collect())
    }

    /// Like [`RunWatch::read_outcomes`], but fails with `CallFailed` if a run did not succeed.
    pub async fn read_call_outputs(&self) -> Result<Vec<EndedRun>> {
        if let Some(run) = &self.failure_cause {
            // The cause comes first, so that it survives truncation of a long chain of calls.
            let error = run.error.as_ref().filter(|_| run.status == Status::Failed);
            let cause = error.map_or_else(|| run.status.to_string(), |error| error.message.clone());
            return Err(Code::CallFailed
                .with_message(format!("{cause} (in `{}`, run {})", run.activity, run.id)));
        }
        self.read_outcomes().await
    }
}

/// Reads the runs with `ids`, omitting those that are still inbox items. Fails with `UnknownRun`
/// for an id that is neither a run nor an item.
async fn read_known_runs(reader: &Reader, ids: &[Id]) -> Result<Vec<Arc<Run>>> {
    let optional_runs = reader.read_durable_runs(ids).await?;
    let missing_runs = ids.iter().zip(&optional_runs).filter(|(_, run)| run.is_none());
    let item_keys: Vec<_> = missing_runs.map(|(id, _)| RecordKind::InboxItem.to_key(*id)).collect();
    let mut runs: Vec<_> = optional_runs.into_iter().flatten().collect();
    for keys in item_keys.chunks(ITEM_PAGE_SIZE) {
        let items = keys.iter().zip(Box::pin(reader.read_raw_records(keys)).await?);
        // A trigger may have converted the item to a run since the first read.
        let ids: Vec<_> = items.filter(|(_, item)| item.is_none()).map(|(key, _)| key.id).collect();
        for (id, run) in ids.iter().zip(Box::pin(reader.read_durable_runs(&ids)).await?) {
            runs.push(run.ok_or_else(|| id.to_not_found_error())?);
        }
    }
    Ok(runs)
}

impl Drop for RunWatch {
    fn drop(&mut self) {
        let mut watchers_by_run = self.hub.watchers_by_run.lock();
        for id in &self.ids {
            if let Entry::Occupied(mut entry) = watchers_by_run.entry(*id) {
                entry.get_mut().retain(|watcher| !Arc::ptr_eq(watcher, &self.watcher));
                if entry.get().is_empty() {
                    entry.remove();
                }
            }
        }
    }
}
