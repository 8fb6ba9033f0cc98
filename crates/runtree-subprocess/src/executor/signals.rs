//! Sends signals, and waits for them.

use runtree::{Code, Json, Problem, SendSignal};

use super::{Caller, convert_error};
use crate::protocol::{OperationResult, SendSignalRequest, SignalWaitRequest, encode_value};

impl Caller<'_> {
    pub(super) async fn wait_for_signal(self, request: SignalWaitRequest) -> OperationResult {
        let SignalWaitRequest { name, timeout } = request;
        let wait = self.require_context("signal wait")?.wait_for_signal::<Json>(&name);
        let Some(timeout) = timeout else {
            return encode_value(wait.await.map_err(convert_error)?);
        };
        match wait.timeout(timeout.0).await.map_err(convert_error)? {
            Some(value) => encode_value(value),
            None => Err(Code::Unreachable
                .with_message(format!("still waiting for the signal `{name}` after {timeout}"))),
        }
    }

    pub(super) async fn send_signal(self, request: SendSignalRequest) -> OperationResult {
        let SendSignalRequest { ids, activity, run_key, name, input, key } = request;
        let value = input.unwrap_or_else(Json::null);
        match (self, &ids[..], activity.as_deref(), run_key.as_deref()) {
            (Self::Client(client), [run_id], None, None) => {
                send_with_key(client.send_signal(*run_id, &name, value), key).await
            }
            (Self::Client(client), [], Some(activity), Some(run_key)) => {
                send_with_key(client.send_signal_by_key(activity, run_key, &name, value), key).await
            }
            (Self::Run(context), [run_id], None, None) => {
                send_with_key(context.send_signal(*run_id, &name, value), key).await
            }
            (Self::Run(context), [], Some(activity), Some(run_key)) => {
                send_with_key(context.send_signal_by_key(activity, run_key, &name, value), key)
                    .await
            }
            _ => Err(Code::InvalidInput.with_message(
                "send_signal needs either one run id in `ids`, or both `activity` and `run_key`",
            )),
        }
    }
}

async fn send_with_key<E>(mut signal: SendSignal<E>, key: Option<String>) -> OperationResult
where
    E: From<Problem> + Into<runtree::Error>,
{
    if let Some(key) = key {
        signal = signal.key(key);
    }
    encode_value(signal.await.map_err(|error| convert_error(error.into()))?)
}
