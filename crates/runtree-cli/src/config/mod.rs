//! Loads `runtree.toml`: settings, activities, flows, inboxes and triggers.

mod activity;
mod error;
mod flow;
mod implementation;
mod inbox;
mod json;
mod top_level;
mod trigger;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use runtree::{Code, Definitions, Inbox, Problem, Settings};
use serde::Deserialize;
use toml::Spanned;

pub(crate) use self::implementation::{ConfiguredActivity, Implementation, ItemFile};
use self::{
    activity::ActivitySection,
    error::ConfigError,
    flow::FlowSection,
    inbox::InboxSection,
    trigger::{ConfiguredTrigger, TriggerSection},
};
use crate::table_args::TableArgs;

pub(crate) const DEFAULT_FILE_NAME: &str = "runtree.toml";

#[derive(Default)]
pub(crate) struct Config {
    /// The directory of the file. Its paths are relative to it, and its commands run in it.
    pub directory: PathBuf,
    pub settings: Settings,
    /// The activities, the flows, and the source activities of flows with an `items` key.
    pub activities: Vec<ConfiguredActivity>,
    inboxes: Vec<Inbox>,
    triggers: Vec<ConfiguredTrigger>,
    /// The latest modification time of the file and its calendar files. `None` if there is no file.
    pub modified_at: Option<SystemTime>,
}

/// The `[KIND.NAME]` sections of the file.
#[derive(Deserialize)]
struct Sections {
    #[serde(default)]
    activity: BTreeMap<String, Spanned<ActivitySection>>,
    #[serde(default)]
    flow: BTreeMap<String, Spanned<FlowSection>>,
    #[serde(default)]
    inbox: BTreeMap<String, Spanned<InboxSection>>,
    #[serde(default)]
    trigger: BTreeMap<String, Spanned<TriggerSection>>,
}

/// The options for reading tables in the same sections. They are deserialized in a second pass,
/// because an error in a `#[serde(flatten)]` field would lose its position in the file.
#[derive(Deserialize)]
struct SectionTableArgs {
    #[serde(default)]
    flow: BTreeMap<String, TableArgs>,
    #[serde(default)]
    trigger: BTreeMap<String, TableArgs>,
}

impl Config {
    /// Loads `explicit_path`, or else `runtree.toml` if it exists.
    ///
    /// The file that a `NAME_file` key refers to is not read if `is_overridden(NAME)`, since it may
    /// exist only on other hosts.
    pub fn load(
        explicit_path: Option<&Path>,
        is_overridden: impl Fn(&str) -> bool,
    ) -> Result<Self, Problem> {
        let path = explicit_path.unwrap_or(Path::new(DEFAULT_FILE_NAME));
        if explicit_path.is_none() && !path.exists() {
            return Ok(Self::default());
        }
        let create_read_error = |error: io::Error| {
            Code::InvalidSetting.with_message(format!("cannot read {}: {error}", path.display()))
        };
        let text = std::fs::read_to_string(path).map_err(create_read_error)?;
        let mut directory = std::path::absolute(path).map_err(create_read_error)?;
        directory.pop();
        let mut config = Self::parse(&text, directory, is_overridden)
            .map_err(|error| error.into_runtree_error(path, &text))?;

        let mut modified_at = get_modification_time(path).map_err(create_read_error)?;
        for trigger in &config.triggers {
            if let Some(calendar_path) = trigger.calendar_path()
                && let Ok(calendar_modified_at) = get_modification_time(calendar_path)
            {
                modified_at = modified_at.max(calendar_modified_at);
            }
        }
        config.modified_at = Some(modified_at);
        Ok(config)
    }

    fn parse(
        text: &str,
        directory: PathBuf,
        is_overridden: impl Fn(&str) -> bool,
    ) -> Result<Self, ConfigError> {
        let settings = top_level::parse_settings(text, &directory, is_overridden)?;
        let convert_error = |error| ConfigError::from_toml(text, &error);
        let sections: Sections = toml::from_str(text).map_err(convert_error)?;
        let mut table_args: SectionTableArgs = toml::from_str(text).map_err(convert_error)?;

        let mut activities = Vec::new();
        for (name, section) in sections.activity {
            activities.push(activity::build_activity(&name, section, &directory)?);
        }
        for (name, section) in sections.flow {
            let table_args = table_args.flow.remove(&name).unwrap_or_default();
            activities.extend(flow::build_flow(&name, section, table_args, &directory)?);
        }
        let mut inboxes = Vec::new();
        for (name, section) in sections.inbox {
            inboxes.push(inbox::build_inbox(&name, section)?);
        }
        let mut triggers = Vec::new();
        for (name, section) in sections.trigger {
            let table_args = table_args.trigger.remove(&name).unwrap_or_default();
            triggers.push(trigger::build_trigger(&name, section, table_args, &directory)?);
        }
        Ok(Self { directory, settings, activities, inboxes, triggers, modified_at: None })
    }

    /// Returns all definitions, for which it reads the calendar files. It calls `report_notice` for
    /// each missing program or file, and for each part of a calendar file that it skips.
    pub fn load_definitions(&self, report_notice: impl Fn(&str)) -> Result<Definitions, Problem> {
        let mut definitions = Definitions::default();
        for ConfiguredActivity { definition, implementation } in &self.activities {
            definitions.activities.push(definition.clone());
            if let Some(dependency) = implementation.find_missing_dependency() {
                let name = &definition.name;
                report_notice(&format!("`{name}` needs {dependency}, which was not found"));
            }
        }
        definitions.inboxes = self.inboxes.clone();
        for trigger in &self.triggers {
            definitions.triggers.push(trigger.load_trigger(&report_notice)?);
        }
        Ok(definitions)
    }
}

fn get_modification_time(path: &Path) -> io::Result<SystemTime> {
    path.metadata()?.modified()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_give_the_line_and_cause_and_never_a_secret() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(DEFAULT_FILE_NAME);
        let cases = [
            ("\nleese = '5s'", "line 2: unknown key `leese`; the nearest is `lease`"),
            ("lease = 5", "line 1: lease: \"5\" is not a duration"),
            ("[activty.a]", "the nearest is `activity`"),
            (
                "[activity.a]\ncommand = ['x']\natempts = 3",
                "line 3: unknown key `atempts`; the nearest is `attempts`",
            ),
            ("[activity.a]\ncommand = 'psql s3cret'", "line 2: `command` must be a list"),
            ("[activity.a]\ntimeout = 30", "line 2: `timeout` must be a string"),
            ("[activity.a]\nslots = 4", "line 2: `slots` is a setting"),
            ("token = 'a'\ntoken_file = 'b'", "not both"),
            (
                "[activity.a]\ncommand = ['x']\ntimeout = 'soon'",
                "line 3: \"soon\" is not a duration",
            ),
            ("[activity.a]\ncommand = ['x']\nid = '7'", "line 3: the id \"7\" is not a UUID"),
            ("[activity.a]\ncommand = ['x']\nattempts = 0", "attempts must be at least 1"),
            ("[activity.a]\ntimeout = '1s'", "set `command`"),
            ("[activity.a]\ncommand = ['x']\nrate = '20'", "line 3: \"20\" is not a rate"),
            (
                "[activity.a]\ncommand = ['x']\nlimit = { running = 1, per = 'who' }",
                "input.customer",
            ),
            ("[activity.a]\nmanual = true\nlimit = { running = 1 }", "it has no code"),
            (
                "[flow.f]\neach = 'a'\nbefor = 'b'",
                "line 3: unknown key `befor`; the nearest is `before`",
            ),
            ("[flow.f]\neach = 'a'\nitems = 'x'\nsource = 'b'", "not both"),
            (
                "[inbox.a]\n[[inbox.a.rule]]\nwhen = 'item >'\nmove_to = 'b'",
                "line 2: inbox `a`: rule 1",
            ),
            ("[flow.f]\neach = 'a'\nsheet = 'b'", "but no `items`"),
            (
                "[flow.f]\neach = 'a'\nitems = 'x'\nskip_rows = 2",
                "line 4: `skip_rows` must be a list",
            ),
            ("[trigger.t]\nflow = 'a'\ninbox = 'a'\ndelimiter = 'ab'", "line 4: delimiter must be"),
            ("[trigger.t]\nactivity = 'a'", "needs an `inbox` or a `cron`"),
            ("[trigger.t]\nactivity = 'a'\ncron = '61 * * * *'", "not a cron expression"),
            (
                "[trigger.t]\nflow = 'a'\ninbox = 'a'\nweekend = ['son']",
                "weekend: \"son\" is not one of",
            ),
            (
                "[trigger.t]\nflow = 'a'\ninbox = 'a'\ntime_zone = 'UTC'",
                "the nearest is `timezone`",
            ),
            ("redis_url = \"redis://:s3cret@host", "line 1: "),
        ];
        for (text, expected) in cases {
            std::fs::write(&path, text).unwrap();
            let message = Config::load(Some(&path), |_| false).err().unwrap().to_string();
            assert!(message.contains(expected) && !message.contains("s3cret"), "{message}");
        }
    }
}
