//! The options that resolve ambiguities in a CSV file or a workbook.

use std::{fmt::Display, num::NonZeroU64, str::FromStr};

use runtree_core::{Code, Problem};
use serde::Deserialize;

/// How to read a CSV file or a workbook. By default each choice is inferred from the file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableOptions {
    /// The line or row that names the columns, counted from 1. The rows above it are ignored.
    pub header_row: Option<NonZeroU64>,
    /// The column names of an item file that has no header.
    pub columns: Option<Vec<String>>,
    /// Lines or rows to ignore. -1 is the last one that is not empty, and -2 the one above it.
    pub skip_rows: Vec<i64>,
    /// Makes an item of every row, even one that looks like a total or a note.
    pub all_rows: bool,
    /// The character between the cells of a CSV file.
    pub delimiter: Option<Delimiter>,
    /// The encoding of a text file that has no byte-order mark. The default is UTF-8.
    pub encoding: Option<Encoding>,
    /// The name of the worksheet to read.
    pub sheet: Option<String>,
    /// How error messages write these options.
    pub style: OptionStyle,
}

impl TableOptions {
    /// The option `key` as the user writes it.
    pub(crate) fn format_name(&self, key: &str) -> String {
        match self.style {
            OptionStyle::Key => key.into(),
            OptionStyle::Flag => format!("--{}", key.replace('_', "-")),
        }
    }

    /// The option `key` with a value, as the user writes it.
    pub(crate) fn format_setting(&self, key: &str, value: impl Display) -> String {
        let name = self.format_name(key);
        match self.style {
            OptionStyle::Flag => format!("{name} {value}"),
            OptionStyle::Key if key == "skip_rows" => format!("{name} = [{value}]"),
            OptionStyle::Key => format!("{name} = {value}"),
        }
    }
}

/// Where the user gives the options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OptionStyle {
    /// As keys or fields, such as `header_row = 2`.
    #[default]
    Key,
    /// As command-line flags, such as `--header-row 2`.
    Flag,
}

/// The delimiter of a CSV file: an ASCII character, `tab`, or `none` for one cell in each line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Delimiter(pub(crate) u8);

impl Delimiter {
    /// This byte never occurs in UTF-8.
    pub(crate) const NONE: Self = Self(0xFF);
    pub(crate) const TAB: Self = Self(b'\t');
    /// The delimiters that are inferred. The first is the default.
    pub(crate) const CANDIDATES: [Self; 4] = [Self(b','), Self(b';'), Self::TAB, Self(b'|')];
}

impl FromStr for Delimiter {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match text.to_ascii_lowercase().as_bytes() {
            b"tab" | br"\t" => Ok(Self::TAB),
            b"none" => Ok(Self::NONE),
            [byte] if !byte.is_ascii_alphanumeric() && !b"\"\r\n".contains(byte) => Ok(Self(*byte)),
            _ => Err(Code::InvalidSetting.with_message(format!(
                "delimiter must be one ASCII punctuation character, `tab` or `none`, got {text:?}"
            ))),
        }
    }
}

impl TryFrom<String> for Delimiter {
    type Error = Problem;

    fn try_from(text: String) -> Result<Self, Problem> {
        text.parse()
    }
}

/// A text encoding, by one of its labels in the WHATWG Encoding Standard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Encoding(pub(crate) &'static encoding_rs::Encoding);

impl FromStr for Encoding {
    type Err = Problem;

    fn from_str(label: &str) -> Result<Self, Problem> {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).map(Self).ok_or_else(|| {
            Code::InvalidSetting.with_message(format!(
                "encoding must be a label such as windows-1252, utf-16le or shift_jis, got {label:?}"
            ))
        })
    }
}

impl TryFrom<String> for Encoding {
    type Error = Problem;

    fn try_from(label: String) -> Result<Self, Problem> {
        label.parse()
    }
}
