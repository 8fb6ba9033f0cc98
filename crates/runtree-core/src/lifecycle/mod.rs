//! The state machine of a run.
//!
//! A run is created by [`SubmitRuns`], [`SpawnChildren`] or a [retry](crate::retry), and becomes pending at
//! once, after a delay, or when its parent ends. [`ClaimRuns`] starts an attempt, [`UpdateAttempt`]
//! records its reports, and [`FinishAttempt`] ends the run or schedules another attempt. Every run
//! ends through the `finalize` module, which then processes its children.

mod cancel;
mod claim;
mod corrupt_run;
mod finalize;
mod finish;
mod hooks;
mod log;
mod manual;
mod new_run;
mod params;
mod payload;
mod prepare_wait;
mod progress;
mod reuse;
mod schedule;
mod spawn;
mod submit;
mod timer;
mod update;

pub use cancel::CancelRun;
pub use claim::{ClaimRuns, ClaimedRuns, QuarantineMode};
pub(crate) use corrupt_run::fail_run_if_corrupt;
pub(crate) use finalize::{CallState, end_run};
pub use finish::{AttemptOutcome, FinishAttempt};
pub(crate) use hooks::initialize_run;
pub(crate) use log::append_log_line;
pub use log::{LogAction, LogBuffer};
pub use manual::CompleteManualRun;
pub use new_run::NewRun;
pub(crate) use new_run::append_child;
pub use params::SetParam;
pub(crate) use params::round_params_size;
pub(crate) use payload::store_output;
pub use prepare_wait::PrepareWait;
pub(crate) use reuse::{inherit_results, mark_retried};
pub(crate) use schedule::schedule_run;
pub use spawn::{SpawnChildren, SpawnedChildren};
pub use submit::{SubmitEach, SubmitRuns};
pub use timer::FireTimer;
pub use update::{AttemptUpdate, UpdateAttempt};
