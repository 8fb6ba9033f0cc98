//! The timeline of a run and its nearest relatives, limited to a size that can be displayed.

use std::{slice, sync::Arc};

use futures_util::future::try_join_all;
use jiff::Timestamp;
use runtree_core::{
    self as core, ChildKind, ChildList, ChildRef, Id, Millis, Status,
    schema::{ChildOrigin, RecordKind},
    types::HashMap,
};
use runtree_engine::{
    Result,
    view::{Run, RunId, to_timestamp},
};

use super::Inspector;

/// The row budget of a timeline. With the two depth limits, it bounds the number of reads.
const MAX_ROWS: usize = 120;
/// The maximum number of ancestors above the requested run.
const MAX_ANCESTORS: usize = 6;
/// The maximum number of levels below the requested run, and below each of its ancestors.
const MAX_DESCENDANT_DEPTH: usize = 12;

type ChildrenByParent = HashMap<Id, Vec<Child>>;

/// A run, as its parent in the timeline lists it.
struct Child {
    run: Arc<core::Run>,
    is_reused: bool,
}

/// The state of a run during an interval of a [`Timeline`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Deferred until its parent ends.
    Deferred,
    /// In a delay, or in the back-off between attempts.
    Scheduled,
    /// Ready, but not yet started.
    Pending,
    /// Executing.
    Running,
    /// Waiting for other runs, a signal or a deadline, in a worker or suspended.
    Waiting,
}

/// One run in a [`Timeline`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimelineRow {
    /// The run. An input or output over 512 bytes is replaced with `null`.
    pub run: Run,
    /// The run's depth in the run tree, relative to the first row.
    pub depth: usize,
    /// The phase, start and end of each interval. The intervals of waits and retries overlap the
    /// [`Phase::Running`] interval.
    pub intervals: Vec<(Phase, Timestamp, Timestamp)>,
    /// The total number of children, and the number of them that are in the timeline.
    pub child_counts: (usize, usize),
    /// How many times a worker was lost while executing the run.
    pub worker_loss_count: u32,
    /// Whether an earlier run created this one, and its parent in the timeline, a retry, reuses it.
    pub is_reused: bool,
}

/// The result of [`Inspector::get_timeline`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timeline {
    /// The rows in depth-first order: each run follows its parent.
    pub rows: Vec<TimelineRow>,
    /// The number of pages of children that the requested run has.
    pub page_count: u32,
}

fn is_queued_child(run: &core::Run) -> bool {
    run.parent.is_some_and(|parent_ref| parent_ref.child_kind == ChildKind::Queue)
}

/// Reconstructs the intervals of `run` from its timestamps. An open interval ends at `now`.
fn build_intervals(
    run: &core::Run,
    parent: Option<&core::Run>,
    now: Millis,
) -> Vec<(Phase, Timestamp, Timestamp)> {
    let ended_at = run.ended_at.unwrap_or(now);
    let started_at = run.started_at.unwrap_or(ended_at);
    let released_at = if !is_queued_child(run) || run.retry_of.is_some() {
        run.created_at
    } else if let Some(parent_ended_at) = parent.and_then(|parent| parent.ended_at)
        && run.status != Status::Deferred
    {
        parent_ended_at.max(run.created_at).min(started_at)
    } else {
        started_at
    };
    let ready_at = (released_at + run.delay_ms).min(started_at);

    let mut intervals = Vec::new();
    let mut add_interval =
        |phase, start, end| intervals.push((phase, to_timestamp(start), to_timestamp(end)));
    for (phase, start, end) in [
        (Phase::Deferred, run.created_at, released_at),
        (Phase::Scheduled, released_at, ready_at),
        (Phase::Pending, ready_at, started_at),
    ] {
        if start < end {
            add_interval(phase, start, end);
        }
    }
    if run.started_at.is_some() {
        add_interval(Phase::Running, started_at, ended_at.max(started_at));
    }
    // Only a failure is followed by a back-off.
    let phase_between_attempts =
        if run.failure_count > 0 { Phase::Scheduled } else { Phase::Pending };
    for idle in run.idle_intervals.iter().flat_map(|idle_intervals| &idle_intervals.intervals) {
        let phase = if idle.is_wait { Phase::Waiting } else { phase_between_attempts };
        add_interval(phase, idle.started_at, idle.ended_at.unwrap_or(ended_at));
    }
    intervals
}

impl Inspector {
    /// Returns the timeline of the run `id` with its nearest ancestors and descendants.
    ///
    /// `page_index` selects a page of the run's own children, starting at 0. Other runs show their
    /// first page. The cost is independent of the size of the run tree.
    pub async fn get_timeline<O>(&self, id: RunId<O>, page_index: u32) -> Result<Timeline> {
        let run = self.engine.reader.read_run(id.to_raw()).await?;
        let page_count = run.children.count().div_ceil(ChildList::PAGE_SIZE);
        let page_index = page_index.min(page_count.saturating_sub(1));
        let lineage = self.read_lineage(run).await?;
        let children_by_parent = self.read_descendants(&lineage, page_index).await?;
        let top_run = lineage[lineage.len() - 1].clone();
        let rows = self.build_rows(top_run, children_by_parent).await?;
        Ok(Timeline { rows, page_count })
    }

    /// Returns `run` followed by up to [`MAX_ANCESTORS`] ancestors, nearest first.
    async fn read_lineage(&self, run: Arc<core::Run>) -> Result<Vec<Arc<core::Run>>> {
        let mut lineage = vec![run];
        while lineage.len() <= MAX_ANCESTORS
            && let Some(parent_ref) = lineage[lineage.len() - 1].parent
            && let Some(parent) =
                self.engine.reader.read_existing_runs(&[parent_ref.id]).await?.pop()
        {
            lineage.push(parent);
        }
        Ok(lineage)
    }

    /// Reads the descendants of each run in `lineage` breadth-first, while they fit in
    /// [`MAX_ROWS`]. The requested run is first in `lineage`, so its descendants have priority.
    async fn read_descendants(
        &self,
        lineage: &[Arc<core::Run>],
        page_index: u32,
    ) -> Result<ChildrenByParent> {
        let requested_id = lineage[0].id;
        let mut children_by_parent = ChildrenByParent::default();
        let mut row_count = lineage.len();
        for subtree_root in lineage {
            let mut level = vec![subtree_root.clone()];
            for _ in 0..MAX_DESCENDANT_DEPTH {
                let mut parents = Vec::new();
                for run in level {
                    let child_count = run.children.count().min(ChildList::PAGE_SIZE) as usize;
                    if child_count > 0
                        && row_count + child_count <= MAX_ROWS
                        && !children_by_parent.contains_key(&run.id)
                    {
                        row_count += child_count;
                        parents.push(run);
                    }
                }
                let reads = parents.iter().map(|parent| {
                    let index = if parent.id == requested_id { page_index } else { 0 };
                    self.read_children(parent, index)
                });
                let child_pages = try_join_all(reads).await?;
                level = child_pages.iter().flatten().map(|child| child.run.clone()).collect();
                level.retain(|run| lineage.iter().all(|member| member.id != run.id));
                children_by_parent.extend(parents.iter().map(|parent| parent.id).zip(child_pages));
            }
        }
        // The lineage is always shown, even where a run is not on its parent's first page.
        for [child, parent] in lineage.array_windows() {
            let siblings = children_by_parent.entry(parent.id).or_default();
            if siblings.iter().all(|sibling| sibling.run.id != child.id) {
                siblings.push(Child { run: child.clone(), is_reused: false });
            }
        }
        Ok(children_by_parent)
    }

    async fn read_children(&self, parent: &core::Run, page_index: u32) -> Result<Vec<Child>> {
        let reader = &self.engine.reader;
        let child_refs: Vec<ChildRef> = if page_index == parent.children.full_page_count {
            parent.children.tail.clone()
        } else {
            let key = RecordKind::Children.to_page_key(parent.id, page_index);
            reader.read_records(&[key]).await?.remove(0).unwrap_or_default()
        };
        let ids = Vec::from_iter(child_refs.iter().map(|child_ref| child_ref.id));
        let build_child = |run: Arc<core::Run>| {
            let is_reused = child_refs
                .iter()
                .any(|child_ref| child_ref.id == run.id && child_ref.origin == ChildOrigin::Reused);
            Child { run, is_reused }
        };
        Ok(reader.read_existing_runs(&ids).await?.into_iter().map(build_child).collect())
    }

    /// Builds the rows by a depth-first traversal from `top_run`.
    async fn build_rows(
        &self,
        top_run: Arc<core::Run>,
        mut children_by_parent: ChildrenByParent,
    ) -> Result<Vec<TimelineRow>> {
        let now = self.engine.clock.now();
        let mut rows = Vec::new();
        let mut stack = vec![(Child { run: top_run, is_reused: false }, None::<Arc<core::Run>>, 0)];
        while let Some((Child { run, is_reused }, parent, depth)) = stack.pop() {
            let mut children = children_by_parent.remove(&run.id).unwrap_or_default();
            // Queued children are often created first, but they run last.
            children.sort_by_key(|child| is_queued_child(&child.run));
            let view =
                self.engine.reader.read_run_views(slice::from_ref(&run), true).await?.remove(0);
            rows.push(TimelineRow {
                run: view,
                depth,
                is_reused,
                worker_loss_count: run.worker_loss_count,
                intervals: build_intervals(&run, parent.as_deref(), now),
                child_counts: (run.children.count() as usize, children.len()),
            });
            for child in children.into_iter().rev() {
                stack.push((child, Some(run.clone()), depth + 1));
            }
        }
        Ok(rows)
    }
}
