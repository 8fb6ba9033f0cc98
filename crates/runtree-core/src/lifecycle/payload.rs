//! Stores inputs and outputs.

use crate::{
    schema::{Payload, Record, RecordKind, Run},
    transaction::Transaction,
    types::{Id, Json},
};

/// The largest input or output that is stored inside its run's record, which is rewritten at every
/// change.
const MAX_INLINE_BYTES: usize = 512;

/// Returns `json` as an inline payload, or writes it to a record of `kind` if it is large.
pub(super) fn store_payload(
    tx: &mut Transaction,
    kind: RecordKind,
    run_id: Id,
    json: &Json,
) -> Payload {
    if json.as_str().len() <= MAX_INLINE_BYTES {
        return Payload::Inline(json.clone());
    }
    tx.write_record(kind.to_key(run_id), Record::Payload(json.clone()));
    Payload::External
}

/// Returns the size of `json` if it needs a separate record, and otherwise zero.
pub(super) fn get_external_size(json: &Json) -> u64 {
    let size_bytes = json.as_str().len();
    if size_bytes > MAX_INLINE_BYTES { size_bytes as u64 } else { 0 }
}

pub(super) fn store_input(tx: &mut Transaction, run: &mut Run, input: &Json) {
    run.input = store_payload(tx, RecordKind::Input, run.id, input);
    run.add_payload_bytes(get_external_size(input));
}

pub(crate) fn store_output(tx: &mut Transaction, run: &mut Run, output: &Json) {
    run.output = store_payload(tx, RecordKind::Output, run.id, output);
    run.add_payload_bytes(get_external_size(output));
}
