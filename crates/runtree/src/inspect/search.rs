//! Searches for runs, using the most selective index that a filter allows.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use runtree_core::{
    self as core, Code, Id, Millis, Problem, Status,
    schema::{CATALOG_SHARD, Counter, Index, Item, compute_activity_tag},
};
use runtree_engine::{
    Result,
    reader::merged_scan::MergedIndexScan,
    retry::retry_with_timeout,
    view::{Run, RunId, to_timestamp},
};
use tokio::time::Instant;

use super::Inspector;

/// The maximum number of per-activity indexes to merge. With more, the index of all runs is
/// scanned.
const MAX_MERGED_INDEXES: usize = 8;
/// How long [`Inspector::search_runs`] keeps scanning, so that a filter with few matches still
/// responds promptly.
const PAGE_TIME_BUDGET: Duration = Duration::from_millis(40);
/// The number of index entries in a batch. It starts small, so that runs with large inputs are read
/// a few at a time, and doubles up to the maximum while less than half this many runs match.
const MIN_BATCH_SIZE: usize = 64;
const MAX_BATCH_SIZE: usize = 1_000;
/// How long before its root a run may appear to have been created, because clocks differ.
const CLOCK_SKEW_TOLERANCE_MS: Millis = 1_000;

/// Selects runs. A run must match every field that is set; the default matches all runs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Matches runs with this status.
    pub status: Option<Status>,
    /// Matches runs of the activity with this name.
    pub activity: Option<String>,
    /// Matches runs with this idempotency key.
    pub key: Option<String>,
    /// Matches runs in the run tree with this root.
    pub root: Option<RunId>,
    /// Matches runs created at or after this time.
    pub since: Option<Timestamp>,
    /// Matches runs created before this time.
    pub until: Option<Timestamp>,
    /// Matches runs that follow this cursor in the list, which is ordered newest first.
    pub cursor: Option<Cursor>,
    /// Replaces an input or output over 512 bytes with `null`, which avoids reading it.
    pub omit_large_payloads: bool,
}

/// A position in the list of runs, for pagination. It converts to and from a string with
/// [`Display`](fmt::Display) and [`FromStr`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    created_at: Timestamp,
    id: Id,
}

impl Cursor {
    /// Returns the position immediately after `run`.
    pub fn from_run(run: &Run) -> Self {
        Self { created_at: run.created_at, id: run.id.to_raw() }
    }

    /// Returns the position immediately before the runs that were created before `time`.
    fn from_time(time: Timestamp) -> Self {
        Self { created_at: time, id: Id::default() }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.created_at, self.id)
    }
}

impl FromStr for Cursor {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((created_at, id)) = text.split_once('_')
            && let Ok(created_at) = created_at.parse()
            && let Ok(id) = id.parse()
        {
            return Ok(Self { created_at, id });
        }
        Err(Code::InvalidInput.with_message("cursor must be the `next` value of a previous page"))
    }
}

/// The result of [`Inspector::search_runs`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The matching runs, newest first.
    pub runs: Vec<Run>,
    /// The value of [`Filter::cursor`] for the next page, or `None` if there are no more matches.
    pub next_cursor: Option<Cursor>,
}

impl Filter {
    /// Returns whether `run` matches the filter. [`Filter::cursor`] is ignored.
    pub fn matches(&self, run: &Run) -> bool {
        let key = run.key.as_deref();
        self.matches_fields(run.status, &run.activity, key, run.root.to_raw(), run.created_at)
    }

    fn matches_fields(
        &self,
        status: Status,
        activity: &str,
        key: Option<&str>,
        root_id: Id,
        created_at: Timestamp,
    ) -> bool {
        self.status.is_none_or(|expected| expected == status)
            && self.activity.as_deref().is_none_or(|expected| expected == activity)
            && self.key.as_deref().is_none_or(|expected| Some(expected) == key)
            && self.root.is_none_or(|expected| expected.to_raw() == root_id)
            && self.since.is_none_or(|since| created_at >= since)
            && self.until.is_none_or(|until| created_at < until)
    }

    /// Like [`Filter::matches`] for a stored record, and also applies [`Filter::cursor`].
    fn matches_record(&self, run: &core::Run) -> bool {
        let created_at = to_timestamp(run.created_at);
        let key = run.key.as_ref().map(|key| &*key.text);
        self.matches_fields(run.status, &run.activity, key, run.get_root_id(), created_at)
            && self
                .cursor
                .is_none_or(|cursor| (created_at, run.id) < (cursor.created_at, cursor.id))
    }
}

fn to_millis(time: Timestamp) -> Millis {
    time.as_millisecond().max(0) as Millis
}

/// A scan for the runs that match a filter, newest first.
struct Search {
    inspector: Inspector,
    filter: Filter,
    scan: MergedIndexScan,
    batch_size: usize,
    /// The last creation time that was read. It is `None` before the first read and at the end.
    last_scanned_at: Option<Millis>,
    /// The number of unfinished runs with the filter's status and activity, if it is known.
    expected_count: Option<usize>,
}

impl Search {
    async fn start(inspector: Inspector, filter: Filter) -> Result<Self> {
        let status_index = filter.status.and_then(Index::for_status);
        let mut activities = filter.activity.clone().map(|name| vec![name]);
        let mut expected_count = None;
        if let Some(status) = filter.status
            && status_index.is_none()
        {
            let (names, run_count) =
                inspector.find_activities_with_status(status, filter.activity.as_deref()).await?;
            activities = Some(names);
            if !status.is_final() {
                expected_count = Some(run_count);
            }
        }
        let (index, prefixes) = match (status_index, activities) {
            (Some(index), _) => (index, vec![Vec::new()]),
            (None, Some(names)) if names.len() <= MAX_MERGED_INDEXES => (
                Index::CreatedByActivity,
                names.iter().map(|name| compute_activity_tag(name).into()).collect(),
            ),
            (None, _) => (Index::Created, vec![Vec::new()]),
        };

        let mut earliest = filter.since.map_or(0, to_millis);
        if let Some(root_id) = filter.root {
            let root = inspector.engine.reader.read_run(root_id.to_raw()).await?;
            earliest = earliest.max(root.created_at.saturating_sub(CLOCK_SKEW_TOLERANCE_MS));
        }
        let cursor_time = filter.cursor.map_or(Timestamp::MAX, |cursor| cursor.created_at);
        let latest = to_millis(cursor_time.min(filter.until.unwrap_or(Timestamp::MAX)));
        let scan = MergedIndexScan::new(index, &prefixes, earliest..=latest, true);
        Ok(Self {
            inspector,
            filter,
            scan,
            batch_size: MIN_BATCH_SIZE,
            last_scanned_at: None,
            expected_count,
        })
    }

    /// Returns the matches in the next batch of index entries, or `None` at the end of the index.
    async fn read_next_batch(&mut self) -> Result<Option<Vec<Arc<core::Run>>>> {
        let reader = &self.inspector.engine.reader;
        let mut ids = Vec::new();
        while ids.len() < self.batch_size {
            self.last_scanned_at = self.scan.read_next_time_group(reader, &mut ids).await?;
            if self.last_scanned_at.is_none() {
                break;
            }
        }
        let is_exhausted = ids.is_empty();
        if let Some(root_id) = self.filter.root {
            // All runs of a run tree are in one shard.
            ids.retain(|id| id.shard() == root_id.to_raw().shard());
        }
        let mut runs = reader.read_existing_runs(&ids).await?;
        runs.retain(|run| self.filter.matches_record(run));
        self.batch_size = if runs.len() < MIN_BATCH_SIZE / 2 {
            (self.batch_size * 2).min(MAX_BATCH_SIZE)
        } else {
            MIN_BATCH_SIZE
        };
        Ok(if is_exhausted { None } else { Some(runs) })
    }
}

impl Inspector {
    /// Streams the retained runs that match `filter`, newest first. The stream reads lazily.
    pub(crate) fn list_runs(&self, filter: Filter) -> stream::BoxStream<'static, Result<Run>> {
        let stream_batches = |search| {
            stream::try_unfold(search, async |mut search: Search| {
                let Some(runs) = search.read_next_batch().await? else { return Ok(None) };
                let reader = &search.inspector.engine.reader;
                let views =
                    reader.read_retained_run_views(runs, search.filter.omit_large_payloads).await?;
                Ok::<_, Problem>(Some((stream::iter(views.into_iter().map(Ok)), search)))
            })
        };
        stream::once(Search::start(self.clone(), filter))
            .map_ok(stream_batches)
            .try_flatten()
            .try_flatten()
            .boxed()
    }

    /// Returns up to `limit` of the runs that [`Client::list`](crate::Client::list) would stream.
    ///
    /// The scan stops after about 40 ms, so a page may be short or empty and still have a
    /// [`next`](Page::next) cursor. If `filter` has a key, the first page starts with all root runs
    /// that have that key, even if they exceed `limit`.
    pub async fn search_runs(&self, filter: Filter, limit: usize) -> Result<Page> {
        let started_at = Instant::now();
        let omit_large_payloads = filter.omit_large_payloads;
        let limit = limit.max(1);
        let keyed_roots = self.find_keyed_roots(&filter).await?;
        let mut runs = if filter.cursor.is_none() { keyed_roots.clone() } else { Vec::new() };
        // The cursor must come from a scanned run, so a full page includes at least one.
        let full_page_length = limit.max(keyed_roots.len() + 1);
        let mut search = Search::start(self.clone(), filter).await?;
        let mut next = None;
        while next.is_none()
            && search.expected_count.is_none_or(|expected_count| runs.len() < expected_count)
            && let Some(mut batch) = search.read_next_batch().await?
        {
            batch.retain(|run| keyed_roots.iter().all(|root| root.id != run.id));
            runs.extend(batch);
            if runs.len() > limit
                && let Some(last_run) = runs.get(full_page_length - 1)
            {
                next =
                    Some(Cursor { created_at: to_timestamp(last_run.created_at), id: last_run.id });
                runs.truncate(full_page_length);
            } else if started_at.elapsed() > PAGE_TIME_BUDGET
                && search.expected_count != Some(runs.len())
            {
                let position =
                    search.last_scanned_at.map(|time| Cursor::from_time(to_timestamp(time)));
                // The scan continues until the cursor has advanced, or pagination would never end.
                if position != search.filter.cursor {
                    next = position;
                }
            }
        }
        let runs = self.engine.reader.read_retained_run_views(runs, omit_large_payloads).await?;
        Ok(Page { runs, next_cursor: next })
    }

    /// Uses the counters to find the activities that have runs with `status`, restricted to
    /// `activity` if it is given. Returns their sorted names and the total number of those runs.
    async fn find_activities_with_status(
        &self,
        status: Status,
        activity: Option<&str>,
    ) -> Result<(Vec<String>, usize)> {
        let mut names = Vec::new();
        let mut run_count = 0;
        for (field, value) in retry_with_timeout(|| self.engine.store.read_counters()).await? {
            if let Some((counter, name)) = Counter::decode(&field)
                && value > 0
                && counter.get_status() == Some(status)
                && activity.is_none_or(|expected| expected == name)
            {
                names.push(name.to_owned());
                run_count += value as usize;
            }
        }
        names.sort_unstable();
        names.dedup();
        Ok((names, run_count))
    }

    /// Returns the root runs that have the filter's key. Their ids are derived from the key, so no
    /// scan is needed.
    async fn find_keyed_roots(&self, filter: &Filter) -> Result<Vec<Arc<core::Run>>> {
        let Some(key) = &filter.key else { return Ok(Vec::new()) };
        let mut ids = Vec::new();
        for activity in self.catalog.list_activities().await? {
            let id = Id::from_name_parts(&[&self.catalog.get_first_name(&activity).await?, key]);
            ids.extend([id, id.with_shard(CATALOG_SHARD)]);
        }
        for inbox_name in self.catalog.read_routing_table().await?.inboxes.keys() {
            ids.push(Item::derive_id(inbox_name, key));
        }
        ids.sort_unstable();
        ids.dedup();
        let mut runs = self.engine.reader.read_existing_runs(&ids).await?;
        // Later pages need all of them, to exclude those that the first page has listed.
        if filter.cursor.is_none() {
            runs.retain(|run| filter.matches_record(run));
        }
        Ok(runs)
    }
}
