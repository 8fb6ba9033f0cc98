//! Forwards the stdout and stderr of a persistent process to a log, line by line.

use std::io::{self, PipeReader};

use runtree::Context;
use runtree_core::limits;
use tokio::net::unix::pipe::Receiver;

const READ_BUFFER_BYTES: usize = 1 << 10;
const DRAIN_BUFFER_BYTES: usize = 4 << 10;
/// The default capacity of a pipe on Linux. Draining stops after this much, so that a process
/// which prints continuously cannot block the task.
const MAX_DRAIN_BYTES: usize = 64 << 10;

/// Reads the pipe that a process uses as both stdout and stderr.
///
/// Each method takes the `context` of the current run, and writes to that run's log. Between runs
/// `context` is `None`, and lines go to the worker's log.
pub(crate) struct OutputReader {
    pipe: Receiver,
    partial_line: Vec<u8>,
    last_nonempty_line: String,
}

impl OutputReader {
    pub fn new(pipe: PipeReader) -> io::Result<Self> {
        Ok(Self {
            pipe: Receiver::from_owned_fd(pipe.into())?,
            partial_line: Vec::new(),
            last_nonempty_line: String::new(),
        })
    }

    /// Forwards output as it arrives. It returns only if polling the pipe fails, and stays pending
    /// at end of file.
    pub async fn forward_output(&mut self, context: Option<&Context>) -> io::Error {
        loop {
            if let Err(error) = self.pipe.readable().await {
                return error;
            }
            let mut buffer = [0; READ_BUFFER_BYTES];
            match self.pipe.try_read(&mut buffer) {
                Ok(0) => return std::future::pending().await,
                Ok(byte_count) => self.append_bytes(&buffer[..byte_count], context),
                Err(_) => {}
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Forwards the output that is already in the pipe, including an unterminated last line.
    ///
    /// It calls `read` directly, because tokio may not yet have seen the readiness event for the
    /// latest bytes.
    pub fn drain_pipe(&mut self, context: Option<&Context>) {
        let mut buffer = [0; DRAIN_BUFFER_BYTES];
        for _ in 0..MAX_DRAIN_BYTES / DRAIN_BUFFER_BYTES {
            let Ok(byte_count @ 1..) = rustix::io::read(&self.pipe, &mut buffer) else { break };
            self.append_bytes(&buffer[..byte_count], context);
        }
        if !self.partial_line.is_empty() {
            self.append_bytes(b"\n", context);
        }
    }

    /// Returns and clears the last non-empty line that was written to a run's log.
    pub fn take_last_line(&mut self) -> String {
        std::mem::take(&mut self.last_nonempty_line)
    }

    fn append_bytes(&mut self, bytes: &[u8], context: Option<&Context>) {
        for segment in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial_line.extend(segment);
            if segment.ends_with(b"\n") || self.partial_line.len() >= limits::MAX_TEXT_BYTES {
                self.flush_line(context);
            }
        }
    }

    fn flush_line(&mut self, context: Option<&Context>) {
        let line = String::from_utf8_lossy(self.partial_line.trim_ascii_end()).into_owned();
        self.partial_line.clear();
        let Some(context) = context else {
            tracing::info!(parent: None, "a program printed between runs: {line}");
            return;
        };
        if !line.is_empty() {
            self.last_nonempty_line.clone_from(&line);
        }
        context.log(line);
    }
}
