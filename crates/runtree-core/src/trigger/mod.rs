//! Triggers, which create runs from the items of an inbox or on a cron schedule.

mod commands;
mod cron;
mod definition;
mod schedule;
mod time_zone;

pub use commands::{FireTrigger, SetTriggerPaused, TriggerEvent};
pub use definition::{Day, MisfirePolicy, Trigger};
pub use schedule::Schedule;
pub use time_zone::find_time_zone;
