//! The `[flow.NAME]` sections.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use runtree::{Definition, FlowPlan, HumanDuration, Json};
use runtree_core::flow::get_item_source_name;
use runtree_formats::{OptionStyle, TableOptions};
use serde::Deserialize;
use toml::Spanned;

use super::{
    activity::create_definition,
    error::ConfigError,
    implementation::{ConfiguredActivity, Implementation, ItemFile},
    json::convert_dates_to_strings,
};
use crate::table_args::TableArgs;

pub(super) const FLOW_KEYS: &[&str] = &[
    "each",
    "before",
    "after",
    "source",
    "items",
    "inbox",
    "id",
    "external",
    "timeout",
    "options",
    "header_row",
    "columns",
    "skip_rows",
    "all_rows",
    "delimiter",
    "encoding",
    "sheet",
];

/// The keys of a section other than those of [`TableArgs`]. Unknown keys have already been rejected
/// by a check against [`FLOW_KEYS`].
#[derive(Deserialize)]
pub(super) struct FlowSection {
    each: String,
    before: Option<String>,
    after: Option<String>,
    source: Option<String>,
    items: Option<PathBuf>,
    columns: Option<Vec<String>>,
    #[serde(default)]
    all_rows: bool,
    inbox: Option<String>,
    id: Option<Spanned<String>>,
    #[serde(default)]
    external: bool,
    timeout: Option<HumanDuration>,
    #[serde(default)]
    options: toml::Table,
}

/// Returns the flow, preceded by its source activity if it has an `items` key.
pub(super) fn build_flow(
    name: &str,
    section: Spanned<FlowSection>,
    table_args: TableArgs,
    config_directory: &Path,
) -> Result<Vec<ConfiguredActivity>, ConfigError> {
    let section_span = section.span();
    let section = section.into_inner();
    let create_error = |message: &dyn Display| {
        ConfigError::new(section_span.clone(), format!("flow `{name}`: {message}"))
    };

    let mut definition = create_definition(name, section.id, section.external, section.timeout)?;
    let mut plan = FlowPlan::new(section.each);
    plan.before = section.before;
    plan.after = section.after;
    plan.source = section.source;
    plan.inbox = section.inbox;
    let options = convert_dates_to_strings(section.options.into());
    plan.options = Json::encode(&options).map_err(|error| create_error(&error))?;

    let table_options =
        table_args.into_item_options(OptionStyle::Key, section.columns, section.all_rows);
    if table_options.header_row.is_some() && table_options.columns.is_some() {
        return Err(create_error(&"set `header_row` or `columns`, not both"));
    }
    if section.items.is_none() && table_options != TableOptions::default() {
        return Err(create_error(&"it has options for reading an `items` file, but no `items`"));
    }

    let mut activities = Vec::new();
    if let Some(items_path) = section.items {
        if plan.source.is_some() {
            return Err(create_error(&"set `items` or `source`, not both"));
        }
        let source_definition = Definition::new(get_item_source_name(&definition.name));
        // The leading slash makes the name absolute, so that no scope can shadow it.
        plan.source = Some(format!("/{}", source_definition.name));
        let file = ItemFile { path: config_directory.join(items_path), options: table_options };
        activities.push(ConfiguredActivity {
            definition: source_definition,
            implementation: Implementation::ItemSource(file),
        });
    }
    definition.flow = Some(plan.into());
    activities
        .push(ConfiguredActivity { definition, implementation: Implementation::DefinitionOnly });
    for activity in &activities {
        activity.definition.validate().map_err(|error| create_error(&error))?;
    }
    Ok(activities)
}
