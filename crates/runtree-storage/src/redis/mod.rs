//! The state store on Redis. [`crate::schema::redis`] describes its keys.

mod acknowledgement;
mod barrier;
mod client;
mod commit_script;
mod connection;
mod durability;
mod durability_cache;
mod durability_check;
mod durable_calls;
mod errors;
mod marker;
mod memory;
mod migration;
mod peers;
mod replicas;
mod sentinel;
mod state_store;
mod topology;
mod url_options;

use std::{sync::Arc, time::Duration};

use redis::{FromRedisValue, Pipeline, RedisResult};
use runtree_core::{Code, SHARD_COUNT, schema::RecordKey};

pub use self::durability::{Acknowledgement, DurabilityError, DurabilityOptions, DurabilityStatus};
use self::{
    connection::RedisConnection,
    durability_check::{CheckReason, DurabilityChecker, DurabilityReport},
    errors::map_error,
};
use crate::{Result, address::Address, reconnecting::Reconnecting, schema::redis::Keyspace};

/// Bounds every call. It exceeds the timeouts of `WAIT` and `WAITAOF`, which a call may include.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A client of Redis for one namespace. It supports one primary, Sentinel and Cluster.
pub struct Redis {
    address: Arc<Address>,
    keyspace: Keyspace,
    options: DurabilityOptions,
    checker: Arc<DurabilityChecker>,
    connection: Reconnecting<RedisConnection>,
}

impl Redis {
    /// Connects, and fails with [`Code::NotDurable`] if Redis's settings would lose runs. Any other
    /// [`DurabilityError`] fails only commits, so that the store can still be read.
    pub async fn connect(url: &str, namespace: &str, options: DurabilityOptions) -> Result<Self> {
        let (redis, report) = Self::connect_and_check(url, namespace, options).await?;
        for primary in &report.primaries {
            if let Some(error @ DurabilityError::DataLoss { .. }) = &primary.durability.error {
                // A replica may make the settings safe once its initial sync has finished.
                let is_transient = primary.has_syncing_replica && options.replica_count.is_none();
                let code = if is_transient { Code::Unreachable } else { Code::NotDurable };
                return Err(redis.address.server.build_error(code, error));
            }
        }
        Ok(redis)
    }

    /// Connects, and returns the status of the least durable primary. A [`DurabilityError`] is
    /// reported in the status and does not fail the call.
    pub async fn inspect_durability(
        url: &str,
        namespace: &str,
        options: DurabilityOptions,
    ) -> Result<DurabilityStatus> {
        let (_, report) = Self::connect_and_check(url, namespace, options).await?;
        let statuses = report.primaries.iter().map(|primary| &primary.durability);
        let least_durable = statuses.min_by_key(|status| {
            (status.error.is_none(), status.warning.is_none(), status.acknowledgement)
        });
        Ok(least_durable.expect("every shard has a primary").clone())
    }

    async fn connect_and_check(
        url: &str,
        namespace: &str,
        options: DurabilityOptions,
    ) -> Result<(Self, Arc<DurabilityReport>)> {
        let address = Arc::new(url_options::parse_address(url)?);
        let reconnecting = Reconnecting::default();
        let connection = reconnecting
            .get_or_connect(RedisConnection::is_alive, || RedisConnection::open(&address))
            .await?;
        let database = connection.client.get_connection_info().redis_settings().db();
        let redis = Self::new(address, Keyspace::new(namespace, database), options, reconnecting);
        let report = Box::pin(connection.run_check(&redis.checker, CheckReason::Startup)).await?;
        Ok((redis, report))
    }

    fn new(
        address: Arc<Address>,
        keyspace: Keyspace,
        options: DurabilityOptions,
        connection: Reconnecting<RedisConnection>,
    ) -> Self {
        let checker = Arc::new(DurabilityChecker::new(address.clone(), keyspace.clone(), options));
        Self { address, keyspace, options, checker, connection }
    }

    async fn get_connection(&self) -> Result<Arc<RedisConnection>> {
        let connect = || RedisConnection::open(&self.address);
        self.connection.get_or_connect(RedisConnection::is_alive, connect).await
    }

    /// Connects if necessary, and then runs `call` as [`Redis::run_call`] does.
    async fn run_with_connection<T, F: Future<Output = RedisResult<T>>>(
        &self,
        call: impl FnOnce(Arc<RedisConnection>) -> F,
    ) -> Result<T> {
        let connection = self.get_connection().await?;
        self.run_call(&connection, call(connection.clone())).await
    }

    /// Awaits `call` on `connection` for at most [`RESPONSE_TIMEOUT`], and maps its error.
    async fn run_call<T>(
        &self,
        connection: &RedisConnection,
        call: impl Future<Output = RedisResult<T>>,
    ) -> Result<T> {
        let server = &self.address.server;
        let call = async { call.await.map_err(|error| map_error(server, error)) };
        let result = server.run_with_timeout(RESPONSE_TIMEOUT, call).await;
        connection.mark_lost_on_transient_error(&result);
        result
    }

    async fn query_each<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<Vec<T>> {
        self.run_with_connection(|connection| async move { connection.query_each(commands).await })
            .await
    }

    /// Runs `command` on the key with `key_suffix` in every shard, and returns the replies.
    async fn query_all_shards<T: FromRedisValue>(
        &self,
        command: &str,
        key_suffix: &str,
    ) -> Result<Vec<T>> {
        let mut pipeline = redis::pipe();
        for shard in 0..SHARD_COUNT {
            pipeline.cmd(command).arg(self.keyspace.build_key(shard, key_suffix));
        }
        self.query_each(&pipeline).await
    }

    /// Builds one `HMGET` for each group of adjacent `keys` that are in the same hash.
    fn build_read_pipeline(&self, keys: &[RecordKey]) -> Pipeline {
        let is_same_hash = |left: &RecordKey, right: &RecordKey| {
            left.kind == right.kind && left.id.shard() == right.id.shard()
        };
        let mut pipeline = redis::pipe();
        for group in keys.chunk_by(is_same_hash) {
            let hash_key = self.keyspace.build_key(group[0].id.shard(), group[0].kind.as_str());
            pipeline.cmd("HMGET").arg(hash_key);
            for key in group {
                key.with_field_bytes(|field| pipeline.arg(field));
            }
        }
        pipeline
    }
}
