//! `runtree calendar`.

use std::{
    fmt::Display,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use runtree::{
    Code,
    calendar::{self, Calendar, CalendarOptions, DateOrder},
};
use runtree_formats::OptionStyle;

use crate::{
    app::App,
    escape::escape_text,
    output::{self, CommandResult},
    table_args::TableArgs,
};

#[derive(clap::Subcommand)]
pub(crate) enum CalendarSubcommand {
    /// Print the dates in a .xlsx, .xls, .ods, .csv or .ics file, in ascending order
    Check {
        file: PathBuf,
        /// The field order in dates such as 01/02/2027: dmy, mdy or ymd [default: inferred]
        #[arg(long, value_name = "ORDER")]
        date_order: Option<DateOrder>,
        /// Read only the column with this header or letter; FIRST,LAST names the columns of date
        /// ranges
        #[arg(long, value_name = "NAME")]
        date_column: Option<String>,
        #[command(flatten)]
        table_args: TableArgs,
    },
    /// Write a .xlsx workbook to fill in
    Template { file: PathBuf },
}

impl CalendarSubcommand {
    pub(super) fn execute(self, app: &App) -> CommandResult {
        match self {
            Self::Check { file, date_order, date_column, table_args } => {
                let table_options = table_args.into_options(OptionStyle::Flag);
                print_dates(
                    app,
                    &file,
                    &CalendarOptions::new(date_order, date_column, table_options),
                )
            }
            Self::Template { file } => write_template(&file),
        }
    }
}

fn print_dates(app: &App, path: &Path, options: &CalendarOptions) -> CommandResult {
    let calendar = Calendar::open(path, options)?;
    for notice in &calendar.notes {
        output::print_notice(escape_text(notice));
    }
    output::print_notice(format_args!("{} non-working days", calendar.days.len()));
    if app.is_json_output() {
        output::print_json_lines(calendar.days)
    } else {
        output::print_lines(calendar.list_dates())
    }
}

fn write_template(path: &Path) -> CommandResult {
    let create_error = |cause: &dyn Display| {
        Code::InvalidInput.with_message(format!("cannot write {}: {cause}", path.display()))
    };
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xlsx")) {
        let cause = "the template is a workbook, so its name must end in .xlsx";
        return Err(create_error(&cause).into());
    }
    let mut file = File::create_new(path).map_err(|error| create_error(&error))?;
    file.write_all(&calendar::build_template()).map_err(|error| create_error(&error))?;
    output::print_notice(format_args!("wrote {}", path.display()));
    Ok(())
}
