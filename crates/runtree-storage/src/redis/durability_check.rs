//! Reads the settings, replicas and markers of each primary, and updates the markers.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::{join, try_join, try_join_all};
use redis::{InfoDict, RedisResult};
use runtree_core::{Code, SHARD_COUNT, Shard};

use super::{
    RESPONSE_TIMEOUT,
    acknowledgement::{FSYNC_TIMEOUT, REPLICA_TIMEOUT, probe_fsync, probe_replicas},
    connection::RedisConnection,
    durability::{
        Acknowledgement, DurabilityError, DurabilityOptions, DurabilityStatus, FSYNC_PARAMETERS,
        Observation,
    },
    errors::map_error,
    marker::{PrimaryIdentity, read_markers, replace_marker},
    peers::{Peers, PrimaryHost, format_host},
    replicas::{ReplicaCounts, count_replicas},
    topology::{ShardGroup, read_shard_groups},
};
use crate::{Result, address::Address, schema::redis::Keyspace};

/// How long a new connection waits for a replica that has never acknowledged an offset. It is short
/// because that replica may be loading its initial snapshot.
const NEW_REPLICA_TIMEOUT: Duration = Duration::from_millis(200);

/// The state of every primary that holds a shard, at one time.
pub(super) struct DurabilityReport {
    pub primaries: Vec<Primary>,
}

pub(super) struct Primary {
    pub shards: Vec<Shard>,
    pub durability: DurabilityStatus,
    /// Whether a replica is connected that does not acknowledge writes yet.
    pub has_syncing_replica: bool,
    is_config_forbidden: bool,
}

impl DurabilityReport {
    pub fn get_primary(&self, shard: Shard) -> &Primary {
        let primary = self.primaries.iter().find(|primary| primary.shards.contains(&shard));
        primary.expect("every shard has a primary")
    }
}

/// Why a check runs.
#[derive(Clone)]
pub(super) enum CheckReason {
    /// The first connection of a process.
    Startup,
    Reconnect,
    /// The previous check of the same connection is too old.
    Refresh(Arc<DurabilityReport>),
}

pub(super) struct DurabilityChecker {
    address: Arc<Address>,
    keyspace: Keyspace,
    options: DurabilityOptions,
    peers: Peers,
}

/// The replies of one primary.
struct PrimaryReplies {
    group: ShardGroup,
    info: InfoDict,
    config: Option<HashMap<String, String>>,
}

impl DurabilityChecker {
    pub fn new(address: Arc<Address>, keyspace: Keyspace, options: DurabilityOptions) -> Self {
        Self { peers: Peers::new(address.clone()), address, keyspace, options }
    }

    pub async fn check(
        &self,
        connection: &RedisConnection,
        reason: &CheckReason,
    ) -> Result<DurabilityReport> {
        let check = self.check_primaries(connection, reason);
        self.address.server.run_with_timeout(RESPONSE_TIMEOUT, check).await
    }

    async fn check_primaries(
        &self,
        connection: &RedisConnection,
        reason: &CheckReason,
    ) -> Result<DurabilityReport> {
        let find_peers = async {
            if connection.is_cluster() {
                Vec::new()
            } else {
                self.peers.find_primaries(&connection.url).await
            }
        };
        let (replies, peers) = join(self.read_primaries(connection, reason), find_peers).await;
        let (markers, replies) = replies?;
        let check = |replies| self.check_primary(connection, reason, replies, &markers, &peers);
        Ok(DurabilityReport { primaries: try_join_all(replies.into_iter().map(check)).await? })
    }

    /// Returns the markers, indexed by shard, and the replies of each primary.
    async fn read_primaries(
        &self,
        connection: &RedisConnection,
        reason: &CheckReason,
    ) -> Result<(Vec<String>, Vec<PrimaryReplies>)> {
        // Outside Cluster mode, the marker of shard 0 stands for all. In a Cluster, reading the
        // markers first also updates the client's slot map, by which `INFO` is routed.
        let marker_count = if connection.is_cluster() { SHARD_COUNT } else { 1 };
        let result = try_join(
            read_markers(connection, &self.keyspace, marker_count),
            read_shard_groups(connection, &self.keyspace),
        )
        .await;
        let (markers, groups) = self.convert_error(result)?;
        let read_primary = |group| self.read_primary(connection, reason, group);
        Ok((markers, try_join_all(groups.into_iter().map(read_primary)).await?))
    }

    async fn read_primary(
        &self,
        connection: &RedisConnection,
        reason: &CheckReason,
        group: ShardGroup,
    ) -> Result<PrimaryReplies> {
        let routing_key = self.keyspace.build_routing_key(group.shards[0]);
        let read_info = async {
            let mut command = redis::cmd("INFO");
            command.arg(&["server", "memory", "persistence", "replication"]);
            self.convert_error(connection.query::<InfoDict>(&routing_key, command).await)
        };
        let read_config = async {
            // Each denied command adds an entry to the server's ACL log.
            if let CheckReason::Refresh(previous) = reason
                && previous.get_primary(group.shards[0]).is_config_forbidden
            {
                return Ok(None);
            }
            let mut command = redis::cmd("CONFIG");
            command.arg("GET").arg(&FSYNC_PARAMETERS);
            let result = connection.query::<HashMap<_, _>>(&routing_key, command).await;
            let config = self.ignore_permission_error(result)?;
            Ok(config.filter(|config| config.contains_key(FSYNC_PARAMETERS[0])))
        };
        let (info, config) = try_join(read_info, read_config).await?;
        let server = &self.address.server;
        // Until it has loaded its append-only file, it reports that it has none.
        if info.get::<u8>("loading") == Some(1) {
            return Err(server.build_error(Code::Unreachable, "is loading its data"));
        }
        if info.get::<String>("role").is_some_and(|role| role != "master") {
            return Err(server.build_error(Code::Unreachable, "is no longer the primary"));
        }
        Ok(PrimaryReplies { group, info, config })
    }

    async fn check_primary(
        &self,
        connection: &RedisConnection,
        reason: &CheckReason,
        PrimaryReplies { group, info, config }: PrimaryReplies,
        markers: &[String],
        peers: &[PrimaryHost],
    ) -> Result<Primary> {
        let shard = group.shards[0];
        let conflict = find_primary_conflict(connection, &info, peers);
        // A probe costs a write, so it runs only until one check has found no error.
        let should_probe = conflict.is_none()
            && match reason {
                CheckReason::Refresh(previous) => {
                    previous.get_primary(shard).durability.error.is_some()
                }
                CheckReason::Startup | CheckReason::Reconnect => true,
            };
        let counts = count_replicas(&info);
        let live_replica_count = if should_probe {
            self.count_live_replicas(connection, shard, counts).await?
        } else {
            counts.live
        };

        let identity = PrimaryIdentity::new(group.node_id.as_deref(), &info);
        let mut own_markers = Vec::new();
        for &shard in &group.shards {
            if let Some(marker) = markers.get(usize::from(shard)) {
                own_markers.push((shard, marker.as_str()));
            }
        }
        // Starting a process with `redis_replicas = 0` clears the markers.
        let is_reset =
            matches!(reason, CheckReason::Startup) && self.options.replica_count == Some(0);
        let has_had_replica = live_replica_count > 0
            || (!is_reset && own_markers.iter().any(|(_, marker)| identity.owns_marker(marker)));
        if conflict.is_none() {
            let value = if has_had_replica { identity.id.as_str() } else { "" };
            self.update_markers(connection, &group, &own_markers, value).await?;
        }

        let observation = Observation {
            info: &info,
            config: config.as_ref(),
            has_had_replica,
            live_replica_count,
        };
        let mut durability = DurabilityStatus::evaluate(&observation, self.options);
        durability.error = conflict.or(durability.error);
        if should_probe
            && durability.error.is_none()
            && durability.acknowledgement == Acknowledgement::Fsync
        {
            durability.error = self.check_fsync(connection, shard).await?;
        }
        Ok(Primary {
            shards: group.shards,
            durability,
            has_syncing_replica: counts.connected > live_replica_count,
            is_config_forbidden: config.is_none(),
        })
    }

    /// Counts replicas by a write, since `INFO` takes seconds to show that one has stopped.
    async fn count_live_replicas(
        &self,
        connection: &RedisConnection,
        shard: Shard,
        counts: ReplicaCounts,
    ) -> Result<u8> {
        if counts.online == 0 {
            return Ok(0);
        }
        let required_count = self.options.replica_count.unwrap_or(1).clamp(1, counts.online);
        let timeout = if counts.live > 0 { REPLICA_TIMEOUT } else { NEW_REPLICA_TIMEOUT };
        let probe =
            probe_replicas(connection, &self.keyspace, shard, required_count, timeout).await;
        Ok(self.ignore_permission_error(probe)?.unwrap_or(counts.live))
    }

    async fn check_fsync(
        &self,
        connection: &RedisConnection,
        shard: Shard,
    ) -> Result<Option<DurabilityError>> {
        let probe_result = probe_fsync(connection, &self.keyspace, shard).await;
        let Some(is_synced) = self.ignore_permission_error(probe_result)? else {
            let cause = "this user has no permission to verify that writes are synced (add \
                         `+config|get` to its ACL)";
            return Ok(Some(DurabilityError::DataLoss { cause: cause.into() }));
        };
        Ok(if is_synced { None } else { Some(build_fsync_error()) })
    }

    /// Sets each of `markers` to `value`.
    async fn update_markers(
        &self,
        connection: &RedisConnection,
        group: &ShardGroup,
        markers: &[(Shard, &str)],
        value: &str,
    ) -> Result<()> {
        let outdated: Vec<_> = markers.iter().filter(|(_, marker)| *marker != value).collect();
        if outdated.is_empty() {
            return Ok(());
        }
        // If a slot has moved meanwhile, `INFO` may have come from another primary.
        let current_groups =
            self.convert_error(read_shard_groups(connection, &self.keyspace).await)?;
        if !current_groups.contains(group) {
            return Err(self.address.server.build_error(Code::Unreachable, "is moving a slot"));
        }
        let mut replacements = Vec::new();
        for (shard, marker) in outdated {
            replacements.push(replace_marker(connection, &self.keyspace, *shard, marker, value));
        }
        // A user that may not write can still read.
        self.ignore_permission_error(try_join_all(replacements).await).map(drop)
    }

    fn convert_error<T>(&self, result: RedisResult<T>) -> Result<T> {
        result.map_err(|error| map_error(&self.address.server, error))
    }

    /// Returns `None` if the command is forbidden to this user or disabled.
    fn ignore_permission_error<T>(&self, result: RedisResult<T>) -> Result<Option<T>> {
        match self.convert_error(result) {
            Err(error) if error.code() == Code::Denied => Ok(None),
            result => result.map(Some),
        }
    }
}

pub(super) fn build_fsync_error() -> DurabilityError {
    let cause =
        format!("it did not sync a write within {FSYNC_TIMEOUT:?} (set `appendfsync always`)");
    DurabilityError::DataLoss { cause }
}

/// Servers are compared by `run_id`, since one server can be listed under two names.
fn find_primary_conflict(
    connection: &RedisConnection,
    info: &InfoDict,
    peers: &[PrimaryHost],
) -> Option<DurabilityError> {
    let connected = PrimaryHost { host: format_host(&connection.url), run_id: info.get("run_id")? };
    let mut host_by_run_id = HashMap::new();
    for primary in peers.iter().chain([&connected]) {
        host_by_run_id.insert(&primary.run_id, primary.host.clone());
    }
    let mut hosts: Vec<_> = host_by_run_id.into_values().collect();
    hosts.sort_unstable();
    (hosts.len() > 1).then_some(DurabilityError::MultiplePrimaries { hosts })
}
