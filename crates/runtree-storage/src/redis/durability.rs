//! Decides, without I/O, what makes a commit durable on one primary, or why nothing can.

use std::{collections::HashMap, fmt};

use redis::InfoDict;

/// The first release that has `WAITAOF`.
const WAITAOF_VERSION: [u32; 2] = [7, 2];

/// The settings that override the default durability rules.
#[derive(Clone, Copy, Debug, Default)]
pub struct DurabilityOptions {
    /// Accepts any persistence and eviction settings. The replica and primary checks still apply.
    pub allow_data_loss: bool,
    /// How many replicas must acknowledge a commit. `None` means one if the primary has had one.
    pub replica_count: Option<u8>,
}

/// What a commit must receive before its result is returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Acknowledgement {
    /// Only the script's reply, which Redis sends after the fsync.
    Reply,
    /// A `WAITAOF` reply.
    Fsync,
    /// A `WAIT` reply with at least this many replicas.
    Replicas(u8),
}

/// Why commits are refused. Its `Display` text is meant to follow the name of the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DurabilityError {
    /// The persistence or eviction settings are unsafe.
    DataLoss { cause: String },
    /// Too few replicas acknowledge writes. `configured_count` is the setting `redis_replicas`.
    MissingReplicas { actual_count: u8, configured_count: Option<u8> },
    /// These listed hosts are distinct servers, and each is a primary.
    MultiplePrimaries { hosts: Vec<String> },
}

impl fmt::Display for DurabilityError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DataLoss { cause } => write!(
                f,
                "would lose runs: {cause}. If losing runs is acceptable, set \
                 RUNTREE_ALLOW_DATA_LOSS=true"
            ),
            Self::MissingReplicas { configured_count: None, .. } => f.write_str(
                "has had a replica, and none acknowledges writes now, so writes are refused. If \
                 the replica is permanently gone, run any command once with `redis_replicas = 0` \
                 (RUNTREE_REDIS_REPLICAS=0)",
            ),
            Self::MissingReplicas { actual_count, configured_count: Some(count) } => write!(
                f,
                "has {actual_count} replicas that acknowledge writes, and redis_replicas is \
                 {count}, so writes are refused"
            ),
            Self::MultiplePrimaries { hosts } => write!(
                f,
                "has {} primaries ({}), so writes are refused until only one is a primary",
                hosts.len(),
                hosts.join(" and ")
            ),
        }
    }
}

/// The durability of one primary.
#[derive(Clone, Debug)]
pub struct DurabilityStatus {
    /// The `redis_version` that `INFO` reports.
    pub version: String,
    pub acknowledgement: Acknowledgement,
    /// Set if commits are refused.
    pub error: Option<DurabilityError>,
    /// A risk of data loss for which commits are not refused.
    pub warning: Option<String>,
}

/// What was observed on one primary.
pub(super) struct Observation<'a> {
    pub info: &'a InfoDict,
    /// The values of [`FSYNC_PARAMETERS`], or `None` if `CONFIG GET` is forbidden.
    pub config: Option<&'a HashMap<String, String>>,
    pub has_had_replica: bool,
    pub live_replica_count: u8,
}

/// The configuration parameters that `INFO` does not report.
pub(super) const FSYNC_PARAMETERS: [&str; 2] = ["appendfsync", "no-appendfsync-on-rewrite"];

impl DurabilityStatus {
    pub(super) fn evaluate(observation: &Observation, options: DurabilityOptions) -> Self {
        let &Observation { info, config, has_had_replica, live_replica_count } = observation;
        let version: String = info.get("redis_version").unwrap_or_default();
        let required_count = options.replica_count.unwrap_or(has_had_replica.into());
        let mut acknowledgement = match required_count {
            0 => Acknowledgement::Reply,
            count => Acknowledgement::Replicas(count),
        };
        let mut causes = Vec::new();
        let mut warning = None;

        if info.get::<u8>("aof_enabled") != Some(1) {
            // A primary that restarts empty makes its replicas discard their data, and forgets
            // that it had any. Only the operator knows that it is never restarted as a primary.
            if options.replica_count.is_some_and(|count| count > 0) {
                warning = Some(
                    "has no append-only file, so every run is lost if the primary restarts before \
                     a replica is promoted"
                        .to_owned(),
                );
            } else {
                causes.push(
                    "it has no append-only file (set `appendonly yes`, or set `redis_replicas = \
                     1` if a failed primary is always replaced by its replica)"
                        .to_owned(),
                );
            }
        } else if required_count == 0 {
            match config {
                Some(config) => causes.extend(find_unsafe_fsync_settings(config)),
                None if !is_version_at_least(&version, WAITAOF_VERSION) => {
                    warning = Some(format!(
                        "forbids CONFIG GET and version {version} has no WAITAOF, so `appendfsync \
                         always` cannot be verified"
                    ));
                }
                None if options.allow_data_loss => {
                    warning =
                        Some("forbids CONFIG GET, so `appendfsync always` is not verified".into());
                }
                None => acknowledgement = Acknowledgement::Fsync,
            }
        }
        causes.extend(find_unsafe_eviction_policy(info));
        if required_count == 0 && live_replica_count > 0 {
            let risk = "has a replica, and redis_replicas is 0, so a failover can lose runs";
            warning = Some(risk.into());
        }

        let mut error = None;
        if live_replica_count < required_count {
            error = Some(DurabilityError::MissingReplicas {
                actual_count: live_replica_count,
                configured_count: options.replica_count,
            });
        }
        if !causes.is_empty() {
            let cause = causes.join(", and ");
            if options.allow_data_loss {
                warning = Some(format!("would lose runs: {cause}"));
            } else {
                error = Some(DurabilityError::DataLoss { cause });
            }
        }
        Self { version, acknowledgement, error, warning }
    }
}

fn find_unsafe_fsync_settings(config: &HashMap<String, String>) -> impl Iterator<Item = String> {
    FSYNC_PARAMETERS.into_iter().zip(["always", "no"]).filter_map(|(name, expected)| {
        let actual = config.get(name).filter(|actual| *actual != expected)?;
        Some(format!("it has `{name} {actual}` and waits for no replica (set `{name} {expected}`)"))
    })
}

fn find_unsafe_eviction_policy(info: &InfoDict) -> Option<String> {
    let policy = info.get("maxmemory_policy").unwrap_or_else(|| "(not reported)".to_owned());
    // The volatile policies evict only keys with a TTL, and runtree sets none.
    (policy != "noeviction" && !policy.starts_with("volatile-")).then(|| {
        format!("it evicts keys by the policy {policy} (set `maxmemory-policy noeviction`)")
    })
}

/// Compares the major and minor numbers. A version that cannot be parsed is assumed to be recent.
pub(super) fn is_version_at_least(version: &str, minimum: [u32; 2]) -> bool {
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    numbers.is_empty() || numbers[..] >= minimum[..]
}
