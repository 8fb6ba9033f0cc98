//! Starts flow runs with stored items, and lists their failed items.

mod items;

use std::{future::ready, sync::Arc};

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use runtree_core::{self as core, Code, FlowRole, Id, Status, flow::FlowInput};

pub use self::items::ItemStream;
use super::submitter::Submitter;
use crate::{Result, engine::Engine, retry::retry_indefinitely, view::Run};

/// The operations on flow runs.
#[derive(Clone)]
pub struct FlowService {
    engine: Arc<Engine>,
    submitter: Submitter,
}

impl FlowService {
    pub fn new(engine: Arc<Engine>, submitter: Submitter) -> Self {
        Self { engine, submitter }
    }

    /// Reads the run `id`, which must be of a flow that is not a real-time flow.
    async fn read_batch_flow_run(&self, id: Id) -> Result<Arc<core::Run>> {
        let run = self.engine.reader.read_run(id).await?;
        let Some(flow) = run.as_flow() else {
            return Err(Code::InvalidInput.with_message(format!(
                "run {id} is a run of `{}`, which is not a flow",
                run.activity
            )));
        };
        if let Some(inbox) = &flow.plan.inbox {
            return Err(Code::InvalidInput.with_message(format!(
                "a real-time flow dead-letters its failed items; `runtree inbox list {inbox} \
                 --aside` shows them"
            )));
        }
        Ok(run)
    }

    /// Streams the children of `parent`, reading one page at a time.
    fn stream_children(
        &self,
        parent: Arc<core::Run>,
    ) -> impl Stream<Item = Result<Arc<core::Run>>> + Send + use<> {
        let service = self.clone();
        let page_indexes = 0..=parent.children.full_page_count;
        let read_page = move |page_index| {
            let service = service.clone();
            let parent = parent.clone();
            async move { service.engine.reader.read_child_page(&parent, page_index).await }
        };
        stream::iter(page_indexes)
            .then(read_page)
            .map_ok(|page| stream::iter(page).map(Ok))
            .try_flatten()
    }

    /// Streams the children of `parent` that have failed or were cancelled individually.
    fn stream_failed_children(
        &self,
        parent: Arc<core::Run>,
    ) -> impl Stream<Item = Result<Arc<core::Run>>> + Send + use<> {
        let is_parent_cancelled = parent.status == Status::Cancelled;
        self.stream_children(parent).try_filter(move |child| {
            let is_cancelled_individually =
                child.status == Status::Cancelled && !is_parent_cancelled;
            ready(child.status == Status::Failed || is_cancelled_individually)
        })
    }

    /// Streams the item runs of the flow run `id` that have failed or were cancelled individually.
    pub fn list_failed_items(&self, id: Id) -> BoxStream<'static, Result<Run>> {
        let service = self.clone();
        let open_stream = async move {
            let flow_run = service.read_batch_flow_run(id).await?;
            let input = service.engine.reader.read_input(&flow_run).await?;
            // A single item has no batch: it is a child of the flow run.
            let parents = if FlowInput::parse(&input).is_ok_and(|input| input.single.is_some()) {
                stream::iter([Ok(flow_run)]).left_stream()
            } else {
                let failed_batches = service.stream_children(flow_run).try_filter(|child| {
                    let is_batch =
                        matches!(child.metadata().flow_role, Some(FlowRole::Batch { .. }));
                    ready(is_batch && has_failed_items(child))
                });
                failed_batches.right_stream()
            };
            let engine = service.engine.clone();
            let item_runs = parents.map_ok(move |parent| service.stream_failed_children(parent));
            let views = item_runs.try_flatten().and_then(move |item_run| {
                let engine = engine.clone();
                async move { Ok(engine.reader.read_run_views(&[item_run], false).await?.remove(0)) }
            });
            Ok::<_, core::Problem>(views)
        };
        stream::once(open_stream).try_flatten().boxed()
    }

    /// Finds the nearest ancestor of `run` that is a flow run, with its `progress` and `options`.
    pub async fn find_flow_run(&self, mut run: Arc<core::Run>) -> Result<Option<Run>> {
        let engine = &self.engine;
        while let Some(parent_ids) = run.parent.map(|parent_ref| [parent_ref.id]) {
            let mut parents =
                retry_indefinitely(|| engine.reader.read_existing_runs(&parent_ids)).await?;
            let Some(parent) = parents.pop() else { break };
            if parent.as_flow().is_some() {
                return Ok(engine.reader.read_run_views(&[parent], true).await?.pop());
            }
            run = parent;
        }
        Ok(None)
    }
}

fn has_failed_items(run: &core::Run) -> bool {
    run.progress.is_some_and(|progress| progress.failed > Some(0))
}
