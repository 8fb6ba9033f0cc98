//! A flow run's options: user-defined fields, and the three of [`FlowPolicy`].

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    limits::MAX_OPTIONS_BYTES,
    types::{Code, Json, format_suggestion},
};

type Result<T> = std::result::Result<T, crate::Problem>;

const POLICY_FIELDS: [&str; 3] = ["assignment_size", "parallel", "on_failure"];
/// A name of this length or more is too long to be a typo of a policy field, so its edit distance
/// is not computed.
const TYPO_CHECK_LIMIT_BYTES: usize = 32;
/// Bounds the number of children of one batch.
const MAX_BATCH_SIZE: usize = 10_000;
/// Bounds the list of in-flight batches in the flow run's record.
const MAX_PARALLEL_BATCHES: usize = 1_000;

/// The options that runtree interprets. Field names are stored.
#[derive(Deserialize)]
#[serde(default)]
pub struct FlowPolicy {
    /// The number of items in a batch.
    pub assignment_size: usize,
    /// The maximum number of batches in flight.
    pub parallel: usize,
    pub on_failure: OnFailure,
}

impl Default for FlowPolicy {
    fn default() -> Self {
        Self { assignment_size: 100, parallel: 16, on_failure: OnFailure::Fail }
    }
}

/// How a failed item affects its flow run.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    /// Process every item, and then fail the run.
    Fail,
    /// Stop processing items, and fail the run.
    Stop,
    /// Process every item, and do not fail the run.
    Ignore,
}

/// Merges the top-level fields of `overrides` into `defaults`, and validates the result.
pub fn merge_options(defaults: &Json, overrides: Option<&Json>) -> Result<Json> {
    let build_error =
        |reason: &str| Code::InvalidInput.with_message(format!("invalid flow options: {reason}"));
    let mut fields = BTreeMap::<String, Json>::new();
    for options in [defaults].into_iter().chain(overrides) {
        let decoded = options.decode::<BTreeMap<_, _>>();
        fields.extend(decoded.map_err(|_| build_error("expected a JSON object"))?);
    }
    // Any other field is user-defined, unless its Damerau-Levenshtein distance from a policy field
    // is 1.
    for name in fields.keys().filter(|name| name.len() < TYPO_CHECK_LIMIT_BYTES) {
        for policy_field in POLICY_FIELDS {
            if strsim::damerau_levenshtein(policy_field, name) == 1 {
                let suggestion = format_suggestion(name, [policy_field]);
                return Err(build_error(&format!("`{name}` looks like a typo{suggestion}")));
            }
        }
    }
    let merged = Json::encode(&fields)?;
    let size_bytes = merged.as_str().len();
    if size_bytes > MAX_OPTIONS_BYTES {
        return Err(Code::OverLimit.with_message(format!(
            "the options are {size_bytes} bytes, which is over the limit of {} KiB",
            MAX_OPTIONS_BYTES >> 10
        )));
    }
    let policy: FlowPolicy = merged.decode().map_err(|error| build_error(&error.to_string()))?;
    for (name, value, max_value) in [
        ("assignment_size", policy.assignment_size, MAX_BATCH_SIZE),
        ("parallel", policy.parallel, MAX_PARALLEL_BATCHES),
    ] {
        if !(1..=max_value).contains(&value) {
            return Err(build_error(&format!("{name} must be from 1 to {max_value}, got {value}")));
        }
    }
    Ok(merged)
}
