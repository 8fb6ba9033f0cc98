//! The loan process and its child activities.

use std::time::Duration;

use runtree::{Activity, Context, Result, When, Worker};
use serde::{Deserialize, Serialize};

use super::services::Services;

#[derive(Clone, Serialize, Deserialize)]
pub struct Loan {
    /// The business id. Submit the run with it as the idempotency key.
    pub id: String,
    pub customer: String,
    pub cents: u32,
}

#[derive(Serialize, Deserialize)]
struct Payout {
    loan_id: String,
    cents: u32,
    /// Absent unless `LOAN_CURRENCY` is set, so setting that acts as a deploy that adds a field.
    #[serde(skip_serializing_if = "Option::is_none")]
    currency: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoanResult {
    Declined,
    Expired,
    Paid,
}

const DAY: Duration = Duration::from_hours(24);

pub const LOAN: Activity<Loan, LoanResult> =
    Activity::new("loan").external().suspend_after(Duration::from_mins(1));
const CHECK_CREDIT: Activity<Loan, bool> = Activity::new("check-credit").attempts(3);
const CHECK_IDENTITY: Activity<Loan, bool> = Activity::new("check-identity").attempts(3);
const RESERVE_FUNDS: Activity<Loan> = Activity::new("reserve-funds").attempts(3);
const RELEASE_FUNDS: Activity<String> = Activity::new("release-funds").attempts(10);
const PAY_OUT: Activity<Payout> = Activity::new("pay-out").attempts(3);
const OPEN_ACCOUNT: Activity<(Loan, f64)> = Activity::new("open-account").attempts(3);

async fn process_loan(cx: Context, loan: Loan, services: Services) -> Result<LoanResult> {
    let (is_creditworthy, is_identified) = tokio::try_join!(
        cx.call(CHECK_CREDIT, loan.clone()),
        cx.call(CHECK_IDENTITY, loan.clone()),
    )?;
    if !(is_creditworthy && is_identified) {
        return Ok(LoanResult::Declined);
    }
    // The market rate changes. The step gives every later attempt the rate that was offered.
    let rate = cx.step("get rate", async || services.get_interest_rate()).await?;

    cx.step("request approval", async || services.send_email(&loan.id, "approval")).await?;
    let mut is_approved = cx.wait_for_signal("decision").timeout(DAY).await?;
    if is_approved.is_none() {
        cx.step("send reminder", async || services.send_email(&loan.id, "reminder")).await?;
        is_approved = cx.wait_for_signal("decision").timeout(2 * DAY).await?;
    }
    match is_approved {
        None => return Ok(LoanResult::Expired),
        Some(false) => return Ok(LoanResult::Declined),
        Some(true) => {}
    }

    // The compensation is queued first, so that no reservation exists without it.
    cx.queue(RELEASE_FUNDS, loan.id.clone()).when(When::Failure).await?;
    cx.call(RESERVE_FUNDS, loan.clone()).await?;
    let currency = services.currency.clone();
    cx.call(PAY_OUT, Payout { loan_id: loan.id.clone(), cents: loan.cents, currency }).await?;

    // The bank's webhook may arrive before this wait, or even before `pay-out` has returned.
    let reference: Option<String> = cx.wait_for_signal("settled").timeout(5 * DAY).await?;
    reference.ok_or("the payout was not settled within 5 days")?;
    cx.call(OPEN_ACCOUNT, (loan, rate)).await?;
    Ok(LoanResult::Paid)
}

async fn pay_out(cx: Context, payout: Payout, services: Services) -> Result {
    // The loan's id is the idempotency key. Unlike a run's id, it is the same in every retry.
    services.transfer_funds(&cx, &payout.loan_id, payout.cents).await
}

pub fn register_activities(worker: Worker, services: Services) -> Worker {
    worker
        .register_with(LOAN, services.clone(), process_loan)
        .register_with(CHECK_CREDIT, services.clone(), async |cx, loan, services| {
            Ok(loan.cents <= services.get_credit_limit(&cx, &loan.id)?)
        })
        .register_with(CHECK_IDENTITY, services.clone(), async |cx, loan, services| {
            services.verify_identity(&cx, &loan.id, &loan.customer)
        })
        .register_with(RESERVE_FUNDS, services.clone(), async |cx, loan, services| {
            services.reserve_funds(&cx, &loan.id)
        })
        .register_with(RELEASE_FUNDS, services.clone(), async |cx, loan_id, services| {
            services.release_funds(&cx, &loan_id)
        })
        .register_with(PAY_OUT, services.clone(), pay_out)
        .register_with(OPEN_ACCOUNT, services, async |cx, (loan, rate), services| {
            services.open_account(&cx, &loan.id, rate)
        })
}
