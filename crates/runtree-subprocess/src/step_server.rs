//! Serves a step. The requests on its connection between `begin_step` and `end_step` take the place
//! of the function of [`Context::step`].

use runtree::{Context, Json, Problem};
use tokio::sync::Notify;

use crate::{
    connection::{Connection, Disconnected, must_withhold_responses},
    protocol::{FailureReport, Operation, ResultReport, StepState, StepStatus, encode_value},
};

/// Responds to `begin_step` and, unless the step has a recorded result, to the requests up to
/// `end_step`. If the peer disconnects before `end_step`, nothing is recorded.
pub(crate) async fn serve_step(
    connection: &mut Connection<'_>,
    context: &Context,
    step_name: &str,
) -> Result<(), Disconnected> {
    let disconnected = Notify::new();
    let function = async {
        match serve_until_end_step(connection, step_name).await {
            Ok(report) => report.into_result(),
            Err(Disconnected) => {
                // Any return value would be recorded, so the step's future is dropped instead.
                disconnected.notify_one();
                std::future::pending().await
            }
        }
    };
    let result: runtree::Result<Json> = tokio::select! {
        result = context.step(step_name, || function) => result,
        () = disconnected.notified() => return Err(Disconnected),
    };
    if must_withhold_responses(context) {
        return Err(connection.wait_for_disconnect().await);
    }
    let state = match result {
        Ok(output) => Ok(StepState { output, ..StepState::new(StepStatus::Succeeded) }),
        // A recorded failure has only a message, so a `Problem` means that the step was rejected.
        Err(error) => match error.downcast_ref::<Problem>() {
            Some(rejection) => Err(rejection.clone()),
            None => Ok(StepState {
                error: Some(FailureReport::from_error(&error)),
                ..StepState::new(StepStatus::Failed)
            }),
        },
    };
    connection.send_response(state.and_then(encode_value)).await
}

/// Tells the program to execute the step, and returns the result that it reports.
async fn serve_until_end_step(
    connection: &mut Connection<'_>,
    step_name: &str,
) -> Result<ResultReport, Disconnected> {
    connection.send_response(encode_value(StepState::new(StepStatus::Running))).await?;
    loop {
        let mut request = connection.read_request().await?;
        if let Operation::EndStep(report) = request.operation {
            return Ok(report);
        }
        request.step_name = Some(step_name.into());
        connection.serve_request(request).await?;
    }
}
