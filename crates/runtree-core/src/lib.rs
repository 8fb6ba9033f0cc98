//! The rules and stored formats of runtree, with no I/O and no clock. Applications use the
//! `runtree` crate, not this one.
//!
//! # Main types
//!
//! A [`Run`] is the record of one execution of an activity. A [`transaction::Command`] reads and
//! changes records in a [`Transaction`], which is backed by a [`RecordCache`]. The transaction
//! becomes a [`PreparedCommit`]: one compare-and-swap [`schema::Commit`] for the state store, and
//! the [`Effects`] to perform once it is applied. Every error is a [`Problem`].
//!
//! # Layers
//!
//! A module imports only modules in the rows above it.
//!
//! | Modules | Responsibility |
//! | --- | --- |
//! | [`types`] | Ids, JSON, errors, limits, activity definitions and trace context |
//! | [`schema`] | Records, index entries, messages, counters and every stored string |
//! | [`transaction`] | The record cache, transactions, commits and the `Command` trait |
//! | [`limiter`], [`deferred`], [`reply`], [`item_set`], [`recovery`] | Used by the lifecycle |
//! | [`journal`], [`suspension`], [`signal`] | Recorded operations and waits, also used by the lifecycle |
//! | [`lifecycle`] | A run's state machine: submit, claim, finish, cancel, finalize and timers |
//! | [`inbox`], [`outbox`], [`lease`], [`deadlock`], [`replay`] | Features |
//! | [`retention`], [`migration`] | Maintenance |
//! | [`flow`], [`trigger`] | Consumers of inboxes |
//! | [`retry`] | Retries of runs and flows |
//! | [`catalog`] | Name resolution, and which of two definitions takes precedence |

pub mod catalog;
pub mod deadlock;
pub mod deferred;
pub mod flow;
pub mod inbox;
pub mod item_set;
pub mod journal;
pub mod lease;
pub mod lifecycle;
pub mod limiter;
pub mod migration;
pub mod outbox;
pub mod recovery;
pub mod replay;
pub mod reply;
pub mod retention;
pub mod retry;
pub mod schema;
pub mod signal;
pub mod suspension;
pub mod transaction;
pub mod trigger;
pub mod types;

pub use inbox::{Inbox, Routing, Rule};
pub use schema::{
    AdmissionStage, AdmissionState, AttemptOwner, ChildFingerprint, ChildList, ChildRef,
    DeferredExchangeState, FinalizationCursor, FinalizationPhase, FlowRole, FlowRun,
    IdempotencyKey, IdleIntervals, LogLine, MismatchDecision, NamespaceSettings, ParentRef,
    Payload, PendingReplies, PermitDelegation, ReplyTo, Run, RunKind, RunMetadata, TriggerOrigin,
    TriggerState, derive_trigger_id,
};
pub use transaction::{Effects, PreparedCommit, RecordCache, StatusSpan, Transaction};
pub use trigger::{Day, MisfirePolicy, Schedule, Trigger, find_time_zone};
pub use types::{
    ChildKind, Code, Definition, Failure, FailureKind, FlowPlan, Id, Json, KeepActive, Limit,
    Millis, OnInputChange, Problem, Progress, Rate, Retries, SHARD_COUNT, Shard, Status, Trace,
    When, format_choices, format_suggestion, get_name_scope, limits, to_millis,
};
