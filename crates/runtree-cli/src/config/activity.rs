//! The `[activity.NAME]` sections.

use std::path::Path;

use runtree::{Definition, HumanDuration, KeepActive, Limit, OnInputChange};
use runtree_core::types::parse_rate;
use runtree_subprocess::{OutputFormat, Program};
use serde::Deserialize;
use toml::Spanned;

use super::{
    error::ConfigError,
    implementation::{ConfiguredActivity, Implementation},
};

pub(super) const ACTIVITY_KEYS: &[&str] = &[
    "command",
    "manual",
    "id",
    "external",
    "required",
    "attempts",
    "backoff",
    "timeout",
    "recoveries",
    "output",
    "keep_active",
    "idle_timeout",
    "hook_timeout",
    "limit",
    "rate",
    "suspend_after",
    "on_input_change",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ActivitySection {
    command: Option<Vec<String>>,
    #[serde(default)]
    manual: bool,
    id: Option<Spanned<String>>,
    #[serde(default)]
    external: bool,
    #[serde(default)]
    required: Vec<String>,
    attempts: Option<u32>,
    backoff: Option<HumanDuration>,
    timeout: Option<HumanDuration>,
    recoveries: Option<u32>,
    #[serde(default)]
    output: OutputFormat,
    keep_active: Option<KeepActive>,
    idle_timeout: Option<HumanDuration>,
    hook_timeout: Option<HumanDuration>,
    limit: Option<Limit>,
    rate: Option<Spanned<String>>,
    suspend_after: Option<HumanDuration>,
    #[serde(default)]
    on_input_change: OnInputChange,
}

/// Creates a definition from the keys that activities and flows have in common.
pub(super) fn create_definition(
    name: &str,
    id: Option<Spanned<String>>,
    is_external: bool,
    timeout: Option<HumanDuration>,
) -> Result<Definition, ConfigError> {
    let mut definition = Definition::new(name.trim_start_matches('/'));
    if let Some(id) = id {
        let uuid = id.get_ref().parse().map_err(|_| {
            ConfigError::new(id.span(), format!("the id {:?} is not a UUID", id.get_ref()))
        })?;
        definition.id = Some(uuid);
    }
    definition.external = is_external;
    definition.timeout = timeout.map(|HumanDuration(duration)| duration);
    Ok(definition)
}

pub(super) fn build_activity(
    name: &str,
    section: Spanned<ActivitySection>,
    config_directory: &Path,
) -> Result<ConfiguredActivity, ConfigError> {
    let section_span = section.span();
    let section = section.into_inner();
    let create_error = |message: &str| {
        ConfigError::new(section_span.clone(), format!("activity `{name}`: {message}"))
    };

    let hook_timeout = section
        .hook_timeout
        .map_or(Definition::DEFAULT_HOOK_TIMEOUT, |HumanDuration(duration)| duration);
    let implementation = match section.command {
        None if section.manual => Implementation::DefinitionOnly,
        None => return Err(create_error("set `command`, or `manual = true`")),
        Some(_) if section.manual => {
            return Err(create_error("a manual activity cannot have a `command`"));
        }
        Some(command) if command.first().is_none_or(String::is_empty) => {
            return Err(create_error("`command` must start with the name of a program"));
        }
        Some(command) => Implementation::Program(Program {
            command,
            working_directory: config_directory.into(),
            output_format: section.output,
            hook_timeout,
        }),
    };

    let mut definition = create_definition(name, section.id, section.external, section.timeout)?;
    definition.manual = section.manual;
    definition.required = section.required;
    definition.keep_active = section.keep_active;
    definition.limit = section.limit;
    definition.hook_timeout = hook_timeout;
    definition.suspend_after = section.suspend_after.map(|HumanDuration(duration)| duration);
    definition.on_input_change = section.on_input_change;
    if let Some(attempts) = section.attempts {
        definition.retries.attempts = attempts;
    }
    if let Some(HumanDuration(backoff)) = section.backoff {
        definition.retries.backoff = backoff;
    }
    if let Some(recoveries) = section.recoveries {
        definition.recoveries = recoveries;
    }
    if let Some(HumanDuration(idle_timeout)) = section.idle_timeout {
        definition.idle_timeout = idle_timeout;
    }
    if let Some(rate_text) = section.rate {
        let rate = parse_rate(rate_text.get_ref())
            .map_err(|error| ConfigError::new(rate_text.span(), error))?;
        definition.rate = Some(rate);
    }
    definition.validate().map_err(|error| ConfigError::new(section_span, error))?;
    Ok(ConfiguredActivity { definition, implementation })
}
