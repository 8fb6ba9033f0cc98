//! Changes to the settings that are stored in the namespace.

use bytesize::ByteSize;

use super::{CatalogChange, ChangeAction, SettingChange, record::WriteSource};
use crate::{schema::NamespaceSettings, types::format_retention};

fn describe_settings(settings: NamespaceSettings) -> [(&'static str, Option<String>); 4] {
    let describe_size = |byte_count| ByteSize(byte_count).to_string();
    [
        ("retention", settings.retention_ms.map(format_retention)),
        ("max_runs", settings.max_runs.map(|run_count| run_count.to_string())),
        ("max_bytes", settings.max_bytes.map(describe_size)),
        ("max_payload", settings.max_payload.map(describe_size)),
    ]
}

fn list_differences(old: NamespaceSettings, new: NamespaceSettings) -> Vec<SettingChange> {
    let pairs = describe_settings(old).into_iter().zip(describe_settings(new));
    let differences = pairs.filter(|(old, new)| old != new).map(|((setting, old), (_, new))| {
        let [old, new] = [old, new].map(|value| value.unwrap_or_else(|| "default".into()));
        SettingChange { setting, old, new }
    });
    differences.collect()
}

/// Returns the settings to store, and the change to report. Only an apply lowers a stored value.
pub(super) fn revise_settings(
    stored: NamespaceSettings,
    supplied: NamespaceSettings,
    source: WriteSource,
    warnings: &mut Vec<String>,
) -> (NamespaceSettings, CatalogChange) {
    let requested = supplied.or(stored);
    let revised =
        if matches!(source, WriteSource::Apply(_)) { requested } else { stored.raise_to(supplied) };
    for SettingChange { setting, old, new } in list_differences(revised, requested) {
        warnings.push(format!(
            "the namespace keeps {setting} = {old}, though this process was given {new}; only \
             `runtree apply` lowers it"
        ));
    }
    let action = if revised == stored { ChangeAction::Unchanged } else { ChangeAction::Changed };
    let settings = list_differences(stored, revised);
    (revised, CatalogChange { kind: "settings", name: "settings".into(), action, settings })
}
