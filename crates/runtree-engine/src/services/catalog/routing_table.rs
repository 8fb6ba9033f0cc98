//! The inboxes and triggers of one version of the catalog.

use std::{collections::BTreeMap, sync::Arc};

use runtree_core::{
    Code, Inbox, Millis, Routing, Schedule, Trigger,
    catalog::{
        CatalogDefinition, CatalogRecord, Definitions, WriteSource, build_unknown_inbox_error,
    },
    format_choices,
    schema::{Version, get_record_version, get_routing_version_key},
};

use super::Catalog;
use crate::Result;

/// A snapshot of the inbox and trigger definitions.
pub struct RoutingTable {
    /// Changes with every write of an inbox or a trigger.
    pub routing_version: Version,
    pub inboxes: BTreeMap<Arc<str>, Inbox>,
    pub routing: Routing,
    pub triggers: BTreeMap<String, Arc<ActiveTrigger>>,
}

/// A trigger of the catalog.
pub struct ActiveTrigger {
    pub definition: Trigger,
    /// An error if this host's time zone database lacks the trigger's time zone.
    pub schedule: Result<Schedule>,
    /// Only scheduled times after this one fire.
    pub schedule_start: Millis,
}

impl RoutingTable {
    pub fn get_inbox(&self, name: &str) -> Result<(&Arc<str>, &Inbox)> {
        self.inboxes
            .get_key_value(name)
            .ok_or_else(|| build_unknown_inbox_error(name, self.inboxes.values()))
    }

    pub fn get_trigger(&self, name: &str) -> Result<&Arc<ActiveTrigger>> {
        self.triggers.get(name).ok_or_else(|| {
            let choices =
                format_choices("triggers", name, self.triggers.keys().map(String::as_str));
            Code::UnknownTrigger.with_message(format!("unknown trigger `{name}`{choices}"))
        })
    }
}

impl Catalog {
    pub(super) async fn read_routing_version(&self) -> Result<Version> {
        let records = self.engine.reader.read_raw_records(&[get_routing_version_key()]).await?;
        Ok(get_record_version(records[0].as_deref()))
    }

    /// Reads the records of kind `T` that are not tombstones.
    async fn read_active_records<T: CatalogDefinition>(
        &self,
    ) -> Result<impl Iterator<Item = CatalogRecord<T>> + use<T>> {
        let records =
            self.engine.reader.read_all_records::<CatalogRecord<T>>(T::RECORD_KIND).await?;
        Ok(records.into_iter().filter(|record| !record.is_removed))
    }

    /// Returns the current routing table. It reads the definitions only if their version has
    /// changed.
    pub async fn read_routing_table(&self) -> Result<Arc<RoutingTable>> {
        // Read the version first, so that the definitions are at least as new as it.
        let routing_version = self.read_routing_version().await?;
        if let Some(cached) = &*self.routing_table_cache.lock()
            && cached.routing_version == routing_version
        {
            return Ok(cached.clone());
        }
        let mut inboxes = BTreeMap::new();
        for record in self.read_active_records::<Inbox>().await? {
            inboxes.insert(Arc::from(&*record.definition.name), record.definition);
        }
        let mut triggers = BTreeMap::new();
        for CatalogRecord { definition, schedule_start, .. } in
            self.read_active_records::<Trigger>().await?
        {
            let name = definition.name.clone();
            let schedule = Schedule::new(&definition);
            triggers.insert(name, Arc::new(ActiveTrigger { definition, schedule, schedule_start }));
        }
        let routing = Routing::new(inboxes.values());
        let routing_table = Arc::new(RoutingTable { routing_version, inboxes, routing, triggers });
        *self.routing_table_cache.lock() = Some(routing_table.clone());
        Ok(routing_table)
    }

    /// Returns the cached routing table if it has `inbox`, and otherwise reads the current one. The
    /// result may be stale: a commit detects that from its `routing_version`.
    pub async fn get_routing_table_for_inbox(&self, inbox: &str) -> Result<Arc<RoutingTable>> {
        if let Some(scope) = self.engine.scope.get()
            && scope.inboxes.iter().any(|declared| declared.name == inbox)
        {
            let register_inboxes = async || {
                let definitions =
                    scope.inboxes.iter().cloned().fold(Definitions::default(), Definitions::inbox);
                self.write_definitions(&definitions, WriteSource::Provisional).await.map(drop)
            };
            scope.inboxes_published.get_or_try_init(register_inboxes).await?;
        }
        let cached = self.routing_table_cache.lock().clone();
        match cached.filter(|table| table.inboxes.contains_key(inbox)) {
            Some(routing_table) => Ok(routing_table),
            None => self.read_routing_table().await,
        }
    }
}
