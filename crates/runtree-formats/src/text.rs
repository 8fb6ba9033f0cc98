//! Decodes a text file, and splits it into numbered lines.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use runtree_core::limits;

use crate::{Result, TableOptions, create_input_error, map_read_error};

/// The longest line or CSV record. No setting accepts a larger input, even with much white space.
pub(crate) const MAX_LINE_BYTES: usize = 2 * limits::MAX_PAYLOAD_BYTES;

#[derive(Clone)]
pub(crate) struct Line {
    /// Counted from 1.
    pub number: u64,
    /// With its terminator, which is `\n`, `\r\n` or `\r`. The last line may have none.
    pub text: String,
}

/// Converts `source` to UTF-8 by its byte-order mark, or else by `options.encoding`. With neither,
/// the bytes pass unchanged.
pub(crate) fn decode<R: Read>(source: R, options: &TableOptions) -> impl BufRead + use<R> {
    let encoding = options.encoding.map(|encoding| encoding.0);
    let encoding = encoding.filter(|encoding| *encoding != encoding_rs::UTF_8);
    let decoder = DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(encoding.is_none())
        .strip_bom(true)
        .build(source);
    BufReader::with_capacity(64 << 10, decoder)
}

pub(crate) struct LineReader<R> {
    source: R,
    line_count: u64,
    options: TableOptions,
}

impl<R: BufRead> LineReader<R> {
    /// `source` is the result of [`decode`].
    pub fn new(source: R, options: &TableOptions) -> Self {
        Self { source, line_count: 0, options: options.clone() }
    }

    /// Empty at the end of the file.
    fn read_bytes(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.source.fill_buf().map_err(map_read_error)?;
            let length = match (line.last(), buffer) {
                (Some(b'\r'), [b'\n', ..]) => 1,
                (Some(b'\r'), _) | (_, []) => return Ok(line),
                _ => memchr::memchr2(b'\n', b'\r', buffer).map_or(buffer.len(), |index| index + 1),
            };
            line.extend_from_slice(&buffer[..length]);
            self.source.consume(length);
            if line.len() > MAX_LINE_BYTES {
                let subject = format!("line {}", self.line_count);
                return Err(limits::build_payload_size_error(&subject, MAX_LINE_BYTES));
            }
            if line.ends_with(b"\n") {
                return Ok(line);
            }
        }
    }

    fn read_line(&mut self) -> Result<Option<Line>> {
        self.line_count += 1;
        let number = self.line_count;
        let bytes = self.read_bytes()?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let encoding = self.options.encoding.map_or(encoding_rs::UTF_8, |encoding| encoding.0);
        // The decoder writes U+FFFD in place of bytes that are invalid in `encoding`.
        let is_valid = |text: &String| {
            (encoding == encoding_rs::UTF_8 || !text.contains(char::REPLACEMENT_CHARACTER))
                && (number > 1 || !text.contains('\0'))
        };
        match String::from_utf8(bytes).ok().filter(is_valid) {
            // Files that were concatenated each begin with a byte-order mark.
            Some(text) if text.starts_with('\u{feff}') => {
                Ok(Some(Line { number, text: text.trim_start_matches('\u{feff}').into() }))
            }
            Some(text) => Ok(Some(Line { number, text })),
            None => Err(create_input_error(format!(
                "line {number}: it is not {} text; save the file as UTF-8, or set {} to its \
                 encoding, such as windows-1252 or utf-16le",
                encoding.name(),
                self.options.format_name("encoding")
            ))),
        }
    }
}

impl<R: BufRead> Iterator for LineReader<R> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        self.read_line().transpose()
    }
}
