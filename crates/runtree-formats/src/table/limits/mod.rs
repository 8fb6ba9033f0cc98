//! Rejects a workbook that would need too much memory, before calamine allocates it.
//!
//! A small file can hold a large table: by compression, by many references to one long string, by
//! repeat counts, or by two cells that are far apart.

mod archive;
mod ods;
mod xls;

use runtree_core::{Code, Problem};

pub(super) use self::{
    archive::{ArchiveKind, check_archive},
    xls::check_xls,
};
use crate::Result;

/// The error is a `Problem`, or else a library's, which means that the file is damaged.
pub(super) type WorkbookResult<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each limit applies to the sum over all sheets.
pub(crate) struct WorkbookLimits {
    pub max_file_bytes: u64,
    pub max_unpacked_bytes: u64,
    /// Cells that are not empty.
    pub max_cell_count: u64,
    /// The text of all cells, in which a shared string counts once for each use.
    pub max_text_bytes: u64,
    /// Rows times columns of an .xls or .ods file, for which calamine also stores empty cells.
    pub max_area: u64,
}

fn create_limit_error(limit: impl std::fmt::Display) -> Problem {
    Code::OverLimit.with_message(format!("it is too large: the limit is {limit}"))
}

fn check_bytes(actual: u64, limit: u64, subject: &str) -> Result<()> {
    if actual > limit {
        return Err(create_limit_error(format_args!("{} MiB{subject}", limit >> 20)));
    }
    Ok(())
}

impl WorkbookLimits {
    pub fn check_file_bytes(&self, byte_count: usize) -> Result<()> {
        check_bytes(byte_count as u64, self.max_file_bytes, "")
    }

    fn check_unpacked_bytes(&self, byte_count: u64) -> Result<()> {
        check_bytes(byte_count, self.max_unpacked_bytes, " unpacked")
    }

    pub(super) fn check_text_bytes(&self, byte_count: u64) -> Result<()> {
        check_bytes(byte_count, self.max_text_bytes, " of text in all cells")
    }

    pub fn check_cell_count(&self, cell_count: u64) -> Result<()> {
        if cell_count > self.max_cell_count {
            return Err(create_limit_error(format_args!("{} filled cells", self.max_cell_count)));
        }
        Ok(())
    }

    pub(super) fn create_area_error(&self) -> Problem {
        create_limit_error(format_args!(
            "an area of {} cells in an .xls or .ods file",
            self.max_area
        ))
    }
}
