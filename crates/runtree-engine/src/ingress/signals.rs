//! Parses inbound AMQP messages into signals, and commits them in order for each recipient.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use runtree_core::{Code, Id, types::HashSet};
use runtree_storage::InboundMessage;

use super::{
    MessageProcessor, is_store_error,
    submission::{Headers, parse_body},
};
use crate::{
    Result,
    retry::Backoff,
    services::{
        catalog::ActivityTarget,
        signals::{SignalReceipt, SignalRequest, SignalTarget},
    },
};

const NAME_HEADER: &str = "runtree-signal";
const RUN_KEY_HEADER: &str = "runtree-run-key";

/// A request and its index in the batch.
type IndexedRequest = (usize, SignalRequest);

pub(super) fn parse_signal(message: &InboundMessage, max_payload: usize) -> Result<SignalRequest> {
    let headers = Headers::parse(message, &[NAME_HEADER, RUN_KEY_HEADER])?;
    let Some(name) = headers.get_option(NAME_HEADER) else {
        return Err(Code::InvalidInput
            .with_message(format!("a signal needs its name in the header {NAME_HEADER}")));
    };
    let routing_key = message.routing_key();
    let target = match headers.get_option(RUN_KEY_HEADER) {
        Some(run_key) => SignalTarget::Key { activity: ActivityTarget::Named(routing_key.into()), run_key: run_key.into() },
        None => SignalTarget::Run(routing_key.parse().map_err(|_| {
            Code::InvalidInput.with_message(format!(
                "without the header {RUN_KEY_HEADER}, the routing key must be a run id, got {routing_key:?}"
            ))
        })?),
    };
    let mut request = SignalRequest::new(target, name, parse_body(message, max_payload)?);
    request.key = message.message_id().map(Into::into);
    request.continue_trace(headers.traceparent, headers.tracestate);
    Ok(request)
}

impl MessageProcessor {
    /// Groups `requests` by their recipient, whether they address it by id or by key.
    pub(super) async fn group_by_recipient(
        &self,
        requests: Vec<SignalRequest>,
    ) -> Result<Vec<Vec<IndexedRequest>>> {
        let addresses = requests.iter().filter_map(|request| match &request.target {
            SignalTarget::Key { activity, .. } => Some(activity.get_written_name()),
            SignalTarget::Run(_) => None,
        });
        let addresses: HashSet<_> = addresses.collect();
        let mut first_names = BTreeMap::new();
        if !addresses.is_empty() {
            for (address, result) in self.catalog.find_external_activities(addresses).await? {
                if let Ok(definition) = result {
                    first_names.insert(address, self.catalog.get_first_name(&definition).await?);
                }
            }
        }
        let mut groups = BTreeMap::<Id, Vec<_>>::new();
        for (index, request) in requests.into_iter().enumerate() {
            let recipient_id = match &request.target {
                SignalTarget::Run(run_id) => run_id.to_raw(),
                SignalTarget::Key { activity, run_key } => {
                    let address = activity.get_written_name();
                    Id::from_root_key(
                        first_names.get(address).map_or(address, |name| name),
                        run_key,
                    )
                }
            };
            groups.entry(recipient_id).or_default().push((index, request));
        }
        Ok(groups.into_values().collect())
    }

    /// Commits the groups concurrently. Returns the results in the order of their indexes.
    pub(super) async fn commit_signals(
        &self,
        groups: Vec<Vec<IndexedRequest>>,
    ) -> Vec<Result<SignalReceipt>> {
        let results = join_all(groups.into_iter().map(|group| self.commit_group(group))).await;
        BTreeMap::from_iter(results.into_iter().flatten()).into_values().collect()
    }

    /// Commits the signals one at a time. After an error of the state store the remaining ones get
    /// that error too, so that they do not overtake the signal that will be retried.
    async fn commit_group(
        &self,
        group: Vec<IndexedRequest>,
    ) -> Vec<(usize, Result<SignalReceipt>)> {
        let mut results = Vec::<(usize, Result<SignalReceipt>)>::with_capacity(group.len());
        for (index, request) in group {
            let result = match results.last() {
                Some((_, Err(error))) if is_store_error(error) => Err(error.clone()),
                _ => self.commit_signal(request).await,
            };
            results.push((index, result));
        }
        results
    }

    /// Retries through any outage with one idempotency key, because a commit that has timed out may
    /// still be applied.
    async fn commit_signal(&self, mut request: SignalRequest) -> Result<SignalReceipt> {
        let has_own_key = request.key.is_some();
        request.key.get_or_insert_with(|| self.engine.ids.generate_id().to_string());
        let mut backoff = Backoff::new();
        loop {
            match self.signals.accept_signal(request.clone()).await {
                Err(error) if error.code() == Code::Unreachable => backoff.sleep().await,
                Ok(receipt) if !has_own_key => {
                    return Ok(SignalReceipt { duplicate: false, ..receipt });
                }
                result => return result,
            }
        }
    }
}
