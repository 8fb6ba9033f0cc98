//! Lists, pauses and resumes triggers.

use std::sync::Arc;

use jiff::{Timestamp, ZonedDateTime};
use runtree_core::{
    Day, Millis, Schedule, Trigger, TriggerState, derive_trigger_id,
    schema::{CATALOG_SHARD, RecordKind},
    trigger::SetTriggerPaused,
};
use serde::Serialize;

use super::catalog::Catalog;
use crate::{Result, engine::Engine, view::to_timestamp};

/// A trigger and its state. It serializes to the JSON that the command line prints.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TriggerInfo {
    /// The trigger's name.
    pub name: String,
    /// The inbox whose items the trigger consumes.
    pub inbox: Option<String>,
    /// The cron expression, if the trigger is a schedule.
    pub cron: Option<String>,
    /// The activity or flow that the trigger starts.
    pub activity: String,
    /// The time zone of the schedule and the calendar.
    pub timezone: String,
    /// The days of the week on which the trigger starts no run.
    pub weekend: Vec<Day>,
    /// The number of non-working dates in the calendar.
    pub non_working_days: usize,
    /// The maximum number of the trigger's runs that may be unfinished at once.
    pub max_running: Option<u32>,
    /// Whether the trigger is paused.
    pub paused: bool,
    /// When a schedule next fires, or when an item pushed now would start a run. It ignores
    /// `paused`.
    pub next_at: Option<Timestamp>,
    /// The error that prevents the trigger from firing, if any.
    #[serde(rename = "fault")]
    pub error: Option<String>,
}

fn find_next_firing_time(trigger: &Trigger, schedule: &Schedule, at: Millis) -> Option<Millis> {
    match trigger.cron {
        Some(_) => schedule.find_next_occurrence(at),
        None => schedule.find_next_working_time(at),
    }
}

/// The operations on triggers.
#[derive(Clone)]
pub struct TriggerService {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
}

impl TriggerService {
    pub fn new(engine: Arc<Engine>, catalog: Arc<Catalog>) -> Self {
        Self { engine, catalog }
    }

    /// Returns the triggers and schedules, sorted by name.
    pub async fn list_triggers(&self) -> Result<Vec<TriggerInfo>> {
        let engine = &self.engine;
        let routing_table = self.catalog.read_routing_table().await?;
        let triggers = &routing_table.triggers;
        let state_keys: Vec<_> = triggers
            .keys()
            .map(|name| RecordKind::TriggerState.to_key(derive_trigger_id(name)))
            .collect();
        let addresses = triggers.values().map(|trigger| &*trigger.definition.activity).collect();
        let targets = self.catalog.find_external_activities(addresses).await?;
        let states = engine.reader.read_records::<TriggerState>(&state_keys).await?;
        let mut trigger_infos = Vec::new();
        for (active_trigger, state) in triggers.values().zip(states) {
            let trigger = active_trigger.definition.clone();
            let schedule = active_trigger.schedule.as_ref();
            let error = schedule.err().or(targets[&trigger.activity].as_ref().err());
            let next_at = schedule
                .ok()
                .and_then(|schedule| find_next_firing_time(&trigger, schedule, engine.clock.now()));
            trigger_infos.push(TriggerInfo {
                next_at: next_at.map(to_timestamp),
                error: error.map(ToString::to_string),
                paused: state.is_some_and(|state| state.is_paused),
                non_working_days: trigger.non_working_days.len(),
                name: trigger.name,
                inbox: trigger.inbox,
                cron: trigger.cron,
                activity: trigger.activity,
                timezone: trigger.timezone,
                weekend: trigger.weekend,
                max_running: trigger.max_running,
            });
        }
        Ok(trigger_infos)
    }

    /// Pauses or resumes the trigger `name`.
    pub async fn set_paused(&self, name: &str, paused: bool) -> Result<()> {
        self.catalog.read_routing_table().await?.get_trigger(name)?;
        self.engine
            .committer
            .commit_with_timeout(
                CATALOG_SHARD,
                SetTriggerPaused { trigger_id: derive_trigger_id(name), is_paused: paused },
            )
            .await
    }
}

/// Returns when `trigger` would start a run for an item pushed at `at`, or for a schedule its first
/// time after `at`. The result is in the trigger's time zone and ignores a pause. It is `None` if
/// the trigger never fires again.
pub fn find_next_firing(trigger: &Trigger, at: Timestamp) -> Result<Option<ZonedDateTime>> {
    let schedule = Schedule::new(trigger)?;
    let at_ms = at.as_millisecond().max(0) as Millis;
    Ok(find_next_firing_time(trigger, &schedule, at_ms)
        .map(|firing_time| schedule.to_local_time(firing_time)))
}
