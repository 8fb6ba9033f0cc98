//! A run's log. Each attempt keeps its first and its last lines.

use std::collections::VecDeque;

use crate::{
    schema::{LogLine, Record, RecordKind, Run},
    transaction::Transaction,
    types::Millis,
};

/// The size of an attempt's head, and of its tail.
const PART_BYTES: u32 = 128 << 10;
/// Replaces [`PART_BYTES`] once the log has [`LARGE_LOG_BYTES`], so that retries cannot fill the
/// state store.
const REDUCED_PART_BYTES: u32 = 8 << 10;
const LARGE_LOG_BYTES: u32 = 1 << 20;
/// What each line counts beyond its text, so that empty lines are bounded too.
const LINE_OVERHEAD_BYTES: u32 = 16;

fn get_line_size(text: &str) -> u32 {
    text.len() as u32 + LINE_OVERHEAD_BYTES
}

/// Divides an attempt's lines between its head, which is appended to the log, and its tail, a ring
/// buffer that replaces the log's last page.
#[derive(Debug)]
pub struct LogBuffer {
    attempt: u32,
    part_bytes: u32,
    head_bytes: u32,
    tail: Option<Box<Tail>>,
}

#[derive(Debug, Default)]
struct Tail {
    lines: VecDeque<LogLine>,
    byte_count: u32,
    dropped_line_count: u64,
    is_stored: bool,
}

/// What to do with a line that was added to a [`LogBuffer`].
#[derive(Debug, PartialEq, Eq)]
pub enum LogAction {
    /// Append the line to the stored log.
    Append(String),
    /// Call [`LogBuffer::take_tail`] soon.
    ScheduleFlush,
    /// A flush is already scheduled.
    None,
}

impl LogBuffer {
    pub fn new(run: &Run) -> Self {
        let part_bytes =
            if run.log_bytes < LARGE_LOG_BYTES { PART_BYTES } else { REDUCED_PART_BYTES };
        Self { attempt: run.attempt, part_bytes, head_bytes: 0, tail: None }
    }

    pub fn push(&mut self, text: String, now: Millis) -> LogAction {
        let size = get_line_size(&text);
        if self.tail.is_none() && self.head_bytes + size <= self.part_bytes {
            self.head_bytes += size;
            return LogAction::Append(text);
        }
        let tail = self.tail.get_or_insert_default();
        let needs_flush = std::mem::take(&mut tail.is_stored) || tail.lines.is_empty();
        tail.lines.push_back(LogLine { logged_at: now, attempt: self.attempt, text });
        tail.byte_count += size;
        while tail.byte_count + self.head_bytes > 2 * self.part_bytes
            && let Some(oldest) = tail.lines.pop_front()
        {
            tail.byte_count -= get_line_size(&oldest.text);
            tail.dropped_line_count += 1;
        }
        if needs_flush { LogAction::ScheduleFlush } else { LogAction::None }
    }

    /// Returns the whole tail, if it has changed since the last call.
    pub fn take_tail(&mut self) -> Option<Vec<LogLine>> {
        let tail = self.tail.as_mut().filter(|tail| !tail.is_stored)?;
        tail.is_stored = true;
        let first_line = tail.lines.front()?;
        let notice = (tail.dropped_line_count > 0).then(|| LogLine {
            text: format!(
                "{} lines were dropped here; an attempt keeps the first and the last {} KiB of its log",
                tail.dropped_line_count,
                self.part_bytes >> 10
            ),
            ..*first_line
        });
        Some(notice.into_iter().chain(tail.lines.iter().cloned()).collect())
    }
}

/// Appends a line to the log of `run`. The lines of one transaction share a page.
pub(crate) fn append_log_line(tx: &mut Transaction, run: &mut Run, text: String) {
    run.log_bytes = run.log_bytes.saturating_add(get_line_size(&text));
    let line = LogLine { logged_at: tx.now(), attempt: run.attempt, text };
    if let Some(last_page) = run.log_page_count.checked_sub(1)
        && let Some(Record::Log(lines)) =
            tx.get_written_record_mut(RecordKind::Log.to_page_key(run.id, last_page))
    {
        lines.push(line);
    } else {
        let key = RecordKind::Log.to_page_key(run.id, run.log_page_count);
        tx.write_record(key, Record::Log(vec![line]));
        run.log_page_count += 1;
    }
}

/// Replaces the current attempt's log tail with `lines`. Its first tail starts a new page.
pub(super) fn replace_log_tail(tx: &mut Transaction, run: &mut Run, lines: Vec<LogLine>) {
    let byte_count = lines.iter().map(|line| get_line_size(&line.text)).sum();
    let replaced_bytes = std::mem::replace(&mut run.metadata_mut().log_tail_bytes, byte_count);
    if replaced_bytes == 0 {
        run.log_page_count += 1;
    }
    run.log_bytes = (run.log_bytes - replaced_bytes).saturating_add(byte_count);
    let key = RecordKind::Log.to_page_key(run.id, run.log_page_count - 1);
    tx.write_record(key, Record::Log(lines));
}
