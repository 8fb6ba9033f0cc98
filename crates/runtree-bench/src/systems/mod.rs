//! The job systems under measurement. Each has one worker process, and stores its results in Redis.

#[cfg(feature = "peers")]
pub mod apalis;
#[cfg(feature = "peers")]
pub mod bullmq;
pub mod celery;
pub mod runtree;

use ::runtree::Result;

use self::runtree::Runtree;
use crate::workload::Workload;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum SystemKind {
    Runtree,
    Bullmq,
    Apalis,
    Celery,
}

impl SystemKind {
    /// Returns the name of the system's package.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Runtree => "runtree",
            Self::Bullmq => "bullmq-official",
            Self::Apalis => "apalis-redis",
            Self::Celery => "celery",
        }
    }

    pub fn supports_workload(self, workload: Workload) -> bool {
        match workload {
            Workload::Call => self == Self::Runtree,
            Workload::Family | Workload::Follow => self != Self::Apalis,
            _ => true,
        }
    }

    /// Starts the system, runs one pass of `workload`, and stops the system.
    pub async fn measure_workload(self, workload: Workload, root_count: i64) -> Result<f64> {
        match self {
            Self::Runtree => {
                Runtree::start(&[]).await?.measure_workload(workload, root_count).await
            }
            #[cfg(feature = "peers")]
            Self::Bullmq => {
                workload.measure_system(&bullmq::Bullmq::start().await?, root_count).await
            }
            #[cfg(feature = "peers")]
            Self::Apalis => {
                workload.measure_system(&apalis::Apalis::start(workload).await?, root_count).await
            }
            #[cfg(not(feature = "peers"))]
            Self::Bullmq | Self::Apalis => Err("built without the feature `peers`".into()),
            Self::Celery => celery::measure_workload(workload, root_count).await,
        }
    }
}

/// Reads a peer's setting from the environment `variable`, which exists for tuning the peer.
/// `default` is the best value that tuning has found.
#[cfg(feature = "peers")]
fn read_peer_setting(variable: &str, default: usize) -> usize {
    std::env::var(variable).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}
