//! A definition's record in the catalog, and which of two definitions takes precedence.

use serde::{Deserialize, Serialize};

use super::{
    Applying, CatalogChange, ChangeAction, SettingChange, definition_kinds::CatalogDefinition,
};
use crate::types::{HashMap, Id, Millis};

/// The number of replaced definitions that a record recognizes, which bounds the record's size.
const MAX_EARLIER_DIGESTS: usize = 32;

/// Fields are stored by position: add new ones last, with a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct CatalogRecord<T> {
    pub definition: T,
    /// The first name that its UUID had. Idempotency keys are hashed with it, to survive a rename.
    pub first_name: String,
    pub recorded_at: Millis,
    /// When an apply wrote it, if one did.
    pub applied_at: Option<Millis>,
    /// Digests of the definitions that it has had, newest first.
    pub earlier_digests: Vec<Id>,
    /// Marks a tombstone.
    pub is_removed: bool,
    /// Only scheduled times after this one fire.
    pub schedule_start: Millis,
    /// Written by a process that executes only its own runs. Any other definition replaces it.
    #[serde(default)]
    pub is_provisional: bool,
}

/// The origin of a write to the catalog, which determines its precedence.
#[derive(Clone, Copy)]
pub enum WriteSource<'a> {
    Apply(Applying),
    /// A process at startup, with the time at which its definitions were written, if known.
    Process(Option<Millis>),
    /// A process that executes only its own runs. It replaces only provisional definitions.
    Provisional,
    /// The removal of the trigger with this name.
    RemoveTrigger(&'a str),
}

/// The settings that format 1 lacked, with their defaults, which a digest omits.
const LATER_SETTINGS: [(&str, &str); 2] = [("suspend_after", "none"), ("on_input_change", "block")];

/// The digest is stored, so the hash input must stay the same byte for byte.
fn compute_digest(definition: &impl CatalogDefinition) -> Id {
    let mut settings = definition.describe_settings();
    settings.retain(|(label, value)| !LATER_SETTINGS.contains(&(label, value)));
    Id::from_name_parts(&[&format!("{settings:?}")])
}

/// Compares `new` with `old`, or with the default settings if `old` is `None`.
fn diff_definitions<T: CatalogDefinition>(old: Option<&T>, new: &T) -> CatalogChange {
    let old_settings = match old {
        Some(old) => old.describe_settings(),
        None => T::build_default().describe_settings(),
    };
    let mut settings = Vec::new();
    for ((setting, old_value), (_, new_value)) in
        old_settings.into_iter().zip(new.describe_settings())
    {
        if old_value != new_value {
            settings.push(SettingChange { setting, old: old_value, new: new_value });
        }
    }
    let action = match old {
        None => ChangeAction::Added,
        Some(_) if settings.is_empty() => ChangeAction::Unchanged,
        Some(_) => ChangeAction::Changed,
    };
    CatalogChange { kind: new.get_kind_label(), name: new.get_name().into(), action, settings }
}

impl<T: CatalogDefinition> CatalogRecord<T> {
    /// Whether this record takes precedence over a process's `definition`. It does if an apply
    /// wrote it, unless `definition` was written after that apply and is not one that it has
    /// replaced.
    fn takes_precedence_over(&self, definition: &T, written_at: Option<Millis>) -> bool {
        let Some(applied_at) = self.applied_at else { return false };
        written_at.is_none_or(|written_at| written_at <= applied_at)
            || self.earlier_digests.contains(&compute_digest(definition))
    }

    /// Whether a write of `definitions` from `source` removes this record.
    fn is_removed_by(&self, definitions: &[T], source: WriteSource) -> bool {
        if self.is_removed {
            return false;
        }
        let stored = &self.definition;
        match source {
            WriteSource::Apply(Applying { prune: true, .. }) => {
                let is_prunable = self.applied_at.is_some() || !T::HAS_CODE;
                // A match by UUID retains a former name, which workers need to find its queues.
                let is_still_defined = definitions.iter().any(|definition| {
                    definition.get_name() == stored.get_name()
                        || (stored.get_uuid().is_some()
                            && definition.get_uuid() == stored.get_uuid())
                });
                is_prunable && !is_still_defined
            }
            WriteSource::RemoveTrigger(name) => {
                stored.get_kind_label() == "trigger" && stored.get_name() == name
            }
            _ => false,
        }
    }

    /// Adds the digest of the current definition to `earlier_digests`.
    fn archive_digest(&mut self) {
        self.earlier_digests.insert(0, compute_digest(&self.definition));
        self.earlier_digests.truncate(MAX_EARLIER_DIGESTS);
    }
}

/// Finds the first of `records`, which are newest first, with the UUID of `definition`, or else
/// with its name. After a rename the result may have another name.
pub fn find_latest_record<'a, T: CatalogDefinition>(
    mut records: impl Iterator<Item = &'a CatalogRecord<T>> + Clone,
    definition: &T,
) -> Option<&'a CatalogRecord<T>> {
    if let Some(uuid) = definition.get_uuid()
        && let Some(record) =
            records.clone().find(|record| record.definition.get_uuid() == Some(uuid))
    {
        return Some(record);
    }
    records.find(|record| record.definition.get_name() == definition.get_name())
}

/// Returns the changes that writing `definitions` makes, and the records to write for them.
/// `stored_records` is newest first. `skipped_until` has, for each schedule, the time up to which
/// it has no run to start.
pub(super) fn revise_records<T: CatalogDefinition>(
    stored_records: &[CatalogRecord<T>],
    definitions: &[T],
    source: WriteSource,
    now: Millis,
    skipped_until: &HashMap<String, Millis>,
    warnings: &mut Vec<String>,
) -> (Vec<CatalogChange>, Vec<CatalogRecord<T>>) {
    let mut changes = Vec::new();
    let mut new_records = Vec::new();
    let is_provisional = matches!(source, WriteSource::Provisional);
    for definition in definitions {
        let name = definition.get_name();
        let old_record = stored_records.iter().find(|record| record.definition.get_name() == name);
        let active_record = old_record.filter(|record| !record.is_removed);
        let change = diff_definitions(active_record.map(|record| &record.definition), definition);

        let has_shared_record = active_record.is_some_and(|record| !record.is_provisional);
        if is_provisional && (has_shared_record || change.action == ChangeAction::Unchanged) {
            continue;
        }
        let shared_records = stored_records.iter().filter(|record| !record.is_provisional);
        if let WriteSource::Process(written_at) = source
            && let Some(latest_shared) = find_latest_record(shared_records, definition)
        {
            if change.action == ChangeAction::Unchanged
                && latest_shared.definition.get_name() == name
            {
                continue;
            }
            if latest_shared.takes_precedence_over(definition, written_at) {
                warnings.push(format!(
                    "the catalog keeps `{name}` as a later `runtree apply` defined it; apply this \
                     process's definition to override that"
                ));
                continue;
            }
        }

        let is_schedule_changed = change
            .settings
            .iter()
            .any(|difference| matches!(difference.setting, "cron" | "timezone"));
        let schedule_start =
            if is_schedule_changed { now } else { skipped_until.get(name).copied().unwrap_or(now) };
        let applied_at = match source {
            WriteSource::Apply(_) => Some(now),
            _ => old_record.and_then(|record| record.applied_at),
        };
        let mut earlier_digests = Vec::new();
        if let Some(mut replaced) = old_record.cloned() {
            if change.action == ChangeAction::Changed {
                replaced.archive_digest();
            }
            earlier_digests = replaced.earlier_digests;
        }
        let latest = find_latest_record(stored_records.iter(), definition);
        new_records.push(CatalogRecord {
            definition: definition.clone(),
            first_name: latest.map_or(name, |record| &record.first_name).into(),
            recorded_at: now,
            applied_at,
            earlier_digests,
            is_removed: false,
            schedule_start,
            is_provisional,
        });
        changes.push(change);
    }
    for record in stored_records.iter().filter(|record| record.is_removed_by(definitions, source)) {
        // A tombstone keeps a process with an older file from registering the definition again.
        let mut tombstone =
            CatalogRecord { is_removed: true, applied_at: Some(now), ..record.clone() };
        tombstone.archive_digest();
        new_records.push(tombstone);
        changes.push(CatalogChange {
            kind: record.definition.get_kind_label(),
            name: record.definition.get_name().into(),
            action: ChangeAction::Removed,
            settings: Vec::new(),
        });
    }
    (changes, new_records)
}
