//! A connection to one primary, found by its address or through Sentinel, or to all primaries of a
//! Cluster.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::future::try_join_all;
use redis::{
    Client, Cmd, FromRedisValue, InfoDict, Pipeline, RedisResult, Value,
    aio::MultiplexedConnection,
    cluster_async::ClusterConnection,
    cluster_routing::{
        MultipleNodeRoutingInfo, Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr,
    },
};
use runtree_core::{Code, Problem, SHARD_COUNT};
use url::Url;

use super::{
    barrier::BarrierQueue,
    client::{connect_to_cluster, connect_to_node},
    durability::is_version_at_least,
    durability_cache::DurabilityCache,
    errors::map_error,
    sentinel::resolve_primary_url,
    url_options::is_sentinel_url,
};
use crate::{Result, address::Address, server::CONNECT_TIMEOUT};

/// The first release that has script flags and `redis.acl_check_cmd`.
const MIN_VERSION: [u32; 2] = [7, 0];

enum Transport {
    SingleNode(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(super) struct RedisConnection {
    transport: Transport,
    /// The client of a node on which notifications can be subscribed to.
    pub client: Client,
    /// The URL of that node.
    pub url: Url,
    is_lost: AtomicBool,
    pub durability_cache: DurabilityCache,
    /// One per primary, indexed by the first of its shards.
    pub barrier_queues: [BarrierQueue; SHARD_COUNT as usize],
}

impl RedisConnection {
    pub async fn open(address: &Address) -> Result<Self> {
        let connect_to_host =
            |url| address.server.run_with_timeout(CONNECT_TIMEOUT, Self::open_host(address, url));
        address.connect_to_any_host(connect_to_host).await
    }

    async fn open_host(address: &Address, url: &Url) -> Result<Self> {
        let server = &address.server;
        let url = if is_sentinel_url(url) {
            resolve_primary_url(address, url).await?
        } else {
            url.clone()
        };
        let (client, mut node) = connect_to_node(address, &url).await?;
        // No sections are named, because before 7.0 `INFO` rejects a list of them.
        let info: InfoDict = redis::cmd("INFO")
            .query_async(&mut node)
            .await
            .map_err(|error| map_error(server, error))?;
        let version: String = info.get("redis_version").unwrap_or_default();
        // A Sentinel reports no role.
        let role: Option<String> = info.get("role");
        if role.is_some() && !is_version_at_least(&version, MIN_VERSION) {
            let description = format_args!("is version {version}; runtree needs 7.0 or later");
            return Err(server.build_error(Code::InvalidSetting, description));
        }

        let transport = if info.get::<u8>("cluster_enabled") == Some(1) {
            Transport::Cluster(connect_to_cluster(address).await?)
        } else if role.is_none() {
            let description = "is a Sentinel; write its URL as redis+sentinel://HOST,HOST/NAME";
            return Err(server.build_error(Code::InvalidSetting, description));
        } else if role.as_deref() == Some("slave") {
            return Err(server.build_error(Code::Unreachable, "is a replica, not the primary"));
        } else {
            Transport::SingleNode(node)
        };
        Ok(Self {
            transport,
            client,
            url,
            is_lost: AtomicBool::new(false),
            durability_cache: DurabilityCache::default(),
            barrier_queues: Default::default(),
        })
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.transport, Transport::Cluster(_))
    }

    pub fn is_alive(&self) -> bool {
        !self.is_lost.load(Relaxed)
    }

    /// Makes the next operation open a new connection.
    pub fn mark_lost(&self) {
        self.is_lost.store(true, Relaxed);
    }

    /// Reconnecting recovers from both a demoted primary and an unresponsive connection.
    pub fn mark_lost_on_transient_error<T>(&self, result: &Result<T>) {
        if result.as_ref().is_err_and(Problem::is_transient) {
            self.mark_lost();
        }
    }

    /// Sends `command` to the primary that holds `routing_key`.
    pub async fn query<T: FromRedisValue>(
        &self,
        routing_key: &str,
        command: Cmd,
    ) -> RedisResult<T> {
        match &self.transport {
            Transport::SingleNode(node) => command.query_async(&mut node.clone()).await,
            Transport::Cluster(cluster) => {
                let routing = RoutingInfo::SingleNode(build_primary_route(routing_key));
                parse_reply(cluster.clone().route_command(command, routing).await?)
            }
        }
    }

    /// Sends `commands` in order, on one connection, to the primary that holds `routing_key`.
    pub async fn query_pipeline<T: FromRedisValue>(
        &self,
        routing_key: &str,
        commands: Pipeline,
    ) -> RedisResult<T> {
        match &self.transport {
            Transport::SingleNode(node) => commands.query_async(&mut node.clone()).await,
            Transport::Cluster(cluster) => {
                let command_count = commands.len();
                let route = build_primary_route(routing_key);
                let replies =
                    cluster.clone().route_pipeline(commands, 0, command_count, route).await?;
                parse_reply(Value::Array(replies))
            }
        }
    }

    /// Returns the reply to each of `commands`. Each has one key, which may be in any shard.
    pub async fn query_each<T: FromRedisValue>(&self, commands: &Pipeline) -> RedisResult<Vec<T>> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        match &self.transport {
            Transport::SingleNode(node) => commands.query_async(&mut node.clone()).await,
            Transport::Cluster(cluster) => {
                let send_command = |command| {
                    let mut cluster = cluster.clone();
                    async move { Cmd::query_async(command, &mut cluster).await }
                };
                try_join_all(commands.cmd_iter().map(send_command)).await
            }
        }
    }

    /// Returns each primary's reply to `command`, in no particular order.
    pub async fn query_all_primaries<T: FromRedisValue>(
        &self,
        command: Cmd,
    ) -> RedisResult<Vec<T>> {
        match &self.transport {
            Transport::SingleNode(node) => Ok(vec![command.query_async(&mut node.clone()).await?]),
            Transport::Cluster(cluster) => {
                let routing = RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None));
                let reply_by_node: HashMap<String, T> =
                    parse_reply(cluster.clone().route_command(command, routing).await?)?;
                Ok(reply_by_node.into_values().collect())
            }
        }
    }
}

fn build_primary_route(routing_key: &str) -> SingleNodeRoutingInfo {
    SingleNodeRoutingInfo::SpecificNode(Route::with_key(routing_key, SlotAddr::Master))
}

fn parse_reply<T: FromRedisValue>(reply: Value) -> RedisResult<T> {
    Ok(redis::from_redis_value(reply.extract_error()?)?)
}
