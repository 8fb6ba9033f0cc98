//! Maps the errors of lapin and RabbitMQ to errors that name their cause.

use lapin::ErrorKind;
use runtree_core::{Code, Problem};

use crate::{error::classify_transport_error, server::Server};

// AMQP reply codes.
const ACCESS_REFUSED: u16 = 403;
/// An exclusive queue belongs to another connection.
pub(super) const RESOURCE_LOCKED: u16 = 405;
const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

pub(super) fn map_error(server: &Server, error: &lapin::Error) -> Problem {
    let (code, cause) = match error.kind() {
        ErrorKind::ProtocolError(reply) => {
            classify_reply(reply.get_id(), reply.get_message().as_str())
        }
        ErrorKind::ChannelsLimitReached => {
            (Code::Unreachable, "has no free channel on this connection (channel_max)")
        }
        _ => classify_transport_error(&error.to_string()),
    };
    server.build_error(code, format_args!("{cause}: {error}"))
}

/// One reply code has many causes, which only the reply text distinguishes.
fn classify_reply(reply_code: u16, reply_text: &str) -> (Code, &'static str) {
    match reply_code {
        ACCESS_REFUSED | PRECONDITION_FAILED if reply_text.contains("': queue limit") => (
            Code::QuotaExceeded,
            "has reached its queue quota (max-queues or cluster_queue_limit); a namespace needs 6 \
             queues, and 2 for each activity",
        ),
        PRECONDITION_FAILED if reply_text.contains("': exchange limit") => {
            (Code::QuotaExceeded, "has reached its exchange quota (cluster_exchange_limit)")
        }
        ACCESS_REFUSED if reply_text.contains("Login") => {
            (Code::Denied, "refused the user name or password")
        }
        ACCESS_REFUSED => (Code::Denied, "gives this user no permission"),
        NOT_ALLOWED if reply_text.contains("limit") && reply_text.contains("reached") => {
            (Code::Denied, "has reached a limit on connections or channels")
        }
        NOT_ALLOWED => (Code::Denied, "has no such vhost, or gives this user no permission in it"),
        PRECONDITION_FAILED if reply_text.contains("inequivalent") => {
            (Code::Denied, "has a queue or exchange of this name with different settings")
        }
        PRECONDITION_FAILED => (Code::Denied, "refused a request"),
        _ => (Code::Unreachable, "closed the connection or a channel"),
    }
}
