//! Opens the file that `--each`, `--items` or a flow's `items` names.

use std::path::Path;

use runtree::{Json, Problem};
use runtree_formats::{
    OptionStyle, TableOptions,
    items::{self, Items},
};

use crate::{escape::escape_text, input, output, table_args::TableArgs};

/// The flags for a file of items. The command must give the file's argument the id `item_file`.
#[derive(clap::Args)]
#[command(
    next_help_heading = "Reading the file",
    group = clap::ArgGroup::new("table_flags")
        .args(["columns", "all_rows", "header_row", "skip_rows", "delimiter", "encoding", "sheet"])
        .multiple(true)
        .requires("item_file")
)]
pub(crate) struct ItemFileArgs {
    /// The column names of a table that has no header; an empty name drops its column
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', conflicts_with = "header_row")]
    columns: Option<Vec<String>>,
    /// Read every row below the header as an item, even one that looks like a total or a note
    #[arg(long)]
    all_rows: bool,
    #[command(flatten)]
    table_args: TableArgs,
}

impl ItemFileArgs {
    /// Streams the items at `path`, and prints notices and a summary on stderr.
    pub fn open_items(self, path: &str) -> Result<Items, Problem> {
        let options =
            self.table_args.into_item_options(OptionStyle::Flag, self.columns, self.all_rows);
        open_items(path, &options, |notice| output::print_notice(escape_text(&notice)))
    }

    /// Reads all the items at `path` into memory.
    pub fn read_items(self, path: &str) -> Result<Vec<Json>, Problem> {
        let mut all_items = Vec::new();
        let mut byte_count = 0;
        for item in self.open_items(path)? {
            let item = item?;
            byte_count += item.as_str().len() as u64 + 1;
            all_items.push(item);
            if byte_count > items::MAX_BUFFERED_BYTES {
                return Err(items::create_size_error().with_context(input::get_display_name(path)));
            }
        }
        Ok(all_items)
    }
}

/// Streams the items at `path`, which is `-` for standard input. Errors and notices name the file.
pub(crate) fn open_items(
    path: &str,
    options: &TableOptions,
    report_notice: impl Fn(String) + Send + 'static,
) -> Result<Items, Problem> {
    let extension = Path::new(path).extension().map(|text| text.to_string_lossy().to_lowercase());
    let file_name = input::get_display_name(path).to_owned();
    let notice_prefix = file_name.clone();
    let report_with_prefix = move |notice| report_notice(format!("{notice_prefix}: {notice}"));
    let reader = input::open_reader(path)?;
    let items = items::open_items(reader, extension.as_deref(), options, report_with_prefix)
        .map_err(|error| error.with_context(&file_name))?;
    Ok(Box::new(items.map(move |item| item.map_err(|error| error.with_context(&file_name)))))
}
