//! The live view of a run tree that `runtree run` draws on a terminal.

use std::{io, time::Duration};

use console::Term;
use runtree::{Client, Problem, RunId};
use tokio::time::Instant;

use crate::render::{TreeStyle, format_tree};

const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(80);
/// The pause after a redraw is at least this multiple of its duration, so that reading a large tree
/// does not slow its runs down.
const PAUSE_TO_DRAW_TIME_RATIO: u32 = 10;

/// Draws a run tree on stderr. Each frame replaces the previous one.
#[derive(Default)]
pub(super) struct LiveTreeView {
    drawn_line_count: usize,
}

impl LiveTreeView {
    /// Redraws the tree until the future is dropped.
    pub async fn refresh_continuously(&mut self, client: &Client, root_id: RunId) {
        loop {
            let started_at = Instant::now();
            // During an outage, the previous frame stays on the screen.
            let _ = self.draw_tree(client, root_id).await;
            let pause = started_at.elapsed() * PAUSE_TO_DRAW_TIME_RATIO;
            tokio::time::sleep(pause.max(MIN_REFRESH_INTERVAL)).await;
        }
    }

    pub async fn draw_tree(&mut self, client: &Client, root_id: RunId) -> Result<(), Problem> {
        let mut lines =
            format_tree(&client.inspect().get_tree_summary(root_id).await?, TreeStyle::Live);
        let terminal = Term::buffered_stderr();
        let (row_count, column_count) = terminal.size();
        // A frame that scrolls or wraps cannot be erased, so two rows and one column stay unused.
        let max_line_count = usize::from(row_count).max(4) - 2;
        let max_line_width = usize::from(column_count).max(2) - 1;
        if lines.len() > max_line_count {
            let omitted_count = lines.drain(max_line_count - 1..).count();
            lines.push(format!("… and {omitted_count} more lines: runtree tree {root_id}"));
        }
        let _ = self.replace_frame(&terminal, &lines, max_line_width);
        self.drawn_line_count = lines.len();
        Ok(())
    }

    fn replace_frame(&self, terminal: &Term, lines: &[String], max_width: usize) -> io::Result<()> {
        // The terminal may have echoed Ctrl-C on the cursor's line.
        terminal.clear_line()?;
        terminal.clear_last_lines(self.drawn_line_count)?;
        for line in lines {
            terminal.write_line(&console::truncate_str(line, max_width, "…"))?;
        }
        terminal.flush()
    }
}
