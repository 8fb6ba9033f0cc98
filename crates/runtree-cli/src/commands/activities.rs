//! `runtree activities`.

use std::collections::HashSet;

use runtree::{Client, inspect::ActivityInfo};
use runtree_core::catalog::{build_search_path, is_visible_in_scope};

use crate::{
    app::App,
    output::{self, CommandResult},
    render::format_table,
};

const HEADER: [&str; 11] = [
    "NAME",
    "WORKERS",
    "PENDING",
    "RUNNING",
    "SUSPENDED",
    "BLOCKED",
    "EXTERNAL",
    "ATTEMPTS",
    "TIMEOUT",
    "REQUIRED",
    "ID",
];

#[derive(clap::Args)]
pub(crate) struct ActivitiesArgs {
    /// Show the full names that are tried for this name, and the one that it resolves to
    name: Option<String>,
    /// Resolve names from this scope; without NAME, list what unqualified names resolve to there
    #[arg(long)]
    scope: Option<String>,
}

pub(super) async fn list_activities(app: &mut App, args: ActivitiesArgs) -> CommandResult {
    app.define_all_activities().await?;
    let client = app.get_client().await?;
    if let Some(name) = args.name {
        let scope = args.scope.unwrap_or_default();
        return print_name_resolution(app, &client, &scope, &name).await;
    }
    let mut activities = client.inspect().list_activity_stats().await?;
    if let Some(scope) = args.scope {
        let names: HashSet<_> = activities.iter().map(|activity| activity.name.clone()).collect();
        activities.retain(|activity| {
            is_visible_in_scope(&activity.name, &scope, |name| names.contains(name))
        });
    }
    if app.is_json_output() {
        return output::print_json_lines(activities);
    }
    output::print_lines(format_table(HEADER, activities.into_iter().map(format_row)))
}

fn format_row(activity: ActivityInfo) -> [String; HEADER.len()] {
    let stats = activity.stats;
    [
        activity.name,
        if activity.manual { "manual".into() } else { stats.worker_count.to_string() },
        (stats.pending_count + stats.limited_count + stats.open_count).to_string(),
        (stats.running_count + stats.waiting_count).to_string(),
        stats.suspended_count.to_string(),
        stats.blocked_count.to_string(),
        if activity.external { "yes".into() } else { String::new() },
        activity.attempts.to_string(),
        activity.timeout.map(|timeout| timeout.to_string()).unwrap_or_default(),
        activity.required.join(","),
        activity.id.unwrap_or_default(),
    ]
}

async fn print_name_resolution(
    app: &App,
    client: &Client,
    scope: &str,
    name: &str,
) -> CommandResult {
    let resolved_name = client.find_activity_in_scope(scope, name).await?.name;
    let candidates = build_search_path(scope, name);
    // If `name` is a UUID, the resolved name is not among the candidates, and replaces the last.
    let resolved_index = candidates
        .iter()
        .position(|candidate| *candidate == resolved_name)
        .unwrap_or(candidates.len() - 1);
    let absent_names = &candidates[..resolved_index];
    if app.is_json_output() {
        let document = serde_json::json!({"name": resolved_name, "absent": absent_names});
        return output::print_json_lines([document]);
    }
    let mut rows: Vec<_> =
        absent_names.iter().map(|name| [name.clone(), "absent".into()]).collect();
    rows.push([resolved_name, "found".into()]);
    output::print_lines(format_table(["NAME", ""], rows))
}
