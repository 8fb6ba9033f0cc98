//! The findings of the checks.

use runtree_core::Code;
use runtree_engine::Result;
use serde::Serialize;

/// The result of one check of [`doctor`](crate::doctor()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The name of the check, such as `redis`.
    pub check: &'static str,
    /// The severity.
    pub level: Severity,
    /// A description of what the check found.
    pub detail: String,
    /// The suggested fix, or `None` if `level` is [`Severity::Ok`]. Its JSON name is `mend`.
    #[serde(rename = "mend")]
    pub fix: Option<&'static str>,
}

/// The severity of a [`Finding`], in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// The check passed.
    Ok,
    /// Runs still execute, but an operator should investigate.
    Warning,
    /// Runs are blocked, or could be lost.
    Fault,
    /// A server does not respond.
    Unreachable,
}

/// Whether the checks that depend on a server can run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Usability {
    Usable,
    Unusable,
}

/// Collects findings in the order of the checks.
#[derive(Default)]
pub(super) struct Report {
    findings: Vec<Finding>,
}

impl Report {
    pub fn add_ok(&mut self, check: &'static str, detail: impl ToString) {
        self.findings.push(Finding {
            check,
            level: Severity::Ok,
            detail: detail.to_string(),
            fix: None,
        });
    }

    pub fn add_issue(
        &mut self,
        check: &'static str,
        level: Severity,
        detail: impl ToString,
        fix: &'static str,
    ) {
        self.findings.push(Finding { check, level, detail: detail.to_string(), fix: Some(fix) });
    }

    /// Returns the value of `result`, or adds a finding for its error and returns `None`.
    pub fn record_error<T>(
        &mut self,
        check: &'static str,
        result: Result<T>,
        fix: &'static str,
    ) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                let level = match error.code() {
                    Code::Unreachable => Severity::Unreachable,
                    _ => Severity::Fault,
                };
                self.add_issue(check, level, error, fix);
                None
            }
        }
    }

    pub fn into_findings(self) -> Vec<Finding> {
        self.findings
    }
}
