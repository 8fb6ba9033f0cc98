//! Formats a run tree with box-drawing characters.

use runtree::{ChildKind, PendingReason, Run, Status, Tree};

use super::run::{
    format_block_reason, format_child_kind, format_duration, format_progress, format_status,
};
use crate::escape::escape_text;

/// The most lines that [`TreeStyle::Live`] uses for the children of one run.
const MAX_LIVE_SIBLINGS: usize = 12;
/// The width, in columns, to which a run's output or error is truncated.
const MAX_RESULT_WIDTH: usize = 72;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TreeStyle {
    /// For stdout: every run, with its id.
    Full,
    /// For a terminal on stderr: at most [`MAX_LIVE_SIBLINGS`] children of each run, and only the ids
    /// that a user needs to send a signal or to resume a run.
    Live,
}

enum Node<'a> {
    Run(&'a Tree),
    /// The line that counts the siblings that are omitted.
    Summary(String),
}

/// The position of a node among its siblings.
#[derive(Clone, Copy)]
enum Position {
    Root,
    NotLast,
    Last,
}

/// One line for each run, in depth-first order. It is iterative, since a tree may be very deep.
pub(crate) fn format_tree(root: &Tree, style: TreeStyle) -> Vec<String> {
    let mut lines = Vec::new();
    let mut stack = vec![(Node::Run(root), String::new(), Position::Root)];
    while let Some((node, indent, position)) = stack.pop() {
        let (connector, added_indent) = match position {
            Position::Root => ("", ""),
            Position::NotLast => ("├─ ", "│  "),
            Position::Last => ("└─ ", "   "),
        };
        let tree = match node {
            Node::Run(tree) => tree,
            Node::Summary(summary) => {
                lines.push(format!("{indent}{connector}{summary}"));
                continue;
            }
        };
        lines.push(format!("{indent}{connector}{}", format_run_line(tree, style)));
        let child_indent = indent + added_indent;
        // Pushed in reverse, so that the first child is popped first.
        let mut child_position = Position::Last;
        for child in select_children(&tree.children, style).into_iter().rev() {
            stack.push((child, child_indent.clone(), child_position));
            child_position = Position::NotLast;
        }
    }
    lines
}

/// Selects the children to display, in their original order, followed by a summary of any others.
fn select_children(children: &[Tree], style: TreeStyle) -> Vec<Node<'_>> {
    if style == TreeStyle::Full || children.len() <= MAX_LIVE_SIBLINGS {
        return children.iter().map(Node::Run).collect();
    }
    let mut selected: Vec<_> = children.iter().enumerate().collect();
    selected.sort_by_key(|(_, child)| get_display_rank(child.run.status));
    let omitted = selected.split_off(MAX_LIVE_SIBLINGS - 1);
    selected.sort_by_key(|(index, _)| *index);

    let ended_count = omitted.iter().filter(|(_, child)| child.run.status.is_final()).count();
    let summary = format!("and {} more, of which {ended_count} have ended", omitted.len());
    let mut nodes: Vec<_> = selected.into_iter().map(|(_, child)| Node::Run(child)).collect();
    nodes.push(Node::Summary(summary));
    nodes
}

/// Runs with a lower rank are displayed in preference to others.
fn get_display_rank(status: Status) -> u8 {
    match status {
        Status::Failed => 0,
        Status::Running => 1,
        _ if !status.is_final() => 2,
        _ => 3,
    }
}

/// Whether the run waits for a signal or for `resume`.
fn needs_user_action(run: &Run) -> bool {
    run.awaits == Some(PendingReason::ReplayMismatch)
        || run.waiting_for.as_ref().is_some_and(|waiting_for| !waiting_for.signals.is_empty())
}

fn format_run_line(Tree { run, reused, .. }: &Tree, style: TreeStyle) -> String {
    let activity = escape_text(&run.activity);
    let mut line = match style {
        TreeStyle::Full => format!("{activity}  {}", format_status(run)),
        TreeStyle::Live => format!("{activity}  {}", format_status(run).for_stderr()),
    };
    let details = [
        (style == TreeStyle::Full || needs_user_action(run)).then(|| run.id.to_string()),
        reused.then(|| "reused".into()),
        format_child_kind(run).filter(|_| run.link != Some(ChildKind::Start)),
        format_block_reason(run).map(|reason| escape_text(&reason).into_owned()),
        (run.attempt > 1).then(|| format!("attempt {}", run.attempt)),
        run.progress.map(format_progress),
        format_duration(run),
        format_result(run),
    ];
    for detail in details.into_iter().flatten() {
        line.push_str("  ");
        line.push_str(&detail);
    }
    line.trim_end().to_owned()
}

/// The truncated output or error. `None` if there is neither, or the output is `null`.
fn format_result(run: &Run) -> Option<String> {
    let text = match run.status {
        Status::Succeeded if run.output.as_str() == "null" => return None,
        Status::Succeeded => format!("→ {}", run.output),
        _ => run.error.as_ref()?.to_string(),
    };
    Some(console::truncate_str(&escape_text(&text), MAX_RESULT_WIDTH, "…").into_owned())
}
