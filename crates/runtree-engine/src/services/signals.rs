//! Sends signals.

use std::sync::Arc;

use runtree_core::{Code, Definition, Id, Json, Trace, limits, signal::SendSignal};
use serde::{Deserialize, Serialize};

use super::catalog::{ActivityTarget, Catalog};
use crate::{Result, engine::Engine, trace, view::RunId};

/// The run that a signal is for.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a request has only one, for a short time")]
pub enum SignalTarget {
    /// The run with this id, or its latest retry.
    Run(RunId),
    /// The root that was, or will be, submitted with an idempotency key, or its latest retry.
    Key {
        /// The root's activity.
        activity: ActivityTarget,
        /// The root's idempotency key.
        run_key: String,
    },
}

/// A request to send a signal. Create it with [`SignalRequest::new`], then set the optional fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SignalRequest {
    /// The recipient.
    pub target: SignalTarget,
    /// The signal's name.
    pub name: String,
    /// The signal's value.
    pub value: Json,
    /// The idempotency key: a run receives one signal for each name and key.
    pub key: Option<String>,
    /// The scope in which the name of the target's activity is resolved.
    pub scope: Option<String>,
    trace: Option<Trace>,
}

impl SignalRequest {
    /// Creates a request with no idempotency key, in the current trace.
    pub fn new(target: SignalTarget, name: impl Into<String>, value: Json) -> Self {
        Self {
            target,
            name: name.into(),
            value,
            key: None,
            scope: None,
            trace: trace::get_current_trace(),
        }
    }

    /// Links the signal to its publisher's trace. A malformed `traceparent` is ignored.
    pub fn continue_trace(&mut self, traceparent: &str, tracestate: &str) {
        self.trace = Trace::parse(traceparent, tracestate);
    }
}

/// The result of sending a signal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct SignalReceipt {
    /// The recipient. For a key that no run has yet, the id that its run will have.
    pub run: RunId,
    /// A signal with the same name and idempotency key was sent before, so this one was dropped.
    pub duplicate: bool,
}

#[derive(Clone)]
pub struct SignalService {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
}

impl SignalService {
    pub fn new(engine: Arc<Engine>, catalog: Arc<Catalog>) -> Self {
        Self { engine, catalog }
    }

    /// Sends a signal, and returns once it is durable.
    pub async fn send_signal(&self, request: SignalRequest) -> Result<SignalReceipt> {
        self.commit_signal(request, false).await
    }

    /// Sends a signal on behalf of another service. Only `external` activities are allowed.
    pub async fn accept_signal(&self, request: SignalRequest) -> Result<SignalReceipt> {
        self.commit_signal(request, true).await
    }

    async fn find_external_activity(&self, address: &str) -> Result<Definition> {
        let definitions =
            self.catalog.find_external_activities([address].into_iter().collect()).await?;
        definitions[address].clone().map_err(|error| match error.code() {
Code::NotExternal => Code::NotExternal.with_message(format!("`{address}` is not marked `external`, so other services may not send signals to its runs")),
_ => error,
})
    }

    async fn resolve_target(&self, request: &SignalRequest, is_external: bool) -> Result<Id> {
        match &request.target {
            SignalTarget::Run(run_id) => {
                if is_external {
                    let activity = &self.engine.reader.read_run(run_id.to_raw()).await?.activity;
                    // The error does not name the activity, which the sender may not be allowed to know.
                    self.find_external_activity(activity).await.map_err(|error| match error.code() {
Code::NotExternal | Code::UnknownActivity => Code::NotExternal.with_message(format!("the activity of run {run_id} is not marked `external`, so other services may not send signals to it")),
_ => error,
})?;
                }
                Ok(run_id.to_raw())
            }
            SignalTarget::Key { activity, run_key } => {
                limits::validate_key(run_key)
                    .map_err(|error| error.with_context("the run's key"))?;
                let scope = request.scope.as_deref().unwrap_or_default();
                let definition = if is_external {
                    self.find_external_activity(activity.get_written_name()).await?
                } else {
                    self.catalog.resolve_target(activity, scope).await?.into_owned()
                };
                if definition.manual || definition.flow.is_some() {
                    return Err(Code::InvalidInput.with_message(format!(
                        "`{}` has no code, because it is a flow or is manual, so it cannot receive a signal",
                        definition.name
                    )));
                }
                Ok(Id::from_root_key(&self.catalog.get_first_name(&definition).await?, run_key))
            }
        }
    }

    async fn commit_signal(
        &self,
        request: SignalRequest,
        is_external: bool,
    ) -> Result<SignalReceipt> {
        let engine = &self.engine;
        limits::validate_name(&request.name).map_err(|error| error.with_context("the signal"))?;
        let value_bytes = request.value.as_str().len();
        limits::validate_payload_size(
            "the signal's value",
            value_bytes,
            engine.namespace.get_max_payload(),
        )?;
        if let Some(key) = &request.key {
            limits::validate_key(key)?;
        }
        let run_id = self.resolve_target(&request, is_external).await?;
        engine.admit(value_bytes).await?;
        let name = Arc::<str>::from(request.name);
        let command = SendSignal {
            run_id,
            is_addressed_by_key: matches!(request.target, SignalTarget::Key { .. }),
            name: name.clone(),
            value: request.value,
            // A commit whose response was lost may be applied again.
            key: request.key.unwrap_or_else(|| engine.ids.generate_id().to_string()),
        };
        let sent = engine.committer.commit_with_timeout(run_id.shard(), command).await?;
        if let Some(run) = sent.run.as_ref().filter(|_| !sent.is_duplicate) {
            trace::record_signal_span(run, &name, request.trace.as_ref());
        }
        let run = RunId::new(sent.run.map_or(run_id, |run| run.id));
        Ok(SignalReceipt { run, duplicate: sent.is_duplicate })
    }
}
