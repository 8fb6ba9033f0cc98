//! Adapts an activity's typed function to the engine's [`Handler`].

use std::panic::{self, AssertUnwindSafe};

use futures_util::FutureExt;
use runtree_core::Json;
use runtree_engine::worker::{AttemptError, Handler};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use crate::{client::Client, context::Context, error::Result};

/// Wraps `function` in a handler that decodes its input from JSON and encodes its output.
pub(crate) fn erase_types<I, O, R>(
    client: Client,
    function: impl Fn(Context, I) -> R + Send + Sync + 'static,
) -> Box<dyn Handler>
where
    I: DeserializeOwned,
    O: Serialize + 'static,
    R: Future<Output = Result<O>> + Send + 'static,
{
    Box::new(move |attempt, input: Json| match input.decode() {
        Ok(input) => {
            function(Context { attempt, client: client.clone() }, input).map(encode_output).boxed()
        }
        Err(error) => std::future::ready(Err(AttemptError::from_invalid_input(error))).boxed(),
    })
}

fn encode_output<O: Serialize>(output: Result<O>) -> Result<Json, AttemptError> {
    let output = output.map_err(|error| error.to_attempt_error())?;
    Ok(Json::encode(&output).map_err(|error| error.with_context("the output"))?)
}

/// Runs the blocking `function` on a dedicated thread, and propagates its panic, if any.
pub(crate) async fn run_on_thread<O: Send + 'static>(
    cx: Context,
    function: impl FnOnce() -> Result<O> + Send + 'static,
) -> Result<O> {
    let (result_sender, result_receiver) = oneshot::channel();
    let background_work_guard = cx.attempt.register_background_work();
    let span = tracing::Span::current();
    let thread_body = move || {
        let result = panic::catch_unwind(AssertUnwindSafe(|| span.in_scope(function)));
        // The receiver is dropped if the attempt has been stopped.
        let _ = result_sender.send(result);
        drop(background_work_guard);
    };
    cx.attempt.engine().config.runtime.spawner.spawn_blocking("activity", Box::new(thread_body))?;
    result_receiver.await?.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
