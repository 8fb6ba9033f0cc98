//! Executes the operations of the protocol, on a client or on behalf of a run.

mod recovery;
mod signals;
mod waits;

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree::{Client, Code, Context, HumanDuration, Json, Problem, Push, Request, RunId};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::protocol::{
    CompleteRequest, GetParamRequest, Operation, OperationResult, Priority, ProgressRequest,
    PushRequest, QueueCondition, RunIds, SetParamRequest, SubmitRequest, encode_value,
};

/// The number of runs that `show` reads concurrently.
const MAX_CONCURRENT_READS: usize = 64;

/// The party on whose behalf an operation is executed.
#[derive(Clone, Copy)]
pub enum Caller<'a> {
    /// A process outside any activity. The runs that it submits are roots.
    Client(&'a Client),
    /// A running attempt. The runs that it submits are its children.
    Run(&'a Context),
}

impl<'a> Caller<'a> {
    /// Executes `operation`, and returns its result as JSON. `next` and the operations of a step are
    /// errors, since only the socket server implements them.
    pub async fn execute_operation(self, operation: Operation) -> Result<Box<RawValue>, Problem> {
        let client = self.client();
        match operation {
            Operation::Start(request) => self.start_runs(request).await,
            Operation::Call(request) => self.call_activity(request).await,
            Operation::Queue { request, condition } => self.queue_run(request, condition).await,
            Operation::Wait(request) => self.wait_for_runs(request).await,
            Operation::WaitAny(request) => self.wait_for_any_run(request).await,
            Operation::Sleep(request) => self.sleep(request).await,
            Operation::WaitForSignal(request) => self.wait_for_signal(request).await,
            Operation::SendSignal(request) => self.send_signal(request).await,
            Operation::Retry(request) => self.retry_run(request).await,
            Operation::Resume(request) => self.resume_run(request).await,
            Operation::Progress(ProgressRequest { done, total }) => {
                self.require_context("progress")?.progress(done, total);
                encode_value(())
            }
            Operation::Show(RunIds { ids }) => get_runs(client, ids).await,
            Operation::Logs(RunIds { ids }) => {
                encode_value(client.logs(get_first_id("logs", &ids)?).await?)
            }
            Operation::Cancel(RunIds { ids }) => {
                encode_value(client.cancel(get_first_id("cancel", &ids)?).await?)
            }
            Operation::Complete(request) => complete_run(client, request).await,
            Operation::GetParam(request) => self.get_param(request).await,
            Operation::SetParam(request) => self.set_param(request).await,
            Operation::Flow => self.get_flow_run().await,
            Operation::Push(request) => self.push_items(request).await,
            Operation::BeginStep(_) => {
                Err(Code::WrongStatus.with_message("`begin_step` works only on a worker's socket"))
            }
            Operation::EndStep(_) => Err(Code::WrongStatus
                .with_message("`end_step` needs an earlier `begin_step` on the same connection")),
            Operation::Next(_) => {
                Err(Code::WrongStatus.with_message("`next` works only on a worker's socket"))
            }
        }
    }

    fn client(self) -> &'a Client {
        match self {
            Self::Client(client) => client,
            Self::Run(context) => context.client(),
        }
    }

    /// Returns the run's context. For a client, the error refers to the operation as `description`.
    fn require_context(self, description: &str) -> Result<&'a Context, Problem> {
        match self {
            Self::Run(context) => Ok(context),
            Self::Client(_) => Err(Code::WrongStatus
                .with_message(format!("{description} works only inside an activity"))),
        }
    }

    async fn start_runs(self, mut request: SubmitRequest) -> OperationResult {
        let input = request.input.take().unwrap_or_else(Json::null);
        let inputs = request.inputs.take();
        let activity = request.activity.as_str();
        match (self, inputs) {
            (Self::Client(client), None) => {
                encode_value(submit_with_options(client.start(activity, input), &request).await?)
            }
            (Self::Client(client), Some(inputs)) => encode_value(
                submit_with_options(client.start_all(activity, inputs), &request).await?,
            ),
            (Self::Run(context), None) => {
                encode_value(submit_with_options(context.start(activity, input), &request).await?)
            }
            (Self::Run(context), Some(inputs)) => encode_value(
                submit_with_options(context.start_all(activity, inputs), &request).await?,
            ),
        }
    }

    async fn call_activity(self, mut request: SubmitRequest) -> OperationResult {
        let input = request.input.take().unwrap_or_else(Json::null);
        let inputs = request.inputs.take();
        let activity = request.activity.as_str();
        match (self, inputs) {
            (Self::Client(client), None) => {
                encode_value(submit_with_options(client.call(activity, input), &request).await?)
            }
            (Self::Client(client), Some(inputs)) => encode_value(
                submit_with_options(client.call_all(activity, inputs), &request).await?,
            ),
            (Self::Run(context), None) => {
                encode_value(submit_with_options(context.call(activity, input), &request).await?)
            }
            (Self::Run(context), Some(inputs)) => encode_value(
                submit_with_options(context.call_all(activity, inputs), &request).await?,
            ),
        }
    }

    async fn queue_run(
        self,
        mut request: SubmitRequest,
        QueueCondition { after, when }: QueueCondition,
    ) -> OperationResult {
        if request.inputs.is_some() {
            return Err(Code::InvalidInput.with_message("queue takes one `input`, not `inputs`"));
        }
        let input = request.input.take().unwrap_or_else(Json::null);
        let activity = request.activity.as_str();
        if let Self::Run(context) = self
            && after.is_none_or(|parent_id| parent_id == context.id())
        {
            let builder = context.queue(activity, input).when(when);
            return encode_value(submit_with_options(builder, &request).await?.id());
        }
        let Some(parent_id) = after else {
            return Err(
                Code::InvalidInput.with_message("outside an activity, queue needs --after ID")
            );
        };
        match self {
            Self::Client(client) => {
                let builder = client.queue(activity, input, parent_id).when(when);
                encode_value(submit_with_options(builder, &request).await?)
            }
            Self::Run(context) => {
                let builder = context.queue_after(activity, input, parent_id).when(when);
                encode_value(submit_with_options(builder, &request).await?)
            }
        }
    }

    async fn push_items(self, request: PushRequest) -> OperationResult {
        let PushRequest { inbox, input, inputs, key } = request;
        match (self, inputs) {
            (Self::Client(client), None) => push_with_key(client.push(&inbox, input), key).await,
            (Self::Client(client), Some(items)) => {
                push_with_key(client.push_all(&inbox, items), key).await
            }
            (Self::Run(context), None) => push_with_key(context.push(&inbox, input), key).await,
            (Self::Run(context), Some(items)) => {
                push_with_key(context.push_all(&inbox, items), key).await
            }
        }
    }

    async fn get_param(self, GetParamRequest { ids, key }: GetParamRequest) -> OperationResult {
        let run_id = match ids.first() {
            Some(run_id) => *run_id,
            None => self.require_context("params without --run")?.id(),
        };
        let mut params = self.client().get_params(run_id).await?;
        match key {
            Some(key) => encode_value(params.remove(&key)),
            None => encode_value(params),
        }
    }

    async fn set_param(self, request: SetParamRequest) -> OperationResult {
        let SetParamRequest { ids, key, value } = &request;
        if let Some(run_id) = ids.first() {
            self.client().set_param(*run_id, key, value).await?;
        } else {
            let context = self.require_context("params without --run")?;
            context.set_param(key, value).await.map_err(convert_error)?;
        }
        encode_value(())
    }

    async fn get_flow_run(self) -> OperationResult {
        let context = self.require_context("flow progress without an id")?;
        match context.flow().await.map_err(convert_error)? {
            Some(flow_run) => encode_value(flow_run),
            None => Err(Code::WrongStatus.with_message("this run is not part of a flow")),
        }
    }
}

/// Applies the options of `request` to `builder`, and awaits it. It ignores the activity and the
/// input of `request`, which `builder` already has.
pub async fn submit_with_options<T, E, const IS_QUEUED: bool>(
    mut builder: Request<T, E, IS_QUEUED>,
    request: &SubmitRequest,
) -> Result<T, Problem>
where
    T: 'static,
    E: From<Problem> + Into<runtree::Error>,
{
    if let Some(key) = &request.key {
        builder = builder.key(key);
    }
    if let Some(HumanDuration(delay)) = request.delay {
        builder = builder.delay(delay);
    }
    if let Some(HumanDuration(timeout)) = request.timeout {
        builder = builder.timeout(timeout);
    }
    if request.priority == Priority::High {
        builder = builder.priority();
    }
    if let Some(scope) = &request.scope {
        builder = builder.scope(scope);
    }
    if request.share_params {
        builder = builder.share_params();
    }
    if request.detached {
        builder = builder.detached();
    }
    builder.await.map_err(|error| convert_error(error.into()))
}

async fn get_runs(client: &Client, run_ids: Vec<RunId>) -> OperationResult {
    let reads = stream::iter(run_ids).map(|run_id| client.show(run_id));
    let runs: Vec<_> = reads.buffered(MAX_CONCURRENT_READS).try_collect().await?;
    encode_value(runs)
}

async fn complete_run(client: &Client, request: CompleteRequest) -> OperationResult {
    let run_id = get_first_id("complete", &request.ids)?;
    let result = match request.error {
        Some(failure) => Err(failure.message),
        None => Ok(request.output.unwrap_or_else(Json::null)),
    };
    encode_value(client.complete(run_id, result).await?)
}

async fn push_with_key<T, E>(mut push: Push<T, E>, key: Option<String>) -> OperationResult
where
    T: Serialize + 'static,
    E: From<Problem> + Into<runtree::Error>,
{
    if let Some(key) = key {
        push = push.key(&key);
    }
    encode_value(push.await.map_err(|error| convert_error(error.into()))?)
}

fn get_first_id(operation_name: &str, run_ids: &[RunId]) -> Result<RunId, Problem> {
    run_ids.first().copied().ok_or_else(|| {
        Code::InvalidInput.with_message(format!("{operation_name} needs one run id in `ids`"))
    })
}

/// Extracts the coded error from an activity's `error`. Any other error becomes `invalid_input`.
fn convert_error(error: runtree::Error) -> Problem {
    error
        .downcast_ref()
        .cloned()
        .unwrap_or_else(|| Code::InvalidInput.with_message(error.to_string()))
}
