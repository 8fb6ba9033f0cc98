//! The definition of an activity, as the catalog stores it. Fields are stored by position: add new
//! ones last.

use std::{collections::HashMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{
    Code, FlowPlan, Json, KeepActive, Limit, OnInputChange, Problem, Rate, Retries, limits,
};

/// An activity's name and settings. The worker that executes a run applies its own definition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Definition {
    /// At most 128 bytes. Spaces, dots and any script are allowed.
    pub name: String,
    /// Identifies the activity as its name does, and stays the same across renames.
    pub id: Option<Uuid>,
    /// Whether other services may start the activity. Default: false.
    pub external: bool,
    /// Fields of the input that must be present and not blank.
    pub required: Vec<String>,
    /// How failed attempts are retried.
    pub retries: Retries,
    /// The maximum duration of one attempt, including its waits. Default: none.
    pub timeout: Option<Duration>,
    /// How many times a run that crashes its worker is executed again. 0 means at most once.
    /// Default: 3.
    pub recoveries: u32,
    /// Whether the activity has no code, so that a run stays pending until a client completes it.
    /// Default: false.
    pub manual: bool,
    /// The flow's activities and options, if the activity is a flow.
    pub flow: Option<Box<FlowPlan>>,
    /// The concurrency limit across all workers. Default: none.
    pub limit: Option<Limit>,
    /// The rate limit on attempts across all workers. Default: none.
    pub rate: Option<Rate>,
    /// The lifetime of an instance of the activity. Default: one run.
    pub keep_active: Option<KeepActive>,
    /// How long an instance in the worker's pool may be idle. Default: 5 minutes.
    pub idle_timeout: Duration,
    /// The maximum duration of `load`, `init`, `term` or `unload`. Default: 1 minute.
    pub hook_timeout: Duration,
    /// How long a run waits in a worker before it is suspended. Default: none.
    #[serde(default)]
    pub suspend_after: Option<Duration>,
    /// What a run does when it requests a child with a changed input. Default: block.
    #[serde(default)]
    pub on_input_change: OnInputChange,
}

impl Definition {
    /// The default for [`Definition::recoveries`].
    pub const DEFAULT_RECOVERIES: u32 = 3;
    /// The default for [`Definition::idle_timeout`].
    pub const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_mins(5);
    /// The default for [`Definition::hook_timeout`].
    pub const DEFAULT_HOOK_TIMEOUT: Duration = Duration::from_mins(1);

    /// Creates a definition with the default settings.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            id: None,
            external: false,
            required: Vec::new(),
            retries: Retries::DEFAULT,
            timeout: None,
            recoveries: Self::DEFAULT_RECOVERIES,
            manual: false,
            flow: None,
            limit: None,
            rate: None,
            keep_active: None,
            idle_timeout: Self::DEFAULT_IDLE_TIMEOUT,
            hook_timeout: Self::DEFAULT_HOOK_TIMEOUT,
            suspend_after: None,
            on_input_change: OnInputChange::Block,
        }
    }

    /// Fails if the name is invalid, or a setting is out of range or conflicts with another.
    pub fn validate(&self) -> Result<(), Problem> {
        limits::validate_name(&self.name)?;
        self.validate_settings().map_err(|message| {
            Code::InvalidSetting.with_message(format!("activity `{}`: {message}", self.name))
        })
    }

    fn validate_settings(&self) -> Result<(), String> {
        if self.retries.attempts == 0 {
            return Err("attempts must be at least 1, got 0".into());
        }
        for (setting, timeout) in [
            ("timeout", self.timeout),
            ("idle_timeout", Some(self.idle_timeout)),
            ("hook_timeout", Some(self.hook_timeout)),
        ] {
            if timeout == Some(Duration::ZERO) {
                return Err(format!("{setting} must be greater than 0s, got 0s"));
            }
        }
        if let Some(limit) = &self.limit {
            limit.validate()?;
        }
        if let Some(rate) = self.rate {
            rate.validate()?;
        }
        if self.suspend_after.is_some() && self.recoveries == 0 {
            return Err("suspend_after cannot be set with recoveries = 0, because a suspended run executes its code again".into());
        }
        let has_no_code = self.manual || self.flow.is_some();
        if has_no_code && (self.is_limited() || self.keep_active.is_some()) {
            return Err("it has no code, because it is manual or a flow, so it cannot set limit, \
                        rate or keep_active"
                .into());
        }
        if self.flow.as_ref().is_some_and(|flow| flow.inbox.is_some() && flow.source.is_some()) {
            return Err("a flow can set `inbox` or `source`, not both".into());
        }
        Ok(())
    }

    /// Whether the activity has a concurrency limit or a rate limit.
    pub(crate) fn is_limited(&self) -> bool {
        self.limit.is_some() || self.rate.is_some()
    }

    /// Fails if a field in [`Definition::required`] is absent, null or blank in `input`.
    pub fn validate_input(&self, input: &Json) -> Result<(), Problem> {
        if self.required.is_empty() {
            return Ok(());
        }
        let fields: HashMap<String, &RawValue> =
            serde_json::from_str(input.as_str()).unwrap_or_default();
        let mut missing_fields = Vec::new();
        for name in &self.required {
            if fields.get(name).is_none_or(|value| is_null_or_blank(value)) {
                missing_fields.push(format!("`{name}`"));
            }
        }
        if missing_fields.is_empty() {
            return Ok(());
        }
        Err(Code::InvalidInput.with_message(format!(
            "`{}` requires an input object with {}, present and not blank",
            self.name,
            missing_fields.join(" and ")
        )))
    }
}

fn is_null_or_blank(value: &RawValue) -> bool {
    serde_json::from_str::<Option<String>>(value.get())
        .is_ok_and(|text| text.is_none_or(|text| text.trim().is_empty()))
}

/// Returns the part of `name` before its last `/`, which is empty for the top-level scope.
pub fn get_name_scope(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(scope, _)| scope)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn required_inputs_must_be_present_and_not_blank() {
        let definition = Definition { required: vec!["a".into()], ..Definition::new("x") };
        let is_valid = |text: &str| definition.validate_input(&text.parse().unwrap()).is_ok();
        for input in [r#"{"a":0}"#, r#"{"a":false}"#, r#"{"a":"x"}"#, r#"{"a":[]}"#] {
            assert!(is_valid(input), "{input}");
        }
        for input in ["null", "[]", "{}", r#"{"a":null}"#, r#"{"a":" \t"}"#, r#"{"A":1}"#] {
            assert!(!is_valid(input), "{input}");
        }
    }
}
