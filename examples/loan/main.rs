//! A loan that takes days: parallel checks, an approval, a payout, a webhook and a compensation.
//!
//!     cargo run --bin loan -- dev
//!
//! The simulated services keep their state in `loans.db`, or the file that `LOANS_DB` names.

mod process;
mod services;

use crate::services::Services;

fn main() -> std::process::ExitCode {
    runtree_cli::main(async |worker| {
        let database_path = std::env::var("LOANS_DB").unwrap_or("loans.db".into());
        let currency = std::env::var("LOAN_CURRENCY").ok();
        Ok(process::register_activities(worker, Services::open(database_path, currency)?))
    })
}
