//! The options for reading a CSV file or a workbook, as flags or as keys of `runtree.toml`.

use std::num::NonZeroU64;

use runtree_formats::{Delimiter, Encoding, OptionStyle, TableOptions};

/// The options that calendars and item files have in common.
#[derive(clap::Args, serde::Deserialize, Default)]
#[command(next_help_heading = "Reading the file")]
pub(crate) struct TableArgs {
    /// The line or row that has the column names; rows above it are ignored [default: inferred]
    #[arg(long, value_name = "N")]
    header_row: Option<NonZeroU64>,
    /// Lines or rows to ignore, such as 2,-1; -1 is the last one that is not empty
    #[arg(long, value_name = "N,...", value_delimiter = ',', allow_hyphen_values = true)]
    #[serde(default)]
    skip_rows: Vec<i64>,
    /// The delimiter of a CSV file: a character, tab or none [default: inferred]
    #[arg(long, value_name = "CHARACTER")]
    delimiter: Option<Delimiter>,
    /// The encoding of a text file with no byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<Encoding>,
    /// The sheet of a workbook to read
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
}

impl TableArgs {
    /// `style` determines whether error messages refer to the options as flags or as keys.
    pub fn into_options(self, style: OptionStyle) -> TableOptions {
        let mut options = TableOptions::default();
        options.header_row = self.header_row;
        options.skip_rows = self.skip_rows;
        options.delimiter = self.delimiter;
        options.encoding = self.encoding;
        options.sheet = self.sheet;
        options.style = style;
        options
    }

    /// As [`TableArgs::into_options`], with the two options that only item files have.
    pub fn into_item_options(
        self,
        style: OptionStyle,
        columns: Option<Vec<String>>,
        all_rows: bool,
    ) -> TableOptions {
        let mut options = self.into_options(style);
        options.columns = columns;
        options.all_rows = all_rows;
        options
    }
}
