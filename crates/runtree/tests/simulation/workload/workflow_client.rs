//! The client of one workflow: it submits, signals, cancels and retries it.

use std::{cell::Cell, future::pending, time::Duration};

use futures_util::future::join_all;
use runtree::{Client, Code, Json, RetryMode, RunId};
use tokio::time::sleep;

use super::{
    check_and_maybe_cancel, retry_run,
    workflow::{Generator, OPERATION_NAMES, RunBatch, SignalValue},
};
use crate::{FAULT_PERIOD_MS, Simulation, coverage::Event, generate_duration, sample_bernoulli};

/// Makes a signal's value too large for its mailbox's record.
const LARGE_SENDER_LENGTH: usize = 150;
const MAX_RETRY_COUNT: u8 = 3;
const REPEAT_INTERVAL: Duration = Duration::from_millis(200);

struct WorkflowClient<'a> {
    simulation: &'a Simulation,
    /// Has one workflow.
    root: RunBatch,
    key: String,
    /// The id of the first run, once it has been submitted.
    first_id: Cell<Option<RunId>>,
}

pub async fn submit_workflow(simulation: &Simulation) {
    let mut generator =
        Generator { depth: fastrand::u32(..3), has_client_signals: true, other_root_id: None };
    if sample_bernoulli(300) {
        let other_root = WorkflowClient::new(simulation, Generator::default());
        generator.other_root_id = Some(other_root.start_root().await.cast());
    }
    let client = WorkflowClient::new(simulation, generator);
    if sample_bernoulli(50) {
        // The root is never submitted, so its signals must expire.
        client.send_signals().await;
        return;
    }
    let first_execution = async {
        sleep(generate_duration(0..FAULT_PERIOD_MS / 2)).await;
        let id = client.start_root().await;
        check_and_maybe_cancel(simulation, id, 200).await;
        client.retry_until_complete(id).await
    };
    let last_id = client.run_with_signals(first_execution).await;
    if sample_bernoulli(100)
        && let Some(id) = retry_run(simulation, last_id, Some(RetryMode::FromStart)).await
    {
        client.run_with_signals(client.retry_until_complete(id)).await;
    }
    if let Some(first_id) = client.first_id.get().filter(|first_id| *first_id != last_id) {
        client.repeat_retry_request(first_id).await;
    }
}

impl<'a> WorkflowClient<'a> {
    fn new(simulation: &'a Simulation, generator: Generator) -> Self {
        let root = generator.generate_batch(1);
        let key = root.workflows[0].id.to_string();
        Self { simulation, root, key, first_id: Cell::new(None) }
    }

    async fn start_root(&self) -> RunId {
        let start = |client: Client| {
            let workflow = self.root.workflows[0].clone();
            let request = client.start(self.root.get_activity(), workflow).key(&self.key);
            match self.root.timeout_ms {
                Some(timeout_ms) => request.timeout(Duration::from_millis(4 * timeout_ms)),
                None => request,
            }
            .into_future()
        };
        let id = self.simulation.retry_until_success(start).await.cast();
        self.first_id.set(Some(id));
        id
    }

    /// Waits for the run `id` and for its retries. Returns the id of the last, which has ended.
    async fn retry_until_complete(&self, mut id: RunId) -> RunId {
        let simulation = self.simulation;
        for remaining_count in (0..=fastrand::u8(..=MAX_RETRY_COUNT)).rev() {
            let result =
                simulation.retry_until_response(async |client| client.wait(id).await).await;
            simulation.oracle.lock().check_found(id, &result);
            if remaining_count == 0 {
                break;
            }
            // The longer delay lets the request coincide with the deletion of the run tree.
            let retention = simulation.retention.filter(|_| sample_bernoulli(300));
            sleep(retention.unwrap_or_default() + generate_duration(0..300)).await;
            let Some(retry_id) = retry_run(simulation, id, None).await else { break };
            id = retry_id;
        }
        id
    }

    /// Repeats the request to retry `id`: once or, if retention is running, until it is deleted.
    async fn repeat_retry_request(&self, id: RunId) {
        loop {
            retry_run(self.simulation, id, None).await;
            let is_deleted = self.simulation.oracle.lock().is_deleted(id.to_raw());
            if self.simulation.retention.is_none() || is_deleted {
                return;
            }
            sleep(REPEAT_INTERVAL).await;
        }
    }

    async fn run_with_signals<T>(&self, future: impl Future<Output = T>) -> T {
        let send_signals = async {
            self.send_signals().await;
            pending().await
        };
        tokio::select! {
            biased;
            output = future => output,
            output = send_signals => output,
        }
    }

    /// Sends at least one signal for each wait of the workflow, in order for each name.
    async fn send_signals(&self) {
        let send_sequence = async |name| {
            let length = if sample_bernoulli(200) { LARGE_SENDER_LENGTH } else { 0 };
            let sender = format!("{:0length$}", fastrand::u32(..));
            let wait_count = self.root.workflows[0].count_signal_waits(name) as u32;
            for index in 0..wait_count + u32::from(sample_bernoulli(200)) {
                sleep(generate_duration(0..FAULT_PERIOD_MS * 2 / 3) / (index + 1)).await;
                self.send_extra_signal(name).await;
                self.send_keyed_signal(name, SignalValue { sender: sender.clone(), index }).await;
            }
        };
        join_all(OPERATION_NAMES.map(send_sequence)).await;
    }

    fn build_request(&self, client: &Client, name: &str, value: &Json) -> runtree::SendSignal {
        match self.first_id.get().filter(|_| sample_bernoulli(500)) {
            Some(id) => client.send_signal(id, name, value),
            None => client.send_signal_by_key(self.root.get_activity(), &self.key, name, value),
        }
    }

    /// Sometimes sends a signal without an idempotency key, once. Its type may be wrong.
    async fn send_extra_signal(&self, name: &str) {
        let sender = fastrand::u32(..).to_string();
        let value = match fastrand::u8(..8) {
            0 => Json::encode(&SignalValue { sender, index: 0 }).unwrap(),
            1 => Json::encode(&sender).unwrap(),
            _ => return,
        };
        let send = |client| self.build_request(&client, name, &value).into_future();
        self.simulation.try_once(send).await;
    }

    /// Sends `value` until a run accepts it, and sometimes then another value with the same key.
    async fn send_keyed_signal(&self, name: &str, value: SignalValue) {
        let simulation = self.simulation;
        let send = async |json: Json| {
            let key = format!("{}/{}", value.sender, value.index);
            let request = |client| self.build_request(&client, name, &json).key(&key).into_future();
            simulation.retry_until_response(request).await
        };
        // A run that has ended refuses it, but may be retried.
        while let Err(error) = send(Json::encode(&value).unwrap()).await {
            assert!(matches!(error.code(), Code::WrongStatus | Code::UnknownRun), "{error}");
            sleep(REPEAT_INTERVAL).await;
        }
        simulation.oracle.lock().check_signal_stored(name, &value);
        if sample_bernoulli(300) {
            let duplicate = SignalValue { index: u32::MAX, ..value.clone() };
            if let Ok(receipt) = send(Json::encode(&duplicate).unwrap()).await {
                assert!(receipt.duplicate, "the key of the signal {value:?} was accepted twice");
                simulation.oracle.lock().coverage.count_event(Event::SignalDeduplicated);
            }
        }
    }
}
