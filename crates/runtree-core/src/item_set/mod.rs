//! Paged storage for flow items that are too many for a run's input.
//!
//! An [`ItemSet`] counts the runs that refer to it. While that count is zero it has an expiry
//! timer, so that an abandoned upload is deleted too.

pub use crate::schema::ItemSet;
use crate::{
    schema::{Record, RecordKind, Run},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{HOUR_MS, Id, Json, Millis, Problem},
};

/// How long an item set that no run refers to is retained after its latest page was written.
const UNATTACHED_TTL_MS: Millis = HOUR_MS;
/// The delay for a deletion that should happen at once. It makes the new timer's entry differ from
/// one that is firing now.
const MIN_TTL_MS: Millis = 1;
/// Bounds the size of a commit.
const MAX_DELETED_PAGES_PER_COMMIT: u32 = 256;

fn as_item_set(record: Option<&Record>) -> Option<ItemSet> {
    match record {
        Some(Record::ItemSet(item_set)) => Some(*item_set),
        _ => None,
    }
}

/// Applies `update` to the item set `id`, creating it if necessary, and updates its expiry timer.
fn update_item_set(tx: &mut Transaction, id: Id, update: impl FnOnce(&mut ItemSet)) {
    let key = RecordKind::ItemSet.to_key(id);
    let mut item_set = as_item_set(tx.read_record(key)).unwrap_or_default();
    tx.remove_timer(item_set.expires_at, id);
    update(&mut item_set);
    if item_set.reference_count == 0 {
        tx.add_timer(item_set.expires_at, id);
    }
    tx.write_record(key, Record::ItemSet(item_set));
}

/// Adds a reference from `run` to its item set, if it has one.
pub(crate) fn retain_item_set(tx: &mut Transaction, run: &mut Run) {
    let Some(id) = run.get_item_set_id() else { return };
    update_item_set(tx, id, |item_set| {
        item_set.reference_count += 1;
        run.add_payload_bytes(item_set.byte_count);
    });
}

/// Removes the reference from `run`, which is being deleted, to its item set.
pub(crate) fn release_item_set(tx: &mut Transaction, run: &Run) {
    let Some(id) = run.get_item_set_id() else { return };
    let expires_at = tx.now() + MIN_TTL_MS;
    update_item_set(tx, id, |item_set| {
        item_set.reference_count = item_set.reference_count.saturating_sub(1);
        item_set.expires_at = expires_at;
    });
}

/// Deletes the item set `id`, if it exists, has no references and expires at `due_at`. A large set
/// loses its last pages, and gets a new timer for the rest.
pub(crate) fn expire_item_set(tx: &mut Transaction, id: Id, due_at: Millis) {
    let key = RecordKind::ItemSet.to_key(id);
    let Some(item_set) = as_item_set(tx.read_expecting_absent(key)) else { return };
    if item_set.reference_count > 0 || item_set.expires_at != due_at {
        return;
    }
    let remaining_page_count = item_set.page_count.saturating_sub(MAX_DELETED_PAGES_PER_COMMIT);
    for page in remaining_page_count..item_set.page_count {
        tx.delete_record(RecordKind::ItemPage.to_page_key(id, page));
    }
    if remaining_page_count == 0 {
        tx.delete_record(key);
        return;
    }
    let expires_at = tx.now() + MIN_TTL_MS;
    update_item_set(tx, id, |item_set| {
        item_set.page_count = remaining_page_count;
        item_set.expires_at = expires_at;
    });
}

/// Writes a page of an item set, or abandons the set.
pub struct WriteItemPage {
    pub item_set_id: Id,
    /// The page's index and its items, as a JSON array. `None` expires the set at once, unless a
    /// run refers to it.
    pub page: Option<(u32, Json)>,
}

impl Command for WriteItemPage {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let ttl_ms = if self.page.is_some() { UNATTACHED_TTL_MS } else { MIN_TTL_MS };
        let expires_at = tx.now() + ttl_ms;
        update_item_set(tx, self.item_set_id, |item_set| {
            // A repeated write of a page is not counted again.
            if let Some((page_index, items)) = &self.page
                && *page_index >= item_set.page_count
            {
                item_set.page_count = page_index + 1;
                item_set.byte_count += items.as_str().len() as u64;
            }
            item_set.expires_at = expires_at;
        });
        if let Some((page_index, items)) = &self.page {
            let key = RecordKind::ItemPage.to_page_key(self.item_set_id, *page_index);
            tx.write_record(key, Record::Payload(items.clone()));
        }
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        RUN_OVERHEAD_BYTES + self.page.as_ref().map_or(0, |(_, items)| items.as_str().len())
    }
}
