//! The counter of the bytes that ended runs use, which retention compares with its budget.

use bytes::Bytes;

use super::{Payload, Run};

/// What Redis uses for a run's record and index entries, without its values.
const RUN_OVERHEAD_BYTES: u64 = 320;
const CHILD_REFERENCE_BYTES: u64 = 24;
const LOG_PAGE_OVERHEAD_BYTES: u64 = 96;

/// The stored name of the counter that sums [`estimate_retained_bytes`] over a shard.
pub const RETAINED_BYTES_COUNTER: Bytes = Bytes::from_static(&[6, 0, 0]);

/// Estimates what `run` counts against the byte budget: zero until it has ended and been migrated.
pub fn estimate_retained_bytes(run: &Run) -> u64 {
    let Some(payload_bytes) = run.payload_bytes.filter(|_| run.status.is_final()) else { return 0 };
    let get_inline_size = |payload: &Payload| match payload {
        Payload::Inline(json) => json.as_str().len(),
        Payload::External => 0,
    };
    let inline_bytes = get_inline_size(&run.input)
        + get_inline_size(&run.output)
        + run.error.as_ref().map_or(0, |error| error.message.len())
        + run.key.as_ref().map_or(0, |key| key.text.len());
    RUN_OVERHEAD_BYTES
        + payload_bytes
        + inline_bytes as u64
        + u64::from(run.log_bytes)
        + u64::from(run.log_page_count) * LOG_PAGE_OVERHEAD_BYTES
        + u64::from(run.children.count()) * CHILD_REFERENCE_BYTES
        + u64::from(run.metadata().params_bytes)
}
