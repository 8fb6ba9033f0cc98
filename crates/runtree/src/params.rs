//! Builds the command that sets a run's parameter.

use runtree_core::{Id, Json, Problem, lifecycle::SetParam};
use serde::Serialize;

/// Builds the command that sets `key` to `value`. If `attempt` is given, the command is rejected
/// once that attempt has ended.
pub(crate) fn build_set_param(
    run_id: Id,
    attempt: Option<u32>,
    key: &str,
    value: &impl Serialize,
) -> Result<SetParam, Problem> {
    let value = Json::encode(value).map_err(|error| error.with_context("the parameter"))?;
    Ok(SetParam { run_id, attempt, key: key.into(), value })
}
