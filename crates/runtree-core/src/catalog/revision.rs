//! Plans one change of the catalog. The catalog is in one shard, so one commit applies it
//! atomically.

use bytes::Bytes;

use super::{
    CatalogChange, CatalogDefinition, CatalogRecord, ChangeAction, Definitions, WriteSource,
    record::revise_records, settings::revise_settings,
};
use crate::{
    schema::{
        CATALOG_SHARD, NamespaceSettings, RecordKind, Version, decode_record, derive_trigger_id,
        get_record_version, get_routing_version_key,
    },
    transaction::ReplaceRecords,
    trigger::Schedule,
    types::{HashMap, Id, Millis, Problem},
};

/// The catalog's records, as they were read from the state store.
pub struct StoredCatalog {
    /// The version of the inbox and trigger definitions. It must be read before them.
    pub routing_version: Version,
    pub activities: Vec<Bytes>,
    pub inboxes: Vec<Bytes>,
    pub triggers: Vec<Bytes>,
    pub settings: Option<Bytes>,
    /// For each schedule, the result of [`compute_skipped_until`].
    pub skipped_until: HashMap<String, Millis>,
}

/// A planned change of the catalog.
#[derive(Default)]
pub struct Revision {
    pub command: ReplaceRecords,
    pub changes: Vec<CatalogChange>,
    /// The namespace's settings after the commit, if the revision has any.
    pub settings: Option<NamespaceSettings>,
    /// One message for each definition or setting that a stored one takes precedence over.
    pub warnings: Vec<String>,
}

/// The definitions of one kind after a revision.
struct RevisedDefinitions<T> {
    written: Vec<T>,
    /// The written ones, and those that stay as they are.
    resulting: Vec<T>,
}

/// The time up to which a stored schedule has no run to start, given that its times up to
/// `processed_until` are processed. A time that was skipped for a non-working day must stay skipped
/// when the calendar changes. `schedule` is None if its time zone is unknown.
pub fn compute_skipped_until(
    schedule: Option<&Schedule>,
    processed_until: Millis,
    now: Millis,
) -> Millis {
    let next_due_at = match schedule {
        Some(schedule) => schedule.find_next_occurrence(processed_until),
        None => Some(processed_until + 1),
    };
    next_due_at.map_or(now, |due_at| now.min(due_at - 1))
}

impl Revision {
    /// Plans writing `definitions`. It fails if the resulting catalog would be inconsistent, and
    /// then only its `warnings` are valid, which may explain the error.
    pub fn plan(
        &mut self,
        stored: &StoredCatalog,
        definitions: &Definitions,
        source: WriteSource,
        now: Millis,
    ) -> Result<(), Problem> {
        let skipped_until = &stored.skipped_until;
        let activities = self.add_definitions(
            &stored.activities,
            &definitions.activities,
            source,
            now,
            skipped_until,
        )?;
        let activity_write_count = self.command.count_writes();
        let inboxes = self.add_definitions(
            &stored.inboxes,
            &definitions.inboxes,
            source,
            now,
            skipped_until,
        )?;
        let triggers = self.add_definitions(
            &stored.triggers,
            &definitions.triggers,
            source,
            now,
            skipped_until,
        )?;

        let written = Definitions {
            activities: activities.written,
            inboxes: inboxes.written,
            triggers: triggers.written,
            ..Definitions::default()
        };
        let catalog = Definitions {
            activities: activities.resulting,
            inboxes: inboxes.resulting,
            triggers: triggers.resulting,
            ..Definitions::default()
        };
        catalog.check_references(
            &written,
            definitions,
            matches!(source, WriteSource::Apply(_)),
            now,
        )?;

        if self.command.count_writes() > activity_write_count {
            let key = get_routing_version_key();
            let command = &mut self.command;
            command.expect_version(key, stored.routing_version).put_record(key, &());
            command.notify_topic(key.id);
        }
        let removed_trigger_ids =
            Vec::from_iter(self.list_removed("trigger").map(derive_trigger_id));
        for id in removed_trigger_ids {
            self.command.delete_record(RecordKind::TriggerState.to_key(id));
        }
        self.add_settings(stored.settings.as_deref(), definitions.settings, source)?;
        Ok(())
    }

    /// The names of the removed definitions of `kind`, as in [`CatalogChange::kind`].
    pub fn list_removed(&self, kind: &str) -> impl Iterator<Item = &str> {
        self.changes
            .iter()
            .filter(move |change| change.action == ChangeAction::Removed && change.kind == kind)
            .map(|change| &*change.name)
    }

    fn add_definitions<T: CatalogDefinition>(
        &mut self,
        encoded_records: &[Bytes],
        definitions: &[T],
        source: WriteSource,
        now: Millis,
        skipped_until: &HashMap<String, Millis>,
    ) -> Result<RevisedDefinitions<T>, Problem> {
        let mut old_records = Vec::<CatalogRecord<T>>::new();
        let mut unwritten_versions = HashMap::default();
        for encoded in encoded_records {
            let record = old_records.push_mut(decode_record(encoded)?);
            unwritten_versions
                .insert(record.definition.get_name().to_owned(), get_record_version(Some(encoded)));
        }
        old_records.sort_by_key(|record| std::cmp::Reverse(record.recorded_at));
        let (changes, new_records) = revise_records(
            &old_records,
            definitions,
            source,
            now,
            skipped_until,
            &mut self.warnings,
        );
        self.changes.extend(changes);
        for record in &new_records {
            let name = record.definition.get_name();
            // The hash input determines the stored key, and must not change.
            let key = T::RECORD_KIND.to_key(Id::from_name_parts(&[name]).with_shard(CATALOG_SHARD));
            let version = unwritten_versions.remove(name).unwrap_or_default();
            self.command.expect_version(key, version).put_record(key, record);
        }
        old_records.retain(|record| unwritten_versions.contains_key(record.definition.get_name()));
        let written = list_active_definitions(new_records);
        let mut resulting = written.clone();
        resulting.extend(list_active_definitions(old_records));
        Ok(RevisedDefinitions { written, resulting })
    }

    fn add_settings(
        &mut self,
        record: Option<&[u8]>,
        supplied: NamespaceSettings,
        source: WriteSource,
    ) -> Result<(), Problem> {
        if supplied == NamespaceSettings::default() {
            return Ok(());
        }
        let stored = record.map(decode_record).transpose()?.unwrap_or_default();
        let (revised, change) = revise_settings(stored, supplied, source, &mut self.warnings);
        if revised != stored {
            let key = NamespaceSettings::get_key();
            self.command.expect_version(key, get_record_version(record)).put_record(key, &revised);
        }
        self.changes.push(change);
        self.settings = Some(revised);
        Ok(())
    }
}

fn list_active_definitions<T>(records: Vec<CatalogRecord<T>>) -> Vec<T> {
    records
        .into_iter()
        .filter(|record| !record.is_removed)
        .map(|record| record.definition)
        .collect()
}
