//! Type erasure for request handlers, which reduces compile time.
//!
//! axum instantiates its routing code and several tower services for each handler type, and every
//! function has its own type. With [`erase`] they are instantiated only for [`ErasedHandler`].

use std::sync::Arc;

use axum::{extract::Request, handler::Handler, response::Response};
use futures_util::future::BoxFuture;

use crate::state::ServerState;

/// The future that axum returns for every handler function, so erasure adds no allocation.
type ResponseFuture = BoxFuture<'static, Response>;

#[derive(Clone)]
pub(super) struct ErasedHandler(
    Arc<dyn Fn(Request, Arc<ServerState>) -> ResponseFuture + Send + Sync>,
);

pub(super) fn erase<Extractors>(
    handler: impl Handler<Extractors, Arc<ServerState>, Future = ResponseFuture>,
) -> ErasedHandler {
    ErasedHandler(Arc::new(move |request, state| handler.clone().call(request, state)))
}

impl Handler<(), Arc<ServerState>> for ErasedHandler {
    type Future = ResponseFuture;

    fn call(self, request: Request, state: Arc<ServerState>) -> ResponseFuture {
        (self.0)(request, state)
    }
}
