//! `runtree trigger`.

use jiff::{Timestamp, civil::DateTime};
use runtree::{Client, Code, Problem, inspect::TriggerInfo};
use runtree_core::find_time_zone;

use crate::{
    app::App,
    output::{self, CommandResult},
    render::format_table,
};

#[derive(clap::Subcommand)]
pub(crate) enum TriggerSubcommand {
    /// List the triggers and schedules
    List,
    /// Pause a trigger: its items stay pending, and a schedule's times are skipped
    Pause { name: String },
    /// Resume a paused trigger
    Resume { name: String },
    /// Print when a trigger would fire for an item that arrives at a given time, or a
    /// schedule's next time
    Next {
        name: String,
        /// A time such as 2027-12-24T18:00:00Z; without an offset, it is in the trigger's time zone
        /// [default: now]
        #[arg(long, value_name = "TIMESTAMP")]
        at: Option<String>,
    },
    /// Remove a trigger from the catalog
    Remove { name: String },
}

impl TriggerSubcommand {
    pub(super) async fn execute(self, app: &mut App) -> CommandResult {
        let client = app.get_client().await?;
        match self {
            Self::List => list_triggers(app, &client).await,
            Self::Next { name, at } => print_next_fire_time(app, &client, &name, at).await,
            Self::Pause { name } => Ok(client.pause_trigger(&name).await?),
            Self::Resume { name } => Ok(client.resume_trigger(&name).await?),
            Self::Remove { name } => Ok(client.remove_trigger(&name).await?),
        }
    }
}

async fn print_next_fire_time(
    app: &App,
    client: &Client,
    name: &str,
    reference_time_text: Option<String>,
) -> CommandResult {
    let trigger = client.get_trigger(name).await?;
    let reference_time = match reference_time_text {
        Some(text) => parse_timestamp(text.trim(), &trigger.timezone)?,
        None => Timestamp::now(),
    };
    let Some(fire_time) = Client::find_next_firing_time(&trigger, reference_time)? else {
        let message = format!("trigger `{name}` has no later fire time");
        return Err(Code::WrongStatus.with_message(message).into());
    };
    if client
        .inspect()
        .list_triggers()
        .await?
        .iter()
        .any(|trigger| trigger.name == name && trigger.paused)
    {
        output::print_notice("the trigger is paused, and will not fire until it is resumed");
    }
    let text = fire_time.timestamp().display_with_offset(fire_time.offset()).to_string();
    if app.is_json_output() {
        output::print_json_lines([text])
    } else {
        output::print_lines([text])
    }
}

/// Parses the value of `--at`. If it has no UTC offset, it is a local time in `time_zone_name`.
fn parse_timestamp(text: &str, time_zone_name: &str) -> Result<Timestamp, Problem> {
    if let Ok(timestamp) = text.parse() {
        return Ok(timestamp);
    }
    if let Ok(time_zone) = find_time_zone(time_zone_name)
        && let Ok(local_time) = text.parse::<DateTime>()
        && let Ok(timestamp) = time_zone.to_timestamp(local_time)
    {
        return Ok(timestamp);
    }
    Err(Code::InvalidInput.with_message(format!(
        "--at must be a timestamp such as 2027-12-24T18:00:00Z, got {text:?}"
    )))
}

async fn list_triggers(app: &App, client: &Client) -> CommandResult {
    let triggers = client.inspect().list_triggers().await?;
    if app.is_json_output() {
        return output::print_json_lines(triggers);
    }
    let rows = triggers.into_iter().map(|trigger| {
        let state = format_state(&trigger);
        let event_source = trigger.inbox.or(trigger.cron).unwrap_or_default();
        [trigger.name, event_source, trigger.activity, trigger.timezone, state]
    });
    let header = ["NAME", "INBOX OR CRON", "ACTIVITY", "TIME ZONE", "STATE"];
    output::print_lines(format_table(header, rows))
}

fn format_state(trigger: &TriggerInfo) -> String {
    if trigger.paused {
        return "paused".into();
    }
    if let Some(error_message) = &trigger.error {
        return format!("cannot fire: {error_message}");
    }
    let is_schedule = trigger.cron.is_some();
    match format_next_fire_time(trigger) {
        Some(time) if is_schedule => format!("next {time}"),
        Some(time) => format!("deferred until {time}"),
        None if is_schedule => "no later fire time".into(),
        None => "active".into(),
    }
}

/// The next fire time in the trigger's time zone. `None` for an inbox trigger that can fire now.
fn format_next_fire_time(trigger: &TriggerInfo) -> Option<String> {
    let fire_time = trigger.next_at?;
    if trigger.cron.is_none() && fire_time <= Timestamp::now() {
        return None;
    }
    let time_zone = find_time_zone(&trigger.timezone).ok()?;
    Some(fire_time.to_zoned_datetime(time_zone).strftime("%a %F %T").to_string())
}
