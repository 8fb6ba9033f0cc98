//! Writes definitions to the catalog atomically, with optimistic concurrency control.

use std::{sync::Arc, time::SystemTime};

use futures_util::future::{BoxFuture, try_join_all};
use runtree_core::{
    Code, Millis, NamespaceSettings, SHARD_COUNT, Status,
    catalog::{
        Applying, CatalogChange, Definitions, Revision, StoredCatalog, WriteSource,
        compute_skipped_until,
    },
    schema::{CATALOG_SHARD, Counter, RecordKind, get_routing_version_key},
    to_millis,
    transaction::{InitializeCounters, ReplaceResult},
    types::HashMap,
};

use super::Catalog;
use crate::{
    Result, error_log::ErrorLogThrottle, namespace::REFRESH_INTERVAL, retry::retry_with_timeout,
};

impl Catalog {
    /// Writes a process's own `definitions`, as a worker does at startup. It skips each one that an
    /// apply has set since `written_at`, or has replaced. A trigger's items stay pending until its
    /// activity is registered.
    pub async fn register_definitions(
        &self,
        definitions: &Definitions,
        written_at: Option<SystemTime>,
    ) -> Result<()> {
        // Declare first, so that an activity or an inbox can be published to once it is visible.
        self.ingress_queues.declare_public_exchanges().await?;
        self.write_registration(definitions, written_at).await?;
        self.registrations.lock().push((definitions.clone(), written_at));
        Ok(())
    }

    /// Stores this process's explicit namespace settings, unless higher ones are stored.
    pub async fn register_settings(&self) -> Result<()> {
        let settings = Definitions::default().settings(self.engine.config.namespace_settings);
        self.write_definitions(&settings, WriteSource::Process(None)).await.map(drop)
    }

    /// Registers this process's definitions and settings again whenever the state store loses its
    /// data.
    pub fn restore_registrations(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let catalog = self.clone();
        let mut generation = self.engine.namespace.generation.subscribe();
        async move {
            let error_log = ErrorLogThrottle::default();
            while generation.changed().await.is_ok() {
                tracing::warn!(
                    "the state store has lost its data; registering the definitions again"
                );
                let result = catalog.replay_registrations().await;
                error_log.log_result("registering the definitions", &result);
                if result.is_err() {
                    tokio::time::sleep(REFRESH_INTERVAL).await;
                    generation.mark_changed();
                }
            }
        }
    }

    async fn replay_registrations(&self) -> Result<()> {
        self.register_settings().await?;
        let registrations = self.registrations.lock().clone();
        for (definitions, written_at) in registrations {
            self.write_registration(&definitions, written_at).await?;
        }
        Ok(())
    }

    pub(super) async fn write_registration(
        &self,
        definitions: &Definitions,
        written_at: Option<SystemTime>,
    ) -> Result<()> {
        let written_at =
            written_at.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        self.write_definitions(definitions, WriteSource::Process(written_at.map(to_millis)))
            .await?;
        // Create the counters in advance, so that running an activity leaves no new key in a shard.
        let pending_counter = Counter::Runs(Status::Pending);
        let counter_names = Vec::from_iter(
            definitions
                .activities
                .iter()
                .map(|definition| pending_counter.encode(&definition.name)),
        );
        let initialize_shard = |shard| {
            self.engine
                .committer
                .commit_with_timeout(shard, InitializeCounters(counter_names.clone()))
        };
        try_join_all((0..SHARD_COUNT).map(initialize_shard)).await.map(drop)
    }

    /// Removes the trigger `name`. The items of its inbox then stay pending.
    pub async fn remove_trigger(&self, name: &str) -> Result<()> {
        self.read_routing_table().await?.get_trigger(name)?;
        self.write_definitions(&Definitions::default(), WriteSource::RemoveTrigger(name))
            .await
            .map(drop)
    }

    /// Writes `definitions` atomically, and returns the changes. After a conflict it plans again.
    pub fn write_definitions<'a>(
        &'a self,
        definitions: &'a Definitions,
        source: WriteSource<'a>,
    ) -> BoxFuture<'a, Result<Vec<CatalogChange>>> {
        Box::pin(async move {
            definitions.check()?;
            loop {
                let Revision { command, changes, settings, .. } =
                    self.plan_revision(definitions, source).await?;
                if matches!(source, WriteSource::Apply(Applying { dry_run: true, .. })) {
                    return Ok(changes);
                }
                if command.count_writes() > 0
                    && self.engine.committer.commit_with_timeout(CATALOG_SHARD, command).await?
                        == ReplaceResult::Conflict
                {
                    continue;
                }
                if let Some(settings) = settings {
                    self.engine.namespace.set_stored_settings(settings);
                }
                self.invalidate_cache();
                self.engine.notifications.topics.notify_topic(get_routing_version_key().id);
                return Ok(changes);
            }
        })
    }

    async fn plan_revision(
        &self,
        definitions: &Definitions,
        source: WriteSource<'_>,
    ) -> Result<Revision> {
        let engine = &self.engine;
        let read_records = |kind| retry_with_timeout(move || engine.store.read_all_records(kind));
        let routing_version = self.read_routing_version().await?;
        let now = engine.clock.now();
        let stored = StoredCatalog {
            routing_version,
            skipped_until: self.read_skipped_until(definitions, now).await?,
            activities: read_records(RecordKind::Activity).await?,
            inboxes: read_records(RecordKind::Inbox).await?,
            triggers: read_records(RecordKind::Trigger).await?,
            settings: engine
                .reader
                .read_raw_records(&[NamespaceSettings::get_key()])
                .await?
                .remove(0),
        };
        let mut revision = Revision::default();
        let result = revision.plan(&stored, definitions, source, now);
        for warning in &revision.warnings {
            tracing::warn!("{warning}");
        }
        result?;
        for name in revision.list_removed("inbox") {
            let item_count = engine.reader.count_inbox_items(name).await?;
            if item_count > 0 {
                return Err(Code::WrongStatus.with_message(format!(
                    "inbox `{name}` cannot be removed while it holds {item_count} items; \
                     move or remove them first"
                )));
            }
        }
        Ok(revision)
    }

    /// The value of [`StoredCatalog::skipped_until`] for the schedules in `definitions`.
    async fn read_skipped_until(
        &self,
        definitions: &Definitions,
        now: Millis,
    ) -> Result<HashMap<String, Millis>> {
        let mut skipped_until = HashMap::default();
        for trigger in definitions.triggers.iter().filter(|trigger| trigger.cron.is_some()) {
            let name = &trigger.name;
            let Some(stored) = self.read_routing_table().await?.triggers.get(name).cloned() else {
                continue;
            };
            let processed_until = self
                .engine
                .reader
                .read_trigger_state(name)
                .await?
                .processed_until
                .max(stored.schedule_start);
            let schedule = stored.schedule.as_ref().ok();
            skipped_until
                .insert(name.clone(), compute_skipped_until(schedule, processed_until, now));
        }
        Ok(skipped_until)
    }
}
