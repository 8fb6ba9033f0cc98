//! The top-level keys of the configuration file: settings, and the kinds of section.

use std::path::Path;

use runtree::Settings;
use runtree_core::format_suggestion;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    activity::ACTIVITY_KEYS, error::ConfigError, flow::FLOW_KEYS, inbox::INBOX_KEYS,
    trigger::TRIGGER_KEYS,
};

/// Each kind of section, with the keys that it allows.
const SECTION_KINDS: [(&str, &[&str]); 4] = [
    ("activity", ACTIVITY_KEYS),
    ("flow", FLOW_KEYS),
    ("inbox", INBOX_KEYS),
    ("trigger", TRIGGER_KEYS),
];

/// The default of `max_waiting` if the file has activities, since each waiting parent is a process.
const DEFAULT_MAX_WAITING_PROGRAMS: usize = 500;

/// Parses the settings in `text`. It also rejects unknown keys, at the top level and in sections.
pub(super) fn parse_settings(
    text: &str,
    config_directory: &Path,
    is_overridden: impl Fn(&str) -> bool,
) -> Result<Settings, ConfigError> {
    let document =
        DeTable::parse(text).map_err(|error| ConfigError::from_toml(text, &error))?.into_inner();
    let mut settings = Settings::default();
    if document.contains_key("activity") {
        settings.max_waiting = DEFAULT_MAX_WAITING_PROGRAMS;
    }
    let mut top_level_keys = Settings::NAMES.to_vec();
    top_level_keys.extend(SECTION_KINDS.map(|(kind, _)| kind));

    for (key, value) in &document {
        check_key(key, &top_level_keys)?;
        let name: &str = key.get_ref();
        if let Some((_, allowed_keys)) = SECTION_KINDS.iter().find(|(kind, _)| *kind == name) {
            check_section_keys(value.get_ref(), allowed_keys)?;
            continue;
        }

        let mut value_text = match value.get_ref().as_str() {
            Some(string) => string.to_owned(),
            // The source text of a number or a boolean, without digit separators.
            None => text[value.span()].replace('_', ""),
        };
        if let Some(secret_name) = name.strip_suffix("_file") {
            if document.contains_key(secret_name) {
                let message = format!("set {secret_name} or {secret_name}_file, not both");
                return Err(ConfigError::new(key.span(), message));
            }
            if is_overridden(secret_name) {
                continue;
            }
            value_text = config_directory.join(value_text).display().to_string();
        }
        settings
            .set(name, &value_text)
            .map_err(|error| ConfigError::new(key.span(), error.with_context(name)))?;
    }
    settings.data = settings.data.map(|data_directory| config_directory.join(data_directory));
    Ok(settings)
}

/// Checks the keys of all `sections` of one kind. A value that is not a table is skipped, and is
/// rejected when the sections are deserialized.
fn check_section_keys(sections: &DeValue, allowed_keys: &[&str]) -> Result<(), ConfigError> {
    let Some(sections) = sections.as_table() else { return Ok(()) };
    for section in sections.values() {
        let Some(section) = section.get_ref().as_table() else { continue };
        for key in section.keys() {
            check_key(key, allowed_keys)?;
        }
    }
    Ok(())
}

fn check_key(key: &Spanned<impl AsRef<str>>, allowed_keys: &[&str]) -> Result<(), ConfigError> {
    let name = key.get_ref().as_ref();
    if allowed_keys.contains(&name) {
        return Ok(());
    }
    let message = if Settings::NAMES.contains(&name) {
        format!("`{name}` is a setting, and must appear before the first section")
    } else {
        format!("unknown key `{name}`{}", format_suggestion(name, allowed_keys.iter().copied()))
    };
    Err(ConfigError::new(key.span(), message))
}
