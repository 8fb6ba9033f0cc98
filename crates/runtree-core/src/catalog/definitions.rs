//! A set of definitions, and the validation of the references between them.

use super::{definition_kinds::CatalogDefinition, find_external_activity, resolve_activity};
use crate::{
    flow::{build_flow_run, check_flow_definition},
    inbox::Inbox,
    schema::NamespaceSettings,
    trigger::{Schedule, Trigger},
    types::{Code, Definition, HashSet, Millis, Problem, format_choices, get_name_scope},
};

type Result<T> = std::result::Result<T, Problem>;

/// A set of definitions to write to the catalog.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Definitions {
    /// Activities and flows.
    pub activities: Vec<Definition>,
    /// Inboxes, with their rules.
    pub inboxes: Vec<Inbox>,
    /// Triggers and schedules.
    pub triggers: Vec<Trigger>,
    pub(crate) settings: NamespaceSettings,
}

pub fn build_unknown_inbox_error<'a>(
    name: &str,
    inboxes: impl Iterator<Item = &'a Inbox>,
) -> Problem {
    let choices = format_choices("inboxes", name, inboxes.map(Inbox::get_name));
    Code::UnknownInbox.with_message(format!("no inbox `{name}` is declared{choices}"))
}

/// Checks that no name or UUID occurs twice in `definitions`.
fn check_unique_addresses(definitions: &[impl CatalogDefinition]) -> Result<()> {
    let mut addresses = HashSet::default();
    for definition in definitions {
        let uuid = definition.get_uuid().map(|uuid| uuid.to_string());
        for address in uuid.into_iter().chain([definition.get_name().into()]) {
            if let Some(duplicate) = addresses.replace(address) {
                let kind = definition.get_kind_label();
                return Err(Code::InvalidSetting
                    .with_message(format!("{kind} `{duplicate}` is registered twice")));
            }
        }
    }
    Ok(())
}

/// Prefixes `error` with the kind and the name of `definition`.
fn add_definition_context(error: Problem, definition: &impl CatalogDefinition) -> Problem {
    error.with_context(format_args!("{} `{}`", definition.get_kind_label(), definition.get_name()))
}

impl Definitions {
    /// Adds an activity or a flow.
    pub fn activity(mut self, activity: impl Into<Definition>) -> Self {
        self.activities.push(super::normalize_definition(activity));
        self
    }

    /// Adds an inbox.
    pub fn inbox(mut self, inbox: Inbox) -> Self {
        self.inboxes.push(inbox);
        self
    }

    /// Adds a trigger.
    pub fn trigger(mut self, trigger: Trigger) -> Self {
        self.triggers.push(trigger);
        self
    }

    /// Adds those of `retention`, `max_runs`, `max_bytes` and `max_payload` that `settings` gives
    /// explicitly. An apply stores them, even if they are lower than the stored ones.
    pub fn settings(mut self, settings: impl Into<NamespaceSettings>) -> Self {
        self.settings = settings.into();
        self
    }

    /// Validates each definition, and checks that no two of one kind share a name or a UUID.
    pub fn check(&self) -> Result<()> {
        self.activities.iter().try_for_each(check_flow_definition)?;
        self.inboxes.iter().try_for_each(Inbox::validate)?;
        self.triggers.iter().try_for_each(Trigger::validate)?;
        check_unique_addresses(&self.activities)?;
        check_unique_addresses(&self.inboxes)?;
        check_unique_addresses(&self.triggers)
    }

    /// Checks that the definitions in `written` refer only to definitions in `self`, which is the
    /// whole catalog. Unless `is_strict`, flows are not checked, and a trigger's activity is
    /// checked only if it is in `requested`, since another worker may register it later.
    pub(super) fn check_references(
        &self,
        written: &Self,
        requested: &Self,
        is_strict: bool,
        now: Millis,
    ) -> Result<()> {
        if is_strict {
            for activity in &written.activities {
                self.check_flow_references(activity)
                    .map_err(|error| add_definition_context(error, activity))?;
            }
        }
        for inbox in &written.inboxes {
            for rule in &inbox.rules {
                self.check_inbox_exists(&rule.move_to)
                    .map_err(|error| add_definition_context(error, inbox))?;
            }
        }
        for trigger in &written.triggers {
            let add_context = |error| add_definition_context(error, trigger);
            if let Some(inbox) = &trigger.inbox {
                self.check_consumed_inbox(inbox).map_err(add_context)?;
            }
            if trigger.cron.is_some() && Schedule::new(trigger)?.find_next_occurrence(now).is_none()
            {
                return Err(add_context(Code::InvalidSetting.with_message(
                    "none of its times falls on a date that exists and is a working day",
                )));
            }
            if is_strict
                || resolve_activity(requested.activities.iter(), "", &trigger.activity).is_ok()
            {
                self.check_trigger_target(trigger).map_err(add_context)?;
            }
        }
        Ok(())
    }

    /// If `definition` is a flow, checks the activities and the inbox that it refers to.
    fn check_flow_references(&self, definition: &Definition) -> Result<()> {
        let Some(mut plan) = definition.flow.clone() else { return Ok(()) };
        for name in plan.activity_names_mut() {
            resolve_activity(self.activities.iter(), get_name_scope(&definition.name), name)?;
        }
        if let Some(inbox) = &plan.inbox {
            self.check_consumed_inbox(inbox)?;
        }
        Ok(())
    }

    fn check_inbox_exists(&self, name: &str) -> Result<()> {
        if self.inboxes.iter().any(|inbox| inbox.name == name) {
            return Ok(());
        }
        Err(build_unknown_inbox_error(name, self.inboxes.iter()))
    }

    /// Checks that `inbox` has at most one consumer, and that it exists.
    fn check_consumed_inbox(&self, inbox: &str) -> Result<()> {
        let consumers = list_inbox_consumers(self, inbox);
        if consumers.len() > 1 {
            return Err(Code::InvalidSetting.with_message(format!(
                "an inbox can have only one consumer, but inbox `{inbox}` would be taken by {}; \
                 `runtree apply --prune` removes the definitions that are no longer in the file",
                consumers.join(" and ")
            )));
        }
        self.check_inbox_exists(inbox)
    }

    /// Checks that the activity of `trigger` is `external`, and that it accepts a schedule's input.
    fn check_trigger_target(&self, trigger: &Trigger) -> Result<()> {
        let add_choices = |error: Problem| {
            let external_names = self
                .activities
                .iter()
                .filter(|activity| activity.external)
                .map(Definition::get_name);
            let choices =
                format_choices("external activities and flows", &trigger.activity, external_names);
            error.code().with_message(format!("{error}{choices}"))
        };
        let target = find_external_activity(self.activities.iter(), &trigger.activity, false)
            .map_err(add_choices)?;
        if trigger.cron.is_none() {
            return Ok(());
        }
        match target.flow {
            Some(plan) => build_flow_run(*plan, &trigger.input, false).map(drop),
            None => target.validate_input(&trigger.input),
        }
    }
}

/// Returns the triggers and flows that consume `inbox`, as `trigger NAME` and `flow NAME`.
pub fn list_inbox_consumers(definitions: &Definitions, inbox: &str) -> Vec<String> {
    let mut consumers = Vec::new();
    for trigger in &definitions.triggers {
        if trigger.inbox.as_deref() == Some(inbox) {
            consumers.push(format!("trigger {}", trigger.name));
        }
    }
    for activity in &definitions.activities {
        if let Some(plan) = &activity.flow
            && plan.inbox.as_deref() == Some(inbox)
        {
            consumers.push(format!("flow {}", activity.name));
        }
    }
    consumers
}
