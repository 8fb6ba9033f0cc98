//! Maps the errors of the redis crate and of Redis to errors that name their cause.

use redis::{ErrorKind, RedisError};
use runtree_core::{Code, Problem};

use crate::{error::classify_transport_error, server::Server};

/// Returns the error of the first failed command if `error` is from a pipeline, and otherwise
/// `error` itself.
pub(super) fn unwrap_pipeline_error(error: RedisError) -> RedisError {
    match error.clone().into_server_errors().as_deref() {
        Some([(_, first_error), ..]) => first_error.clone().into(),
        _ => error,
    }
}

pub(super) fn map_error(server: &Server, error: RedisError) -> Problem {
    let error = unwrap_pipeline_error(error);
    let error_text = error.to_string();
    let (code, cause) = match error.code() {
        _ if error.kind() == ErrorKind::AuthenticationFailed => {
            (Code::Denied, "refused the user name or password")
        }
        Some("WRONGPASS") => (Code::Denied, "refused the user name or password"),
        Some("NOAUTH") => (Code::Denied, "requires a password, and the URL has none"),
        Some("NOPERM") => (Code::Denied, "gives this user no permission"),
        Some("ERR") if error_text.contains("can't") || error_text.contains("ACL") => {
            (Code::Denied, "gives this user no permission")
        }
        Some("ERR") if error_text.contains("max number of clients") => {
            (Code::Unreachable, "has reached maxclients")
        }
        // The primary was demoted during the call.
        Some("ERR") if error_text.contains("replica") => {
            (Code::Unreachable, "is no longer the primary")
        }
        Some("ERR" | "WRONGTYPE" | "CROSSSLOT") => (Code::Denied, "refused a command"),
        _ => classify_transport_error(&error_text),
    };
    server.build_error(code, format_args!("{cause}: {error_text}"))
}
