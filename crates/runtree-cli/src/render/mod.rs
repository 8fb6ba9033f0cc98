//! Formats runs, run trees and tables as human-readable text.

mod run;
mod table;
mod tree;

pub(crate) use self::{
    run::{format_block_reason, format_run_details, format_status, format_timestamp},
    table::format_table,
    tree::{TreeStyle, format_tree},
};
