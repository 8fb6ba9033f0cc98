//! A job system whose activities **start**, **wait** for, **call** and **queue** their children.
//!
//! ```
//! use runtree::{Activity, Client, Context, Outcome, Result, When, Worker};
//!
//! const ADD_FIVE: Activity<i64, i64> = Activity::new("add-five").attempts(3);
//! const TOTAL: Activity<Vec<i64>, i64> = Activity::new("total");
//! const ALERT: Activity<String> = Activity::new("alert");
//!
//! async fn add_five(_: Context, n: i64) -> Result<i64> {
//!     Ok(n + 5)
//! }
//!
//! async fn total(cx: Context, numbers: Vec<i64>) -> Result<i64> {
//!     cx.queue(ALERT, "total failed".into()).when(When::Failure).await?;
//!     let bonus = cx.start(ADD_FIVE, 100).await?;
//!     let sum: i64 = cx.call_all(ADD_FIVE, numbers).await?.iter().sum();
//!     Ok(match cx.wait(bonus).await? {
//!         Outcome::Succeeded(n) => sum + n,
//!         _ => sum,
//!     })
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<()> {
//! # let data_directory = tempfile::tempdir()?;
//! let client = Client::embedded(&data_directory).await?; // or Client::from_env()
//! let worker =
//!     Worker::new(&client).register(ADD_FIVE, add_five).register(TOTAL, total).spawn().await?;
//! assert_eq!(client.call(TOTAL, vec![1, 2]).await?, 118);
//! worker.stop().await;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Client`] submits and inspects runs. A [`Worker`] executes them, and gives each activity a
//! [`Context`] with the four operations.

#![warn(missing_docs)]

// Each module uses only the modules in the groups above it.
mod activity;
mod error;
pub mod inspect;
mod outcome;
mod params;
mod settings;
#[cfg(feature = "otlp")]
pub mod telemetry;

mod apply;
mod builders;
mod flow;
mod request;

mod client;

pub mod bulk;
mod context;
mod coordinator;
mod doctor;

mod handler;
mod instance;

mod worker;

#[cfg(feature = "testing")]
pub mod testing;

pub use runtree_core::{
    ChildKind, Code, Day, Definition, Failure, FailureKind, FlowPlan, Inbox, Json, KeepActive,
    Limit, MisfirePolicy, MismatchDecision, OnInputChange, Problem, Progress, Rate, Retries, Rule,
    Status, Trigger, When,
    catalog::{Applying, CatalogChange, ChangeAction, Definitions, SettingChange},
    lease::WorkerState,
    retry::RetryMode,
    types::{HumanDuration, parse_duration},
};
pub use runtree_engine::{
    encoding::ContentType,
    ingress::{RejectedMessage, RetrySummary},
    services::{
        inboxes::{InboxItem, ItemSelection, PushRequest, PushResult},
        signals::{SignalReceipt, SignalRequest, SignalTarget},
        submitter::{AcceptedSubmission, Submission},
    },
    view::{PendingReason, Run, RunId, WaitingFor},
};
#[cfg(feature = "calendars")]
pub use runtree_formats::calendar;
pub use {jiff, uuid};

pub use crate::{
    activity::{Activity, ActivityRef, ActivityTarget},
    builders::{Push, Retry, SendSignal},
    client::Client,
    context::{Context, SignalWait},
    coordinator::Coordinator,
    doctor::{Finding, Severity, doctor},
    error::{Error, Permanent, Result},
    flow::{Batch, Flow},
    inspect::{Filter, LogLine, Tree, WorkerInfo},
    instance::Instance,
    outcome::{Outcome, QueuedChild},
    request::Request,
    settings::Settings,
    worker::{RunningWorker, Worker},
};
