//! Parses the input files of runtree.
//!
//! [`items`] reads the inputs of runs, and [`calendar`] reads non-working days. Both get their rows
//! from one table reader for CSV files and workbooks, which [`TableOptions`] configures. An
//! ambiguous file is rejected with an error that names the line and the option that resolves the
//! ambiguity.

pub mod calendar;
pub mod items;
mod options;
mod table;
mod text;

use runtree_core::{Code, Problem};

pub use self::options::{Delimiter, Encoding, OptionStyle, TableOptions};

type Result<T> = std::result::Result<T, Problem>;

fn create_input_error(message: impl Into<String>) -> Problem {
    Code::InvalidInput.with_message(message)
}

fn map_read_error(error: std::io::Error) -> Problem {
    create_input_error(format!("it cannot be read: {error}"))
}
