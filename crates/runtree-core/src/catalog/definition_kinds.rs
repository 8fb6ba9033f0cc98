//! The interface that activities, inboxes and triggers implement for the catalog.

use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{
    inbox::Inbox,
    schema::RecordKind,
    trigger::Trigger,
    types::{Definition, HumanDuration, Id, format_rate},
};

/// A longer calendar is described by its length and a digest, to keep a diff readable. The
/// description is hashed, so this value must not change.
const MAX_LISTED_DATES: usize = 4;

/// A kind of definition that the catalog stores.
pub trait CatalogDefinition: Clone + Serialize + DeserializeOwned {
    const RECORD_KIND: RecordKind;
    /// Whether a worker may register it without any configuration file. If so, pruning removes it
    /// only if an apply wrote it.
    const HAS_CODE: bool = false;

    /// Builds a definition with the default settings.
    fn build_default() -> Self;
    /// Returns the value of [`CatalogChange::kind`](super::Change::kind).
    fn get_kind_label(&self) -> &'static str;
    fn get_name(&self) -> &str;
    fn get_uuid(&self) -> Option<Uuid> {
        None
    }
    /// Returns each setting's label and value. Two definitions differ only if these do.
    ///
    /// The result is hashed and the digest is stored, so the labels, their order and the format of
    /// the values must stay the same byte for byte. List a new setting in `LATER_SETTINGS`.
    fn describe_settings(&self) -> Vec<(&'static str, String)>;
}

fn format_optional(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

fn format_list(values: impl Iterator<Item = impl ToString>) -> String {
    let values: Vec<_> = values.map(|value| value.to_string()).collect();
    format_optional((!values.is_empty()).then(|| values.join(", ")))
}

impl CatalogDefinition for Definition {
    const RECORD_KIND: RecordKind = RecordKind::Activity;
    const HAS_CODE: bool = true;

    fn build_default() -> Self {
        Self::new("")
    }

    fn get_kind_label(&self) -> &'static str {
        if self.flow.is_some() { "flow" } else { "activity" }
    }

    fn get_name(&self) -> &str {
        &self.name
    }

    fn get_uuid(&self) -> Option<Uuid> {
        self.id
    }

    fn describe_settings(&self) -> Vec<(&'static str, String)> {
        let limit = self.limit.as_ref();
        let flow = self.flow.as_deref();
        vec![
            ("id", format_optional(self.id)),
            ("external", self.external.to_string()),
            ("manual", self.manual.to_string()),
            ("required", format!("{:?}", self.required)),
            ("attempts", self.retries.attempts.to_string()),
            ("backoff", HumanDuration(self.retries.backoff).to_string()),
            ("timeout", format_optional(self.timeout.map(HumanDuration))),
            ("recoveries", self.recoveries.to_string()),
            ("limit.running", format_optional(limit.map(|limit| limit.running))),
            ("limit.per", format_optional(limit.and_then(|limit| limit.per.as_ref()))),
            ("rate", format_optional(self.rate.map(format_rate))),
            (
                "keep_active",
                format_optional(
                    self.keep_active.map(|lifetime| format!("{lifetime:?}").to_lowercase()),
                ),
            ),
            ("idle_timeout", HumanDuration(self.idle_timeout).to_string()),
            ("hook_timeout", HumanDuration(self.hook_timeout).to_string()),
            ("each", format_optional(flow.map(|flow| &flow.each))),
            ("before", format_optional(flow.and_then(|flow| flow.before.as_ref()))),
            ("after", format_optional(flow.and_then(|flow| flow.after.as_ref()))),
            ("source", format_optional(flow.and_then(|flow| flow.source.as_ref()))),
            ("inbox", format_optional(flow.and_then(|flow| flow.inbox.as_ref()))),
            ("options", format_optional(flow.map(|flow| &flow.options))),
            ("suspend_after", format_optional(self.suspend_after.map(HumanDuration))),
            ("on_input_change", self.on_input_change.to_string()),
        ]
    }
}

impl CatalogDefinition for Inbox {
    const RECORD_KIND: RecordKind = RecordKind::Inbox;

    fn build_default() -> Self {
        Self::new("")
    }

    fn get_kind_label(&self) -> &'static str {
        "inbox"
    }

    fn get_name(&self) -> &str {
        &self.name
    }

    fn describe_settings(&self) -> Vec<(&'static str, String)> {
        let rules =
            self.rules.iter().map(|rule| format!("to {} when {:?}", rule.move_to, rule.when));
        vec![("rules", format_list(rules)), ("max_items", self.max_items.to_string())]
    }
}

impl CatalogDefinition for Trigger {
    const RECORD_KIND: RecordKind = RecordKind::Trigger;

    fn build_default() -> Self {
        Self::new("", "")
    }

    fn get_kind_label(&self) -> &'static str {
        "trigger"
    }

    fn get_name(&self) -> &str {
        &self.name
    }

    fn describe_settings(&self) -> Vec<(&'static str, String)> {
        let date_count = self.non_working_days.len();
        let mut dates = format_list(self.non_working_days.iter());
        if date_count > MAX_LISTED_DATES {
            dates =
                format!("{date_count} dates ({:.8})", Id::from_name_parts(&[&dates]).to_string());
        }
        vec![
            ("inbox", format_optional(self.inbox.as_ref())),
            ("cron", format_optional(self.cron.as_ref())),
            ("input", self.input.to_string()),
            ("activity", self.activity.clone()),
            ("timezone", self.timezone.clone()),
            ("weekend", format_list(self.weekend.iter())),
            ("non_working_days", dates),
            ("max_running", format_optional(self.max_running)),
            ("missed", self.missed.to_string()),
        ]
    }
}
