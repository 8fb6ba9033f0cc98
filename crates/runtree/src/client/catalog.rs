//! The client's operations on definitions, triggers and workers.

use std::time::SystemTime;

use jiff::{Timestamp, ZonedDateTime};
use runtree_core::{
    Definition, Trigger,
    catalog::{Applying, CatalogChange, Definitions},
};
use runtree_engine::{Result, services::triggers::find_next_firing};

use super::Client;
use crate::{apply::apply_definitions, inspect::WorkerInfo};

impl Client {
    /// Lists the activities that workers have written to the catalog and those passed to
    /// [`Client::define_activity`], sorted by name.
    pub async fn activities(&self) -> Result<Vec<Definition>> {
        self.get_services().catalog.list_activities().await
    }

    /// Lists the workers that hold a lease, sorted by name.
    pub async fn workers(&self) -> Result<Vec<WorkerInfo>> {
        self.inspect().list_workers().await
    }

    /// Defines `activity` in this client only, so that its name or UUID resolves before any worker
    /// has written it to the catalog.
    pub fn define_activity(&self, activity: impl Into<Definition>) {
        self.get_services().catalog.define_locally(activity);
    }

    /// Returns the definition of the activity with the given name or UUID.
    ///
    /// # Errors
    /// Fails if the activity is unknown. The error suggests the nearest name.
    pub async fn find_activity(&self, name_or_id: &str) -> Result<Definition> {
        self.find_activity_in_scope("", name_or_id).await
    }

    /// Like [`Client::find_activity`], but resolves an unqualified name in `scope` and then in each
    /// enclosing scope.
    pub async fn find_activity_in_scope(
        &self,
        scope: &str,
        name_or_id: &str,
    ) -> Result<Definition> {
        self.get_services().catalog.find_in_scope(scope, name_or_id).await
    }

    /// Like [`Client::find_activity`], for `external` activities only. The error never reveals the
    /// name of an activity that is not external.
    pub async fn find_external_activity(&self, name_or_id: &str) -> Result<Definition> {
        self.get_services().catalog.find_external(name_or_id).await
    }

    /// Writes `definitions` to the catalog atomically, and returns the changes.
    ///
    /// A worker or coordinator that starts later with an older definition does not revert the
    /// change.
    ///
    /// # Errors
    /// Fails if a definition is invalid, or refers to a name that is neither in `definitions` nor
    /// in the catalog.
    pub async fn apply(
        &self,
        definitions: &Definitions,
        options: Applying,
    ) -> Result<Vec<CatalogChange>> {
        apply_definitions(self.get_services(), self.inspect(), definitions, options).await
    }

    /// Writes a process's own `definitions` to the catalog, as a worker does at startup.
    ///
    /// It skips a definition that [`Client::apply`] has written since `written_at`, or has
    /// replaced. A trigger leaves its items in the inbox until its activity is in the catalog.
    pub async fn register_definitions(
        &self,
        definitions: &Definitions,
        written_at: Option<SystemTime>,
    ) -> Result<()> {
        self.get_services().catalog.register_definitions(definitions, written_at).await
    }

    /// Returns the definition of the trigger `name`.
    ///
    /// # Errors
    /// Fails if the trigger is unknown. The error lists the existing triggers.
    pub async fn get_trigger(&self, name: &str) -> Result<Trigger> {
        let routing_table = self.get_services().catalog.read_routing_table().await?;
        Ok(routing_table.get_trigger(name)?.definition.clone())
    }

    /// Removes the trigger `name`. Items then stay pending in its inbox.
    pub async fn remove_trigger(&self, name: &str) -> Result<()> {
        self.get_services().catalog.remove_trigger(name).await
    }

    /// Returns when `trigger` would fire for an item that arrives at `time`, or for a schedule, its
    /// first occurrence after `time`. The result is in the trigger's time zone, and ignores whether
    /// the trigger is paused. Returns `None` if it would never fire.
    pub fn find_next_firing_time(
        trigger: &Trigger,
        time: Timestamp,
    ) -> Result<Option<ZonedDateTime>> {
        find_next_firing(trigger, time)
    }

    /// Pauses `trigger`. After this returns, the trigger starts no run until it is resumed.
    ///
    /// Its items stay pending, and the occurrences of a schedule are skipped. The pause survives
    /// [`Client::apply`] and restarts.
    pub async fn pause_trigger(&self, trigger: &str) -> Result<()> {
        self.get_services().triggers.set_paused(trigger, true).await
    }

    /// Resumes a trigger that [`Client::pause_trigger`] has paused.
    pub async fn resume_trigger(&self, trigger: &str) -> Result<()> {
        self.get_services().triggers.set_paused(trigger, false).await
    }
}
