//! Stores any number of items for a flow run, a page at a time.

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use runtree_core::{
    Code, FlowRole, Id, IdempotencyKey, Json, Problem, Shard,
    flow::{AttachItemSet, FlowInput, StoredItems},
    item_set::WriteItemPage,
    limits,
};

use super::FlowService;
use crate::{Result, services::submitter::SubmitRequest};

/// The size at which a page of items is full. It bounds the memory and the size of one commit.
const PAGE_BYTES: usize = 256 << 10;

/// The items of a flow run. The stream is not polled after an error.
pub type ItemStream<'a> = BoxStream<'a, Result<Json>>;

impl FlowService {
    /// Stores `items`, and submits the flow run of `request` with `input`.
    pub async fn start_flow(
        &self,
        request: SubmitRequest,
        input: FlowInput,
        items: ItemStream<'_>,
    ) -> Result<Id> {
        let (mut runs, _send_spans) = self.submitter.build_roots(&request).await?;
        let run = &mut runs[0];
        let id = run.id;
        let Some(FlowRole::Flow(flow)) =
            run.metadata.as_mut().and_then(|extras| extras.flow_role.as_mut())
        else {
            return Err(
                Code::InvalidInput.with_message(format!("`{}` is not a flow", run.activity))
            );
        };
        let (item_set_id, stored) = self.store_items(id.shard(), items).await?;
        flow.item_set_id = Some(item_set_id);
        run.input = Json::encode(&FlowInput { stored: Some(stored), ..input })?;
        run.key = run.key.take().map(|key| IdempotencyKey::new(key.text, &run.input));
        self.submitter.commit_roots(runs).await?;
        Ok(id)
    }

    /// Stores `items` for the running flow run `flow_id`, and returns the output for its source.
    pub async fn supply_items(&self, flow_id: Id, items: ItemStream<'_>) -> Result<Json> {
        let (item_set_id, stored) = self.store_items(flow_id.shard(), items).await?;
        self.engine
            .committer
            .commit_command(flow_id.shard(), AttachItemSet { flow_id, item_set_id })
            .await?;
        Json::encode(&serde_json::json!({"stored": stored}))
    }

    /// Stores `items` as a new item set in `shard`, and returns its id and summary. After an error
    /// the pages that were written are discarded.
    pub(super) async fn store_items(
        &self,
        shard: Shard,
        items: ItemStream<'_>,
    ) -> Result<(Id, StoredItems)> {
        let engine = &self.engine;
        let mut items = items.fuse();
        let item_set_id = engine.ids.generate_id().with_shard(shard);
        let mut summary = StoredItems::default();
        let write_pages = async {
            for page_index in 0.. {
                let mut page = Vec::new();
                let mut page_bytes = 0;
                while page_bytes < PAGE_BYTES
                    && let Some(item) = items.try_next().await?
                {
                    summary.count += 1;
                    let item_bytes = item.as_str().len();
                    limits::validate_payload_size(
                        "the item",
                        item_bytes,
                        engine.namespace.get_max_payload(),
                    )
                    .map_err(|error| error.with_context(format_args!("item {}", summary.count)))?;
                    // One more byte for the comma in the page's JSON array.
                    page_bytes += item_bytes + 1;
                    page.push(item);
                }
                let page = Json::encode_envelope(&page)?;
                // A hash chain over the pages. The digest is stored and compared, so the hash
                // inputs and the page boundaries must not change.
                summary.digest = Id::from_name_parts(&[&summary.digest.to_string(), page.as_str()]);
                engine.admit(page_bytes).await?;
                let command = WriteItemPage { item_set_id, page: Some((page_index, page)) };
                engine.committer.commit_with_timeout(shard, command).await?;
                if page_bytes < PAGE_BYTES {
                    break;
                }
            }
            Ok::<_, Problem>(())
        };
        if let Err(error) = write_pages.await {
            engine.committer.enqueue_command(shard, WriteItemPage { item_set_id, page: None });
            return Err(error);
        }
        Ok((item_set_id, summary))
    }
}
