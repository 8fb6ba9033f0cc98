//! Tests each path of a loan in virtual time: once as it is, and once with a replay after each wait.

use std::time::Duration;

use runtree::{Code, Outcome, RunId, Status, Worker, testing::TestKit};

use super::{
    process::{LOAN, Loan, LoanResult, register_activities},
    services::Services,
};

const HOUR: Duration = Duration::from_hours(1);
const LOAN_ID: &str = "L1";
const PAID: Outcome<LoanResult> = Outcome::Succeeded(LoanResult::Paid);
/// The requests of a loan that is paid without a fault, sorted.
const PAID_LOAN_REQUESTS: [&str; 5] =
    ["check-credit", "check-identity", "open-account", "pay-out", "reserve-funds"];

struct Fixture {
    kit: TestKit,
    services: Services,
}

impl Fixture {
    async fn start(configure: fn(Worker) -> Worker) -> Self {
        let services = Services::open(":memory:", None).unwrap();
        let register = |worker| configure(register_activities(worker, services.clone()));
        Self { kit: TestKit::start(register).await.unwrap(), services }
    }

    async fn start_loan(&self) -> RunId<LoanResult> {
        let loan = Loan { id: LOAN_ID.into(), customer: "Ada".into(), cents: 120_000 };
        self.kit.start(LOAN, loan).key(LOAN_ID).await.unwrap()
    }

    async fn send_decision(&self, is_approved: bool) {
        self.kit.send_signal_by_key(LOAN, LOAN_ID, "decision", is_approved).await.unwrap();
    }

    async fn send_webhook(&self) {
        self.kit.send_signal_by_key(LOAN, LOAN_ID, "settled", "T-1").key("T-1").await.unwrap();
    }

    /// Waits for the loan and its compensation.
    async fn wait_for_loan(&self, id: RunId<LoanResult>) -> Outcome<LoanResult> {
        self.kit.wait_family(id).await.unwrap();
        self.kit.wait(id).await.unwrap()
    }

    /// Starts an approved and settled loan that fails in `activity`, and then ends that outage.
    async fn fail_loan_in(&self, activity: &str) -> RunId<LoanResult> {
        self.services.add_fault("outage", activity, LOAN_ID);
        self.send_decision(true).await;
        self.send_webhook().await;
        let id = self.start_loan().await;
        assert_eq!(self.wait_for_loan(id).await.status(), Status::Failed);
        self.services.remove_faults("outage", activity);
        id
    }

    fn list_requests(&self) -> Vec<String> {
        self.services.query_column("SELECT activity FROM requests ORDER BY activity")
    }

    fn list_emails(&self) -> Vec<String> {
        self.services.query_column("SELECT template FROM emails")
    }

    fn count_payout_requests(&self) -> usize {
        self.services.count_rows("requests WHERE activity = 'pay-out'")
    }
}

/// Generates the tests `in_memory::NAME` and `replayed::NAME` from each function.
macro_rules! with_and_without_replay {
    ($(async fn $name:ident $parameters:tt $body:block)*) => {
        $(async fn $name $parameters $body)*
        with_and_without_replay!(@tests in_memory, |worker| worker, $($name)*);
        with_and_without_replay!(@tests replayed, Worker::suspend_at_every_wait, $($name)*);
    };
    (@tests $module:ident, $configure:expr, $($name:ident)*) => {
        mod $module {
            use super::*;
            $(#[tokio::test]
            async fn $name() {
                super::$name(Fixture::start($configure).await).await;
            })*
        }
    };
}

with_and_without_replay! {
    async fn approved_loan_is_paid_once(fixture: Fixture) {
        let id = fixture.start_loan().await;
        fixture.kit.advance(HOUR).await;
        assert!(fixture.kit.show(id).await.unwrap().suspended);
        fixture.send_decision(true).await;
        fixture.kit.advance(HOUR).await;
        fixture.send_webhook().await;
        assert_eq!(fixture.wait_for_loan(id).await, PAID);
        assert_eq!(fixture.list_requests(), PAID_LOAN_REQUESTS);
        assert_eq!(fixture.list_emails(), ["approval"]);
    }

    async fn loan_that_fails_a_check_is_declined(fixture: Fixture) {
        for (customer, cents) in [("Anonymous", 100), ("Ada", u32::MAX)] {
            let loan = Loan { id: customer.into(), customer: customer.into(), cents };
            assert_eq!(fixture.kit.call(LOAN, loan).await.unwrap(), LoanResult::Declined);
        }
        assert!(fixture.list_emails().is_empty());
    }

    async fn decision_after_the_reminder_is_accepted(fixture: Fixture) {
        let id = fixture.start_loan().await;
        fixture.kit.advance(23 * HOUR).await;
        assert_eq!(fixture.list_emails(), ["approval"]);
        fixture.kit.advance(2 * HOUR).await;
        fixture.send_decision(false).await;
        assert_eq!(fixture.wait_for_loan(id).await, Outcome::Succeeded(LoanResult::Declined));
        assert_eq!(fixture.list_emails(), ["approval", "reminder"]);
        assert_eq!(fixture.count_payout_requests(), 0);
    }

    async fn loan_without_a_decision_expires_after_three_days(fixture: Fixture) {
        let id = fixture.start_loan().await;
        assert_eq!(fixture.wait_for_loan(id).await, Outcome::Succeeded(LoanResult::Expired));
        assert_eq!(fixture.kit.elapsed().as_secs() / 60, 72 * 60);
        assert_eq!(fixture.list_emails(), ["approval", "reminder"]);
    }

    async fn webhook_may_arrive_before_the_loan_and_twice(fixture: Fixture) {
        fixture.send_webhook().await;
        fixture.kit.advance(HOUR).await;
        let id = fixture.start_loan().await;
        fixture.send_decision(true).await;
        assert_eq!(fixture.wait_for_loan(id).await, PAID);
        fixture.send_webhook().await;
        assert_eq!(fixture.list_requests(), PAID_LOAN_REQUESTS);
    }

    async fn retry_after_a_failed_check_reuses_the_other_check(fixture: Fixture) {
        let id = fixture.fail_loan_in("check-credit").await;
        let retry_id = fixture.kit.retry(id).await.unwrap();
        assert_eq!(fixture.wait_for_loan(retry_id).await, PAID);
        assert_eq!(fixture.list_requests(), PAID_LOAN_REQUESTS);
    }

    async fn retry_after_the_payout_does_not_repeat_it(fixture: Fixture) {
        let id = fixture.fail_loan_in("open-account").await;
        assert_eq!(fixture.kit.retry(id).await.unwrap_err().code(), Code::RetryModeRequired);
        let retry_id = fixture.kit.retry(id).keep_results().await.unwrap();
        assert_eq!(fixture.wait_for_loan(retry_id).await, PAID);
        assert_eq!(fixture.count_payout_requests(), 1);
        assert_eq!(fixture.list_emails(), ["approval"]);
    }

    async fn retry_after_a_webhook_timeout_waits_again(fixture: Fixture) {
        let id = fixture.start_loan().await;
        fixture.send_decision(true).await;
        assert_eq!(fixture.wait_for_loan(id).await.status(), Status::Failed);
        let retry_id = fixture.kit.retry(id).keep_results().await.unwrap();
        fixture.kit.advance(HOUR).await;
        fixture.send_webhook().await;
        assert_eq!(fixture.wait_for_loan(retry_id).await, PAID);
        assert_eq!(fixture.count_payout_requests(), 1);
    }

    async fn failed_payout_releases_the_funds_and_is_retried_from_the_start(fixture: Fixture) {
        let id = fixture.fail_loan_in("pay-out").await;
        assert_eq!(fixture.services.count_rows("reservations"), 0);
        assert_eq!(fixture.kit.retry(id).await.unwrap_err().code(), Code::RetryModeRequired);
        let retry_id = fixture.kit.retry(id).from_start().await.unwrap();
        fixture.send_decision(true).await;
        fixture.send_webhook().await;
        assert_eq!(fixture.wait_for_loan(retry_id).await, PAID);
        assert_eq!(fixture.count_payout_requests(), 1);
        assert_eq!(fixture.list_emails(), ["approval", "approval"]);
    }

    async fn idempotency_key_prevents_a_second_payout_from_the_start(fixture: Fixture) {
        let id = fixture.fail_loan_in("open-account").await;
        let retry_id = fixture.kit.retry(id).from_start().await.unwrap();
        fixture.send_decision(true).await;
        fixture.send_webhook().await;
        assert_eq!(fixture.wait_for_loan(retry_id).await, PAID);
        assert_eq!(fixture.count_payout_requests(), 2);
        assert_eq!(fixture.services.count_rows("payouts"), 1);
    }
}
