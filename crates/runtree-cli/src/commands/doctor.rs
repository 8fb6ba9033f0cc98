//! `runtree doctor`.

use console::style;
use runtree::{Finding, Severity};

use crate::{
    app::App,
    escape::escape_text,
    output::{self, CommandResult, EXIT_REJECTED, EXIT_UNREACHABLE, EarlyExit},
};

/// The column at which a finding's detail starts. The suggested fix is aligned with it.
const DETAIL_COLUMN: usize = 21;

pub(super) async fn run_checks(app: &mut App) -> CommandResult {
    let (settings, _) = app.load_settings()?;
    let findings = output::run_with_spinner("checking", runtree::doctor(settings)).await;
    if app.is_json_output() {
        output::print_json_lines(&findings)?;
    } else {
        output::print_lines(findings.iter().map(format_finding))?;
    }
    match findings.iter().map(|finding| finding.level).max() {
        Some(Severity::Unreachable) => Err(EarlyExit::Silent(EXIT_UNREACHABLE)),
        Some(Severity::Fault) => Err(EarlyExit::Silent(EXIT_REJECTED)),
        _ => Ok(()),
    }
}

fn format_finding(finding: &Finding) -> String {
    let label = match finding.level {
        Severity::Ok => style("ok     ").green(),
        Severity::Warning => style("warning").yellow(),
        _ => style("fault  ").red(),
    };
    let summary = format!("{label}  {:10}  {}", finding.check, escape_text(&finding.detail));
    match finding.fix {
        Some(fix) => format!("{summary}\n{:DETAIL_COLUMN$}→ {fix}", ""),
        None => summary,
    }
}
