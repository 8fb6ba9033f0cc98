//! The failure of a run or a step, as a program reports it.

use runtree::{Code, Error, FailureKind};
use serde::{Deserialize, Serialize};

/// The `error` field of a `next`, `end_step` or `complete` request, or of a failed step.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FailureReport {
    /// The error message. It is the only field that `complete` uses.
    pub message: String,
    /// Whether the run must not be retried.
    #[serde(default, rename = "permanent")]
    pub is_permanent: bool,
    /// The kind of failure. The default is `error`.
    pub kind: Option<FailureKind>,
    /// The code of an error from the worker, if the program is propagating one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
}

impl FailureReport {
    pub(crate) fn from_error(error: &Error) -> Self {
        Self {
            message: error.to_string(),
            is_permanent: error.is_permanent(),
            kind: Some(error.kind()),
            code: None,
        }
    }

    pub(crate) fn into_error(self) -> Error {
        let error = match self.code {
            Some(code) => Error::from(code.with_message(self.message)),
            None => Error::from(self.message),
        };
        let error = error.with_kind(self.kind.unwrap_or(FailureKind::Error));
        if self.is_permanent { error.permanent() } else { error }
    }
}
