//! Takes loans through deploys, crashes and retries on worker processes, and audits the payouts.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree::{Code, Filter, MismatchDecision, Outcome, PendingReason, RetryMode, RunId, Status};
use runtree_tests::{Process, TestEnvironment, on_both_backends, wait_until};
use rustix::process::Signal;

use super::{
    process::{LOAN, Loan, LoanResult},
    services::Services,
};

const LOAN_BINARY: &str = env!("CARGO_BIN_EXE_loan");
/// A short lease speeds up the recovery from a crash.
const WORKER_FLAGS: &[&str] = &["--lease", "5s", "--slots", "32"];
const WORKER_COUNT: usize = 2;
const MAX_CONCURRENT_REQUESTS: usize = 64;
/// The number of payouts whose worker is killed after the effect and before the response.
const INTERRUPTED_PAYOUT_COUNT: usize = 5;
/// Listing every run is too expensive for the usual poll interval.
const LIST_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What happens to a loan.
#[derive(Clone, Copy, PartialEq)]
enum Scenario {
    FailsCheck,
    Rejected,
    Cancelled,
    /// Its webhook arrives before it is submitted.
    EarlyWebhook,
    ApprovedDuringDeploy,
    ApprovedDuringCrash,
    CreditOutage,
    PayoutOutage,
    /// It fails after its payout.
    AccountOutage,
}

use Scenario::*;

const SCENARIOS: [Scenario; 9] = [
    FailsCheck,
    Rejected,
    Cancelled,
    EarlyWebhook,
    ApprovedDuringDeploy,
    ApprovedDuringCrash,
    CreditOutage,
    PayoutOutage,
    AccountOutage,
];
const PAID_SCENARIOS: &[Scenario] = SCENARIOS.split_at(3).1;

struct Deployment {
    env: TestEnvironment,
    services: Services,
    loan_count: usize,
    workers: Vec<Process>,
    killed_process_ids: Vec<u32>,
    /// The latest run of each loan, by the loan's id.
    run_ids: BTreeMap<String, RunId<LoanResult>>,
}

/// Applies `operation` to each of `loan_ids` concurrently. Returns the outputs in the same order.
async fn map_loans<T>(loan_ids: &[String], operation: impl AsyncFn(&String) -> T) -> Vec<T> {
    let operations = stream::iter(loan_ids).map(|loan_id| operation(loan_id));
    operations.buffered(MAX_CONCURRENT_REQUESTS).collect().await
}

impl Deployment {
    async fn start(mut env: TestEnvironment, loan_count: usize) -> Self {
        let database_path = env.get_path("loans.db");
        env.set_variable("LOANS_DB", database_path.to_str().unwrap());
        let services = Services::open(database_path, None).unwrap();
        let workers = env.start_workers(WORKER_COUNT, WORKER_FLAGS).await;
        let (killed_process_ids, run_ids) = Default::default();
        Self { env, services, loan_count, workers, killed_process_ids, run_ids }
    }

    fn list_loan_ids(&self, scenarios: &[Scenario]) -> Vec<String> {
        let indexes = (0..self.loan_count)
            .filter(|index| scenarios.contains(&SCENARIOS[index % SCENARIOS.len()]));
        indexes.map(|index| format!("L{index:05}")).collect()
    }

    async fn submit_loans(&mut self, scenarios: &[Scenario], customer: &str) {
        let loan_ids = self.list_loan_ids(scenarios);
        let run_ids = map_loans(&loan_ids, async |loan_id| {
            let loan = Loan { id: loan_id.clone(), customer: customer.into(), cents: 120_000 };
            self.env.client.start(LOAN, loan).key(loan_id).await.unwrap()
        })
        .await;
        self.run_ids.extend(loan_ids.into_iter().zip(run_ids));
    }

    async fn send_decisions(&self, scenarios: &[Scenario], is_approved: bool) {
        map_loans(&self.list_loan_ids(scenarios), async |loan_id| {
            let signal = self.env.client.send_signal_by_key(LOAN, loan_id, "decision", is_approved);
            signal.await.unwrap();
        })
        .await;
    }

    async fn send_webhooks(&self, scenarios: &[Scenario]) {
        map_loans(&self.list_loan_ids(scenarios), async |loan_id| {
            let signal = self.env.client.send_signal_by_key(LOAN, loan_id, "settled", "T-1");
            signal.key("T-1").await.unwrap();
        })
        .await;
    }

    /// Waits for the loans and their compensations, and returns the loans' outcomes.
    async fn wait_for_loans(&self, scenarios: &[Scenario]) -> Vec<Outcome<LoanResult>> {
        map_loans(&self.list_loan_ids(scenarios), async |loan_id| {
            self.env.client.wait_family(self.run_ids[loan_id]).await.unwrap();
            self.env.client.wait(self.run_ids[loan_id]).await.unwrap()
        })
        .await
    }

    async fn expect_outcome(&self, scenarios: &[Scenario], expected: Outcome<LoanResult>) {
        for outcome in self.wait_for_loans(scenarios).await {
            assert_eq!(outcome, expected);
        }
    }

    /// Waits until the loans of `scenario` have failed, ends the outage of `activity`, and retries
    /// them. With a `mode`, it first checks that a retry without one is refused.
    async fn retry_loans(&mut self, scenario: Scenario, activity: &str, mode: Option<RetryMode>) {
        for outcome in self.wait_for_loans(&[scenario]).await {
            let Outcome::Failed(failure) = outcome else {
                panic!("expected a failure: {outcome:?}")
            };
            assert!(failure.message.contains(&format!("`{activity}` is unavailable")), "{failure}");
        }
        self.services.remove_faults("outage", activity);
        let loan_ids = self.list_loan_ids(&[scenario]);
        let retry_ids = map_loans(&loan_ids, async |loan_id| {
            let retry = || self.env.client.retry(self.run_ids[loan_id]);
            if mode.is_some() {
                assert_eq!(retry().await.unwrap_err().code(), Code::RetryModeRequired);
            }
            let retry_id = retry().mode(mode).await.unwrap();
            assert_eq!(retry().mode(mode).await.unwrap(), retry_id);
            retry_id
        })
        .await;
        self.run_ids.extend(loan_ids.into_iter().zip(retry_ids));
    }

    /// Replaces the workers one at a time, with SIGTERM.
    async fn deploy_workers(&mut self) {
        for worker in &mut self.workers {
            worker.send_signal(Signal::TERM);
            assert!(worker.wait_for_exit().await.success());
            *worker = self.env.start_worker(WORKER_FLAGS).await;
        }
    }

    /// Replaces the first `worker_count` workers, with SIGKILL.
    async fn kill_workers(&mut self, worker_count: usize) {
        self.killed_process_ids
            .extend(self.workers.drain(..worker_count).map(|worker| worker.id()));
        self.workers.extend(self.env.start_workers(worker_count, WORKER_FLAGS).await);
    }

    async fn wait_for_row_count(&self, source: &str, min_count: usize) {
        let description = format!("`{source}` has {min_count} rows");
        wait_until(&description, async || self.services.count_rows(source) >= min_count).await;
    }

    /// Waits until a replay mismatch has blocked each loan of `scenarios`, and resumes them.
    async fn resume_loans(&self, scenarios: &[Scenario]) {
        let loan_ids = self.list_loan_ids(scenarios);
        let mut filter = Filter::default();
        filter.activity = Some(LOAN.name().into());
        filter.status = Some(Status::Pending);
        wait_until("a replay mismatch has blocked each paid loan", async || {
            tokio::time::sleep(LIST_POLL_INTERVAL).await;
            let mut runs: Vec<_> =
                self.env.client.list(filter.clone()).try_collect().await.unwrap();
            runs.retain(|run| run.awaits == Some(PendingReason::ReplayMismatch));
            runs.len() == loan_ids.len()
        })
        .await;
        map_loans(&loan_ids, async |loan_id| {
            let run_id = self.run_ids[loan_id];
            let message = self.env.get_run(run_id).await.error.unwrap().message;
            assert!(message.contains("`pay-out`") && message.contains("EUR"), "{message}");
            self.env.client.resume(run_id, Some(MismatchDecision::MatchByOrder)).await.unwrap();
        })
        .await;
    }

    /// Checks the payouts, and returns the number of requests that a crash has repeated.
    fn audit_payouts(&self) -> usize {
        let paid_loan_ids = self.list_loan_ids(PAID_SCENARIOS);
        for sql in [
            "SELECT idempotency_key FROM payouts ORDER BY 1",
            "SELECT loan_id FROM reservations ORDER BY 1",
            "SELECT loan_id FROM accounts ORDER BY 1",
        ] {
            assert_eq!(self.services.query_column::<String>(sql), paid_loan_ids, "{sql}");
        }

        // `requests` does not deduplicate, so it shows what the idempotency key would hide.
        let mut requests = BTreeMap::<String, Vec<(String, u32)>>::new();
        let database = self.services.lock_database();
        let sql = "SELECT loan_id, run_id, process_id FROM requests
                   WHERE activity = 'pay-out' ORDER BY rowid";
        let mut statement = database.prepare(sql).unwrap();
        for row in statement.query_map([], |row| row.try_into()).unwrap() {
            let (loan_id, run_id, process_id) = row.unwrap();
            requests.entry(loan_id).or_default().push((run_id, process_id));
        }
        assert!(requests.keys().eq(&paid_loan_ids));
        let mut repeat_count = 0;
        for (loan_id, requests) in &requests {
            let run_ids = BTreeSet::from_iter(requests.iter().map(|(run_id, _)| run_id));
            assert_eq!(run_ids.len(), 1, "{loan_id} has several `pay-out` runs: {requests:?}");
            for (_, process_id) in &requests[..requests.len() - 1] {
                assert!(
                    self.killed_process_ids.contains(process_id),
                    "the payout of {loan_id} was repeated without a crash: {requests:?}"
                );
                repeat_count += 1;
            }
        }
        repeat_count
    }
}

async fn check_loans_are_paid_once(env: TestEnvironment, loan_count: usize) {
    let started_at = Instant::now();
    let log_stage = |stage: &str| eprintln!("{:.1?}: {stage}", started_at.elapsed());
    let mut deployment = Deployment::start(env, loan_count).await;
    let services = deployment.services.clone();
    for (scenario, activity) in
        [(CreditOutage, "check-credit"), (PayoutOutage, "pay-out"), (AccountOutage, "open-account")]
    {
        for loan_id in deployment.list_loan_ids(&[scenario]) {
            services.add_fault("outage", activity, &loan_id);
        }
    }

    log_stage("a crash during the checks");
    deployment.send_webhooks(&[EarlyWebhook]).await;
    deployment.submit_loans(&[FailsCheck], "Anonymous").await;
    deployment.submit_loans(&SCENARIOS[1..], "Ada").await;
    deployment.wait_for_row_count("emails", loan_count / 10).await;
    deployment.kill_workers(1).await;
    deployment.retry_loans(CreditOutage, "check-credit", None).await;

    log_stage("a deploy during the payouts");
    let approved_scenarios =
        [EarlyWebhook, ApprovedDuringDeploy, CreditOutage, PayoutOutage, AccountOutage];
    deployment.send_decisions(&[Rejected], false).await;
    map_loans(&deployment.list_loan_ids(&[Cancelled]), async |loan_id| {
        deployment.env.client.cancel(deployment.run_ids[loan_id]).await.unwrap();
    })
    .await;
    deployment.send_decisions(&approved_scenarios, true).await;
    deployment.wait_for_row_count("payouts", 1).await;
    deployment.deploy_workers().await;
    // The compensation has released the funds, so the reservation's result must not be reused.
    deployment.retry_loans(PayoutOutage, "pay-out", Some(RetryMode::FromStart)).await;
    deployment.send_decisions(&[PayoutOutage], true).await;

    log_stage("a crash between payouts and their responses");
    for loan_id in &deployment.list_loan_ids(&[ApprovedDuringCrash])[..INTERRUPTED_PAYOUT_COUNT] {
        services.add_fault("no_response", "pay-out", loan_id);
    }
    deployment.send_decisions(&[ApprovedDuringCrash], true).await;
    let interrupted_payouts = "payouts JOIN faults ON loan_id = idempotency_key \
                               WHERE kind = 'no_response'";
    deployment.wait_for_row_count(interrupted_payouts, INTERRUPTED_PAYOUT_COUNT).await;
    deployment.kill_workers(WORKER_COUNT).await;
    services.remove_faults("no_response", "pay-out");
    deployment.wait_for_row_count("payouts", deployment.list_loan_ids(PAID_SCENARIOS).len()).await;
    deployment.expect_outcome(&[EarlyWebhook], Outcome::Succeeded(LoanResult::Paid)).await;

    log_stage("a deploy that adds a field to the input of pay-out");
    deployment.env.set_variable("LOAN_CURRENCY", "EUR");
    deployment.deploy_workers().await;
    let unsettled_scenarios = &PAID_SCENARIOS[1..];
    deployment.send_webhooks(unsettled_scenarios).await;
    deployment.resume_loans(unsettled_scenarios).await;

    log_stage("a retry after the payouts");
    deployment.retry_loans(AccountOutage, "open-account", Some(RetryMode::KeepResults)).await;
    deployment.expect_outcome(PAID_SCENARIOS, Outcome::Succeeded(LoanResult::Paid)).await;
    let declined = Outcome::Succeeded(LoanResult::Declined);
    deployment.expect_outcome(&[FailsCheck, Rejected], declined).await;
    deployment.expect_outcome(&[Cancelled], Outcome::Cancelled).await;

    let repeat_count = deployment.audit_payouts();
    assert!(repeat_count >= INTERRUPTED_PAYOUT_COUNT, "only {repeat_count} requests were repeated");
    let payout_count = services.count_rows("payouts");
    log_stage(&format!("{payout_count} payouts, and {repeat_count} requests repeated by a crash"));
}

on_both_backends! {
    binary = LOAN_BINARY;

    async fn loans_are_paid_once_through_deploys_crashes_and_retries(env: TestEnvironment) {
        check_loans_are_paid_once(env, 180).await;
    }
}

mod long {
    use runtree_tests::Backend;

    use super::*;

    /// An unoptimized build on a loaded machine can exceed the usual test timeout.
    const TIMEOUT: Duration = Duration::from_mins(10);

    async fn check_two_thousand_loans(backend: Backend) {
        let env = TestEnvironment::new(backend, LOAN_BINARY).await;
        tokio::time::timeout(TIMEOUT, check_loans_are_paid_once(env, 2_000)).await.unwrap();
    }

    #[tokio::test]
    async fn two_thousand_loans_are_paid_once_embedded() {
        check_two_thousand_loans(Backend::Embedded).await;
    }

    #[cfg(feature = "server-tests")]
    #[tokio::test]
    async fn two_thousand_loans_are_paid_once_on_servers() {
        check_two_thousand_loans(Backend::Servers).await;
    }
}
