//! The result type, and the errors that Redis and RabbitMQ have in common.

use std::fmt::Display;

use runtree_core::{Code, Problem};

/// The result of a storage operation.
pub type Result<T> = std::result::Result<T, Problem>;

/// `cause` must not quote the URL, which may contain a password.
pub(crate) fn build_url_error(product_name: &str, cause: impl Display) -> Problem {
    Code::InvalidSetting.with_message(format!(
        "the {product_name} URL is not valid: {cause} (percent-encode special characters in a \
         password)"
    ))
}

/// Returns the code and the description of an error that has no reply code from the server.
/// The client libraries report a TLS failure only in `error_text`.
pub(crate) fn classify_transport_error(error_text: &str) -> (Code, &'static str) {
    if error_text.contains("invalid peer certificate") {
        (Code::Denied, "has a certificate that is not trusted; check the host name and cacertfile")
    } else if error_text.contains("Certificate") || error_text.contains("UnknownCA") {
        (Code::Denied, "requires a client certificate that it trusts; check certfile and keyfile")
    } else {
        (Code::Unreachable, "cannot be reached")
    }
}
