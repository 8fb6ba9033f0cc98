//! Sets the parameters that a run may share with its children.

use std::sync::Arc;

use crate::{
    schema::{Params, Record, RecordKind, Run},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Code, Id, Json, Problem, limits},
};

/// What each parameter counts beyond its key and value, so that empty ones are not free.
const PARAM_OVERHEAD_BYTES: usize = 16;
const MIN_RECORDED_BYTES: usize = 256;

/// Returns the size to store in the owner's record. It is coarse, so that few changes to the
/// parameters rewrite that record.
pub(crate) fn round_params_size(byte_count: usize) -> u32 {
    byte_count.max(MIN_RECORDED_BYTES).next_power_of_two() as u32
}

/// Sets the parameter `key`, or removes it if `value` is null.
pub struct SetParam {
    pub run_id: Id,
    /// The attempt that makes the request. `None` for a client.
    pub attempt: Option<u32>,
    pub key: String,
    pub value: Json,
}

impl Command for SetParam {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        limits::validate_key(&self.key)?;
        let run = tx.read_existing_run(self.run_id)?;
        if self.attempt.is_some_and(|attempt| !run.is_current_attempt(attempt)) {
            return Err(
                Code::Fenced.with_message("this attempt is over, so it cannot set a parameter")
            );
        }
        let owner_id = run.get_params_owner_id();
        let record_key = RecordKind::Params.to_key(owner_id);
        let mut params = match tx.read_record(record_key) {
            Some(Record::Params(params)) => Params::clone(params),
            _ => Params::new(),
        };
        if self.value.as_str() == "null" {
            params.remove(&self.key);
        } else {
            params.insert(self.key.clone(), self.value.clone());
        }
        let size_bytes: usize = params
            .iter()
            .map(|(key, value)| key.len() + value.as_str().len() + PARAM_OVERHEAD_BYTES)
            .sum();
        if size_bytes > limits::MAX_PARAMS_BYTES {
            return Err(Code::OverLimit.with_message(format!(
                "the parameters would total {size_bytes} bytes, which is over their limit of {} KiB",
                limits::MAX_PARAMS_BYTES >> 10
            )));
        }
        let params_bytes = round_params_size(size_bytes);
        if let Some(owner) = tx.read_run(owner_id)
            && owner.metadata().params_bytes != params_bytes
        {
            let mut owner = Run::clone(&owner);
            let metadata = owner.metadata_mut();
            metadata.has_params = true;
            metadata.params_bytes = params_bytes;
            tx.write_run(owner);
        }
        tx.write_record(record_key, Record::Params(Arc::new(params)));
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        RUN_OVERHEAD_BYTES + self.value.as_str().len()
    }
}
