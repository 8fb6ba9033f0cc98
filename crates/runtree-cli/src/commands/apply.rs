//! `runtree apply`.

use runtree::{Applying, CatalogChange, ChangeAction, Code, SettingChange};

use crate::{
    app::App,
    escape::escape_text,
    output::{self, CommandResult},
};

#[derive(clap::Args)]
pub(crate) struct ApplyArgs {
    /// Print the changes without applying them
    #[arg(long)]
    dry_run: bool,
    /// Also remove the inboxes, triggers and applied activities that are not in this file
    #[arg(long)]
    prune: bool,
}

pub(super) async fn apply_definitions(app: &mut App, args: ApplyArgs) -> CommandResult {
    let (settings, config) = app.load_settings()?;
    if config.modified_at.is_none() {
        let message = "there is no runtree.toml in this directory; specify a file with --config";
        return Err(Code::InvalidSetting.with_message(message).into());
    }
    let definitions = config
        .load_definitions(|notice| output::print_notice(escape_text(notice)))?
        .settings(&settings);
    let client = app.get_client().await?;
    if args.prune && app.build_worker().await?.has_inboxes_or_triggers() {
        let message =
            "--prune would remove the inboxes and triggers that this program declares in Rust";
        return Err(Code::InvalidSetting.with_message(message).into());
    }

    let mut options = Applying::default();
    options.dry_run = args.dry_run;
    options.prune = args.prune;
    let changes = client.apply(&definitions, options).await?;

    let effective_changes: Vec<_> =
        changes.iter().filter(|change| change.action != ChangeAction::Unchanged).collect();
    let changed_count = effective_changes.len();
    let unchanged_count = changes.len() - changed_count;
    if app.is_json_output() {
        output::print_json_lines(&changes)?;
    } else {
        let lines = effective_changes.into_iter().flat_map(format_change);
        output::print_lines(lines.map(|line| escape_text(&line).into_owned()))?;
    }
    let label = if args.dry_run { "would change" } else { "changed" };
    output::print_notice(format_args!("{changed_count} {label}, {unchanged_count} unchanged"));

    // Reading the message counts declares the public exchanges. Coordinators and workers declare
    // them too, so a failure here does not fail the subcommand.
    if !args.dry_run
        && let Err(error) = client.inspect().count_ingress_messages().await
    {
        output::print_notice(format_args!("the public exchanges are not declared yet: {error}"));
    }
    Ok(())
}

/// One line for the definition, followed by one for each setting that differs.
fn format_change(
    CatalogChange { kind, name, action, settings, .. }: &CatalogChange,
) -> Vec<String> {
    let sign = match action {
        ChangeAction::Added => '+',
        ChangeAction::Removed => '-',
        _ => '~',
    };
    let title = match *kind {
        "inbox" | "trigger" => format!("{sign} {kind} {name}"),
        _ => format!("{sign} {name}"),
    };
    let mut lines = vec![title];
    for SettingChange { setting, old, new, .. } in settings {
        lines.push(match action {
            ChangeAction::Added => format!("    {setting}: {new}"),
            _ => format!("    {setting}: {old} → {new}"),
        });
    }
    lines
}
