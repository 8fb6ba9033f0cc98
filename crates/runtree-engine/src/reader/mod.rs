//! Reads runs and their related records from the state store.

pub mod descendants;
pub mod inbox;
pub mod merged_scan;
mod outbox;

use std::sync::Arc;

use bytes::Bytes;
use runtree_core::{
    ChildList, ChildRef, Code, Id, Json, Payload, Run, Status, TriggerState, derive_trigger_id,
    schema::{
        ChildOrigin, Counter, IndexScan, Item, RETAINED_BYTES_COUNTER, RecordKey, RecordKind,
        check_record_format, decode_record,
    },
};
use runtree_storage::StateStore;
use serde::de::DeserializeOwned;

use crate::{
    Result,
    retry::retry_with_timeout,
    view::{self, build_run_view},
};

/// The maximum number of records in one read, so that no read blocks the state store for long.
const PAGE_SIZE: usize = 1_000;
/// The same for inputs and outputs, which may each be as large as `max_payload`.
const PAYLOAD_PAGE_SIZE: usize = 8;

/// Reads the state store. Each read is retried through a short outage.
#[derive(Clone)]
pub struct Reader {
    store: Arc<dyn StateStore>,
}

impl Reader {
    pub fn new(store: Arc<dyn StateStore>) -> Self {
        Self { store }
    }

    /// The entries of one scan.
    pub async fn scan_index(&self, scan: &IndexScan) -> Result<Vec<Bytes>> {
        Ok(retry_with_timeout(|| self.store.scan_indexes(std::slice::from_ref(scan)))
            .await?
            .concat())
    }

    pub async fn read_trigger_state(&self, trigger: &str) -> Result<TriggerState> {
        let key = RecordKind::TriggerState.to_key(derive_trigger_id(trigger));
        Ok(self.read_records(&[key]).await?.remove(0).unwrap_or_default())
    }

    /// The view of one run, with its input and output.
    pub async fn read_run_view(&self, run: Arc<Run>) -> Result<view::Run> {
        Ok(self.read_run_views(&[run], false).await?.remove(0))
    }

    pub async fn read_raw_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        let has_payloads = keys
            .first()
            .is_some_and(|key| matches!(key.kind, RecordKind::Input | RecordKind::Output));
        let mut records = Vec::with_capacity(keys.len());
        for page in keys.chunks(if has_payloads { PAYLOAD_PAGE_SIZE } else { PAGE_SIZE }) {
            records.extend(retry_with_timeout(|| self.store.read_records(page)).await?);
        }
        Ok(records)
    }

    pub async fn read_records<T: DeserializeOwned>(
        &self,
        keys: &[RecordKey],
    ) -> Result<Vec<Option<T>>> {
        let decode = |record: &Option<Bytes>| record.as_deref().map(decode_record).transpose();
        self.read_raw_records(keys).await?.iter().map(decode).collect()
    }

    pub async fn read_all_records<T: DeserializeOwned>(&self, kind: RecordKind) -> Result<Vec<T>> {
        let records = retry_with_timeout(|| self.store.read_all_records(kind)).await?;
        records.iter().map(|record| decode_record(record)).collect()
    }

    pub async fn read_runs(&self, ids: &[Id]) -> Result<Vec<Option<Arc<Run>>>> {
        self.read_records(&ids.iter().map(|id| RecordKind::Run.to_key(*id)).collect::<Vec<_>>())
            .await
    }

    /// Like [`Reader::read_runs`], but gives `None` for a corrupt record, so that it blocks no
    /// other run.
    pub async fn read_intact_runs(&self, ids: &[Id]) -> Result<Vec<Option<Arc<Run>>>> {
        let keys: Vec<_> = ids.iter().map(|id| RecordKind::Run.to_key(*id)).collect();
        let decode = |record: Option<Bytes>| {
            let Some(record) = record else { return Ok(None) };
            check_record_format(&record).map(|()| decode_record(&record).ok())
        };
        self.read_raw_records(&keys).await?.into_iter().map(decode).collect()
    }

    /// Like [`Reader::read_runs`], for waits: a failover cannot undo a final status that this
    /// returns.
    pub async fn read_durable_runs(&self, ids: &[Id]) -> Result<Vec<Option<Arc<Run>>>> {
        let mut runs = Vec::with_capacity(ids.len());
        for page in ids.chunks(PAGE_SIZE) {
            let keys: Vec<_> = page.iter().map(|id| RecordKind::Run.to_key(*id)).collect();
            for record in retry_with_timeout(|| self.store.read_durable_records(&keys)).await? {
                runs.push(record.as_deref().map(decode_record).transpose()?);
            }
        }
        Ok(runs)
    }

    /// Reads the runs with `ids`, omitting those that are deleted or corrupt.
    pub async fn read_existing_runs(&self, ids: &[Id]) -> Result<Vec<Arc<Run>>> {
        Ok(self.read_intact_runs(ids).await?.into_iter().flatten().collect())
    }

    /// The estimated size of all ended runs.
    pub async fn read_retained_bytes(&self) -> Result<u64> {
        let counters = retry_with_timeout(|| self.store.read_counters()).await?.into_iter();
        let sizes = counters.filter(|(name, _)| *name == RETAINED_BYTES_COUNTER);
        Ok(sizes.map(|(_, byte_count)| byte_count.max(0) as u64).sum())
    }

    pub async fn count_suspended_runs(&self) -> Result<u64> {
        let counters = retry_with_timeout(|| self.store.read_counters()).await?.into_iter();
        let counts = counters
            .filter(|(name, _)| matches!(Counter::decode(name), Some((Counter::Suspended, _))));
        Ok(counts.map(|(_, count)| count).sum::<i64>().max(0) as u64)
    }

    pub async fn read_run(&self, id: Id) -> Result<Arc<Run>> {
        if let Some(run) = self.read_runs(&[id]).await?.remove(0) {
            return Ok(run);
        }
        match Box::pin(self.read_records::<Item>(&[RecordKind::InboxItem.to_key(id)]))
            .await?
            .remove(0)
        {
            Some(Item { inbox, dead_letter_reason: reason, .. }) => Err(Code::WrongStatus
                .with_message(format!(
                    "{id} is an item that is {} in the inbox `{inbox}`, so it has no run yet",
                    if reason.is_some() { "dead-lettered" } else { "pending" }
                ))),
            // A trigger may have converted the item to a run since the first read.
            None => {
                self.read_existing_runs(&[id]).await?.pop().ok_or_else(|| id.to_not_found_error())
            }
        }
    }

    /// Reads the inputs or the outputs of `runs`, according to `kind`. The output of a run that has
    /// not succeeded is `null`.
    pub async fn read_payloads(&self, kind: RecordKind, runs: &[Arc<Run>]) -> Result<Vec<Json>> {
        let external_runs = runs.iter().filter(|run| get_inline_payload(kind, run).is_none());
        let keys: Vec<_> = external_runs.map(|run| kind.to_key(run.id)).collect();
        let mut external_payloads = self.read_records::<Json>(&keys).await?.into_iter();
        let mut payloads = Vec::with_capacity(runs.len());
        for run in runs {
            let payload =
                get_inline_payload(kind, run).or_else(|| external_payloads.next().flatten());
            payloads.push(payload.ok_or_else(|| run.id.to_not_found_error())?);
        }
        Ok(payloads)
    }

    pub async fn read_input(&self, run: &Arc<Run>) -> Result<Json> {
        Ok(self.read_payloads(RecordKind::Input, std::slice::from_ref(run)).await?.remove(0))
    }

    /// Builds the user-facing views of `runs`. With `omit_large_payloads`, inputs and outputs that
    /// are stored in separate records are `null`.
    pub async fn read_run_views(
        &self,
        runs: &[Arc<Run>],
        omit_large_payloads: bool,
    ) -> Result<Vec<view::Run>> {
        let load_payloads = async |kind| {
            if !omit_large_payloads {
                return self.read_payloads(kind, runs).await;
            }
            Ok(runs
                .iter()
                .map(|run| get_inline_payload(kind, run).unwrap_or_else(Json::null))
                .collect())
        };
        let inputs = load_payloads(RecordKind::Input).await?;
        let outputs = load_payloads(RecordKind::Output).await?;
        let payloads = inputs.into_iter().zip(outputs);
        Ok(runs
            .iter()
            .zip(payloads)
            .map(|(run, (input, output))| build_run_view(run, input, output))
            .collect())
    }

    /// As [`Self::read_run_views`], but omits a run that retention has deleted since `runs` were
    /// read.
    pub async fn read_retained_run_views(
        &self,
        mut runs: Vec<Arc<Run>>,
        omit_large_payloads: bool,
    ) -> Result<Vec<view::Run>> {
        loop {
            let error = match self.read_run_views(&runs, omit_large_payloads).await {
                Err(error) if error.code() == Code::UnknownRun => error,
                result => return result,
            };
            let ids: Vec<_> = runs.iter().map(|run| run.id).collect();
            runs = self.read_existing_runs(&ids).await?;
            if runs.len() == ids.len() {
                return Err(error);
            }
        }
    }

    /// Reads the references to the children of `run`, beginning at `start_index`.
    pub async fn read_child_refs(&self, run: &Run, start_index: u32) -> Result<Vec<ChildRef>> {
        let pages = start_index / ChildList::PAGE_SIZE..run.children.full_page_count;
        let keys: Vec<_> =
            pages.map(|page| RecordKind::Children.to_page_key(run.id, page)).collect();
        let pages =
            self.read_records::<Vec<ChildRef>>(&keys).await?.into_iter().flatten().flatten();
        let child_refs = pages.chain(run.children.tail.iter().copied());
        Ok(child_refs.skip((start_index % ChildList::PAGE_SIZE) as usize).collect())
    }

    /// Reads the children on one `page` of `run`. The last page is stored inline in the run's
    /// record.
    pub async fn read_child_page(&self, run: &Run, page: u32) -> Result<Vec<Arc<Run>>> {
        let child_refs: Vec<ChildRef> = if page == run.children.full_page_count {
            run.children.tail.clone()
        } else {
            let key = RecordKind::Children.to_page_key(run.id, page);
            self.read_records(&[key]).await?.remove(0).unwrap_or_default()
        };
        self.read_existing_runs(&child_refs.iter().map(|child| child.id).collect::<Vec<_>>()).await
    }

    /// Reads `root` and its descendants in breadth-first order. The descendants of a detached child are
    /// omitted.
    pub async fn read_run_tree(&self, root: Arc<Run>) -> Result<Vec<TreeNode>> {
        let mut nodes =
            vec![TreeNode { run: root, parent_index: 0, is_reused: false, is_detached: false }];
        let mut level_start = 0;
        while level_start < nodes.len() {
            let mut child_refs = Vec::new();
            for (index, node) in nodes.iter().enumerate().skip(level_start) {
                if node.run.children.count() > 0 && !node.is_detached {
                    child_refs.extend(
                        self.read_child_refs(&node.run, 0)
                            .await?
                            .into_iter()
                            .map(|child| (index, child)),
                    );
                }
            }
            level_start = nodes.len();
            let ids = Vec::from_iter(child_refs.iter().map(|(_, child)| child.id));
            for ((parent_index, child), run) in
                child_refs.into_iter().zip(self.read_intact_runs(&ids).await?)
            {
                let is_reused = child.origin == ChildOrigin::Reused;
                nodes.extend(run.map(|run| TreeNode {
                    run,
                    parent_index,
                    is_reused,
                    is_detached: child.is_detached,
                }));
            }
        }
        Ok(nodes)
    }
}

/// A run in the result of [`Reader::read_run_tree`].
pub struct TreeNode {
    pub run: Arc<Run>,
    pub parent_index: usize,
    /// An earlier run created it, and its parent, a retry, reuses it.
    pub is_reused: bool,
    is_detached: bool,
}

/// Returns the input or the output of `run`, or `None` if it is stored in a separate record.
pub fn get_inline_payload(kind: RecordKind, run: &Run) -> Option<Json> {
    let stored: &Payload = match kind {
        RecordKind::Input => &run.input,
        _ if run.status == Status::Succeeded => &run.output,
        _ => return Some(Json::null()),
    };
    stored.clone().into()
}
