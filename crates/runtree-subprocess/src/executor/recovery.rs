//! Retries runs that have ended, and resumes runs that a replay mismatch has blocked.

use runtree::{Code, Problem};

use super::{Caller, get_first_id};
use crate::protocol::{OperationResult, ResumeRequest, RetryRequest, encode_value};

impl Caller<'_> {
    /// A run has one retry, so a replay of this operation repeats nothing.
    pub(super) async fn retry_run(self, request: RetryRequest) -> OperationResult {
        let run_id = get_first_id("retry", &request.ids)?;
        encode_value(self.client().retry(run_id).mode(request.mode).await?)
    }

    pub(super) async fn resume_run(self, request: ResumeRequest) -> OperationResult {
        let run_id = get_first_id("resume", &request.ids)?;
        let client = self.client();
        let resume = client.resume(run_id, request.decision);
        let Self::Run(context) = self else { return encode_value(resume.await?) };
        // A replay would find the run unblocked, so the result is recorded. A rejection is recorded
        // as a value, because a step's failure would lose its code.
        let record_result = || async {
            match resume.await {
                Err(error) if error.is_transient() => Err(error.into()),
                result => Ok(result.map(drop)),
            }
        };
        let result: Result<(), Problem> = context
            .step(&format!("runtree resume {run_id}"), record_result)
            .await
            .map_err(|error| {
                let create_transient_error = || Code::Unreachable.with_message(error.to_string());
                error.downcast_ref().cloned().unwrap_or_else(create_transient_error)
            })?;
        result?;
        encode_value(client.show(run_id).await?)
    }
}
