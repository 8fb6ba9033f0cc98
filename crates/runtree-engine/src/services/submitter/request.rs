//! A request for runs, and its validation.

use std::{sync::Arc, time::Duration};

use runtree_core::{
    Code, FlowRole, Id, IdempotencyKey, Json, Problem, RunMetadata, Trace, When,
    flow::build_flow_run, get_name_scope, lifecycle::NewRun, limits, to_millis,
};

use super::Submitter;
use crate::{services::catalog::ActivityTarget, trace};

/// A request for one run of `target` for each of `inputs`.
#[derive(Clone)]
pub struct SubmitRequest {
    pub target: ActivityTarget,
    pub inputs: Vec<Json>,
    /// Whether the operation takes a list of inputs. If so, keys and errors are numbered by input.
    pub is_batch: bool,
    pub key: Option<String>,
    pub delay: Duration,
    pub is_high_priority: bool,
    pub timeout: Option<Duration>,
    pub is_detached: bool,
    pub when: When,
    /// The trace context of the caller.
    pub trace: Option<Trace>,
    pub scope: Option<Arc<str>>,
    pub shares_params: bool,
    /// For a flow: the caller stores its items separately from its input.
    pub will_store_items: bool,
    /// Set by a flow, which has checked the payload sizes and leaves the other checks to the run.
    pub skips_validation: bool,
    pub flow_role: Option<Box<FlowRole>>,
}

impl SubmitRequest {
    pub fn new(target: ActivityTarget, inputs: Vec<Json>, is_batch: bool) -> Self {
        Self {
            target,
            inputs,
            is_batch,
            key: None,
            delay: Duration::ZERO,
            is_high_priority: false,
            timeout: None,
            is_detached: false,
            when: When::default(),
            trace: trace::get_current_trace(),
            scope: None,
            shares_params: false,
            will_store_items: false,
            skips_validation: false,
            flow_role: None,
        }
    }
}

impl Submitter {
    /// Validates the whole of `request`, so that an error creates no run, and builds its runs
    /// without ids.
    pub async fn build_runs(&self, request: &SubmitRequest) -> Result<Vec<NewRun>, Problem> {
        let scope = request.scope.as_deref();
        if let Some(scope) = scope.filter(|scope| !scope.is_empty()) {
            limits::validate_name(scope).map_err(|error| error.with_context("the scope"))?;
        }
        let definition =
            self.catalog.resolve_target(&request.target, scope.unwrap_or_default()).await?;
        if !request.skips_validation {
            definition.validate()?;
        }
        if request.shares_params && request.is_detached {
            return Err(Code::InvalidInput.with_message(
                "a detached child cannot share parameters, since they belong to one run tree",
            ));
        }
        // A process that executes only its own runs registers nothing at startup.
        let needs_id_record = definition.id.is_some() && self.engine.scope.get().is_some();
        if definition.limit.is_some() || definition.rate.is_some() || needs_id_record {
            Box::pin(self.catalog.ensure_registered(&definition)).await?;
        }
        let activity_scope = get_name_scope(&definition.name);
        let mut plan = None;
        if let Some(unresolved_plan) = &definition.flow {
            let is_strict = matches!(request.target, ActivityTarget::Named(_));
            let plan_scope = scope.unwrap_or(activity_scope);
            plan = Some(
                Box::pin(self.catalog.resolve_flow_plan(unresolved_plan, plan_scope, is_strict))
                    .await?,
            );
        }
        // No worker applies the timeout of a manual activity or a flow, so the run must carry it.
        let timeout =
            request.timeout.or(definition.timeout.filter(|_| definition.manual || plan.is_some()));
        if let Some(key) = &request.key {
            limits::validate_key(key)?;
        }
        if request.timeout == Some(Duration::ZERO) {
            return Err(Code::InvalidInput.with_message("timeout must be greater than 0s, got 0s"));
        }
        let activity = Arc::<str>::from(&*definition.name);
        let build_run = |(index, input): (usize, &Json)| {
            let validate_input = || {
                if !request.skips_validation {
                    limits::validate_payload_size(
                        "the input",
                        input.as_str().len(),
                        self.engine.namespace.get_max_payload(),
                    )?;
                    definition.validate_input(input)?;
                }
                plan.clone()
                    .map(|plan| build_flow_run(plan, input, request.will_store_items))
                    .transpose()
            };
            let flow_run = validate_input().map_err(|error| {
                if request.is_batch { add_input_number(error, index) } else { error }
            })?;
            let extras = RunMetadata {
                scope: request.scope.clone().filter(|scope| **scope != *activity_scope),
                params_owner_id: request.shares_params.then(Id::default),
                is_manual: definition.manual,
                admission: definition
                    .build_admission_state(input, || self.engine.ids.generate_sequence_number()),
                flow_role: flow_run
                    .map(FlowRole::Flow)
                    .or_else(|| request.flow_role.as_deref().cloned()),
                ..RunMetadata::default()
            };
            let key = request
                .key
                .as_ref()
                .map(|key| limits::format_indexed_key(key, index, request.is_batch));
            if let Some(key) = &key {
                limits::validate_key(key)?;
            }
            let key = key.map(|key| IdempotencyKey::new(key, input));
            Ok(NewRun {
                key,
                is_high_priority: request.is_high_priority,
                delay_ms: to_millis(request.delay),
                timeout_ms: timeout.map(to_millis),
                metadata: extras.into_optional_box(),
                ..NewRun::new(Id::default(), activity.clone(), input.clone())
            })
        };
        request.inputs.iter().enumerate().map(build_run).collect()
    }
}

/// Prefixes `error` with the one-based number of the input at `index`.
pub fn add_input_number(error: Problem, index: usize) -> Problem {
    error.with_context(format_args!("input {}", index + 1))
}
