//! Saves a namespace's Redis keys and RabbitMQ messages to a file, and restores them.

use std::path::Path;

use bytes::Bytes;
use lapin::options::BasicGetOptions;
use runtree_core::{
    When,
    schema::{Queue, QueueClass},
};
use runtree_storage::{Amqp, Broker};
use runtree_tests::{get_shared_amqp_url, get_shared_redis_url, run_rabbitmqctl};

/// The name of each hash, sorted set and queue without the namespace, its type, and its contents.
type Dump = Vec<(String, String, Vec<Bytes>)>;

pub(super) fn query_redis<T: redis::FromRedisValue>(command: &mut redis::Cmd) -> T {
    command.query(&mut redis::Client::open(get_shared_redis_url()).unwrap()).unwrap()
}

pub(super) async fn write_dump(namespace: &str, path: &Path) {
    let mut dump = Dump::new();
    for key in query_redis::<Vec<String>>(redis::cmd("KEYS").arg(format!("{namespace}:*"))) {
        let key_type: String = query_redis(redis::cmd("TYPE").arg(&key));
        let contents = match key_type.as_str() {
            "hash" => query_redis(redis::cmd("HGETALL").arg(&key)),
            _ => query_redis(redis::cmd("ZRANGE").arg(&key).arg(0).arg(-1)),
        };
        dump.push((key[namespace.len()..].into(), key_type, contents));
    }
    let (_connection, channel) = super::in_progress::open_channel().await;
    for queue in run_rabbitmqctl(&["list_queues", "name"]).await.lines() {
        let Some(name) = queue.strip_prefix(&format!("{namespace}.")) else { continue };
        let mut bodies = Vec::new();
        while let Some(message) =
            channel.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap()
        {
            bodies.push(message.delivery.data.into());
        }
        dump.push((name.into(), "queue".into(), bodies));
    }
    std::fs::write(path, rmp_serde::to_vec(&dump).unwrap()).unwrap();
}

pub(super) async fn restore_dump(namespace: &str, path: &Path) {
    let dump: Dump = rmp_serde::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let broker = Amqp::new(&get_shared_amqp_url(), namespace).unwrap();
    for (name, object_type, contents) in dump {
        let key = format!("{namespace}{name}");
        let contents = Vec::from_iter(contents.iter().map(|bytes| &bytes[..]));
        match (&*object_type, name.split_once('.')) {
            ("hash", _) => query_redis(redis::cmd("HSET").arg(key).arg(contents)),
            ("zset", _) => {
                let members = Vec::from_iter(contents.iter().map(|member| (0, member)));
                query_redis(redis::cmd("ZADD").arg(key).arg(members))
            }
            (_, Some(("deferred", parent))) => {
                let messages = contents.iter().map(|body| (When::Always, body.to_vec().into()));
                broker.publish_deferred(parent.parse().unwrap(), messages.collect()).await.unwrap();
            }
            (_, Some((class_name, activity))) => {
                let queue_class =
                    if class_name == "roots" { QueueClass::Roots } else { QueueClass::Children };
                let queue = Queue { class: queue_class, activity: activity.into() };
                for body in contents {
                    broker.publish(&queue, body.to_vec().into()).await.unwrap();
                }
            }
            (_, None) => assert!(contents.is_empty()),
        }
    }
    broker.close().await;
}
