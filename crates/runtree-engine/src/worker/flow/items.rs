//! Reads a flow's items page by page: from its input, from a stored item set, or from its source.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use runtree_core::{
    Code, Id, Json, Problem,
    flow::StoredItems,
    lifecycle::AttemptUpdate,
    schema::names::child_key::PAGE_PREFIX,
    schema::{ItemSet, RecordKind},
};
use serde::Deserialize;

use super::{
    batch::MAX_BATCH_BYTES,
    calls::{HookInput, call_hook, decode_hook_output},
};
use crate::{Result, retry::retry_indefinitely, view::RunId, worker::attempt::Attempt};

/// A page of items, in the form in which a source returns it. The field names are part of the
/// public API.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Page {
    items: Vec<Json>,
    next: Option<Json>,
    total: u64,
    stored: Option<StoredItems>,
}

/// The position of the next page.
pub(super) enum PageCursor {
    ItemSet { item_set_id: Id, remaining_pages: Range<u32> },
    Source { name: String, page_number: u64, cursor: Json },
    Exhausted,
}

fn build_missing_items_error() -> Problem {
    Code::Unreadable.with_message("the flow's stored items no longer exist")
}

impl PageCursor {
    /// Returns a cursor at the first page of an item set. It fails if the set does not exist.
    pub async fn open_item_set(attempt: &Arc<Attempt>, item_set_id: Option<Id>) -> Result<Self> {
        let item_set_id = item_set_id.ok_or_else(build_missing_items_error)?;
        let reader = &attempt.engine().reader;
        let keys = [RecordKind::ItemSet.to_key(item_set_id)];
        let record = retry_indefinitely(|| reader.read_records::<ItemSet>(&keys)).await?.remove(0);
        let item_set = record.ok_or_else(build_missing_items_error)?;
        Ok(Self::ItemSet { item_set_id, remaining_pages: 0..item_set.page_count })
    }
}

pub(super) struct ItemReader {
    pub attempt: Arc<Attempt>,
    options: Json,
    next_page: PageCursor,
    buffer: VecDeque<Json>,
    /// The number of items that have entered `buffer`.
    fetched_count: u64,
}

impl ItemReader {
    pub fn new(
        attempt: Arc<Attempt>,
        options: Json,
        next_page: PageCursor,
        inline_items: Vec<Json>,
    ) -> Self {
        let fetched_count = inline_items.len() as u64;
        Self { attempt, options, next_page, buffer: inline_items.into(), fetched_count }
    }

    /// Records the flow's item count: `declared_total`, or the number fetched if that is greater.
    pub fn report_total(&self, declared_total: u64) {
        self.attempt
            .send_update(AttemptUpdate::TotalItemCount(declared_total.max(self.fetched_count)));
    }

    /// Returns up to `max_count` items for the next batch. An empty result means that none remain.
    pub async fn read_batch(&mut self, max_count: usize) -> Result<Vec<Json>> {
        let mut items = Vec::new();
        let mut byte_count = 0;
        while items.len() < max_count && byte_count < MAX_BATCH_BYTES {
            match self.buffer.pop_front() {
                Some(item) => {
                    byte_count += item.as_str().len();
                    items.push(item);
                }
                None if matches!(self.next_page, PageCursor::Exhausted) => break,
                None => self.fetch_next_page().await?,
            }
        }
        Ok(items)
    }

    /// Replaces `buffer` with the next page, and advances `next_page`.
    async fn fetch_next_page(&mut self) -> Result<()> {
        let attempt = &self.attempt;
        let reader = &attempt.engine().reader;
        let mut page = Page::default();
        match std::mem::replace(&mut self.next_page, PageCursor::Exhausted) {
            PageCursor::ItemSet { item_set_id, mut remaining_pages } => {
                let Some(page_index) = remaining_pages.next() else { return Ok(()) };
                let keys = [RecordKind::ItemPage.to_page_key(item_set_id, page_index)];
                let record =
                    retry_indefinitely(|| reader.read_records::<Json>(&keys)).await?.remove(0);
                page.items = record.ok_or_else(build_missing_items_error)?.decode()?;
                self.next_page = PageCursor::ItemSet { item_set_id, remaining_pages };
            }
            PageCursor::Source { name, page_number, cursor } => {
                let input = HookInput {
                    run: RunId::new(attempt.run.id),
                    options: &self.options,
                    cursor: Some(&cursor),
                };
                let output =
                    call_hook(attempt, &name, format!("{PAGE_PREFIX}{page_number}"), input).await?;
                // A source may return a bare array as its last page.
                if output.as_str().starts_with('[') {
                    page.items = decode_hook_output(&name, &output)?;
                } else {
                    page = decode_hook_output(&name, &output)?;
                }
                if let Some(stored) = &page.stored {
                    // The source has attached an item set to the flow's record.
                    let flow_run = retry_indefinitely(|| reader.read_run(attempt.run.id)).await?;
                    let item_set_id = flow_run.as_flow().and_then(|flow| flow.item_set_id);
                    self.next_page = PageCursor::open_item_set(attempt, item_set_id).await?;
                    page.total = stored.count;
                } else if page.next.as_ref() == Some(&cursor) {
                    return Err(Code::InvalidInput.with_message(format!(
                        "the source `{name}` returned its own cursor as `next`, so paging would \
                         never end"
                    )));
                } else if let Some(cursor) = page.next {
                    self.next_page =
                        PageCursor::Source { name, page_number: page_number + 1, cursor };
                }
            }
            PageCursor::Exhausted => {}
        }
        self.fetched_count += page.items.len() as u64;
        self.buffer = page.items.into();
        self.report_total(page.total);
        Ok(())
    }
}
