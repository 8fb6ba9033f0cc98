//! Polls an activity that has a concurrency limit only while its run holds the permit.
//!
//! During a wait with no timeout, the permit is offered to the run's descendants. The activity's
//! future is not polled again until the permit has been reclaimed. So code that is concurrent with
//! the wait, or that follows an outer timeout which dropped the wait, cannot overlap a delegate.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::task::AtomicWaker;
use runtree_core::{
    limiter::{OfferPermit, ReclaimPermit},
    schema::{Index, IndexScan},
};
use tokio::time::{sleep, timeout};

use super::{
    attempt::Attempt,
    handler::AttemptError,
    wait_state::{WaitKind, WakeOn},
};
use crate::{Result, retry::retry_indefinitely};

/// A wait that ends sooner than this does not incur the commits of an offer.
const OFFER_DELAY: Duration = Duration::from_millis(10);
/// How long code that is concurrent with a wait keeps the permit before it is offered again.
const TIME_SLICE: Duration = Duration::from_millis(200);
/// How long such code yields to a queued descendant, so that it cannot starve the descendant.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(1);
/// How often the permit's wait queue is read during `ADMISSION_TIMEOUT`.
const ADMISSION_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Records that the activity's future was woken, without polling it.
#[derive(Default)]
struct WakeFlag {
    is_woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.task.wake();
    }
}

/// Drives `activity` to completion, and delegates the run's permit while it waits.
pub(super) async fn run_with_permit<T>(
    attempt: &Arc<Attempt>,
    activity: impl Future<Output = std::result::Result<T, AttemptError>>,
) -> std::result::Result<T, AttemptError> {
    // A descendant may still have the permit from an earlier attempt.
    if attempt.run.metadata().delegation.is_some() {
        reclaim_permit(attempt).await?;
    }
    let mut activity = pin!(activity);
    let wake_flag = Arc::new(WakeFlag::default());
    let waker = Waker::from(wake_flag.clone());
    let mut offer_delay = OFFER_DELAY;
    loop {
        let poll_activity = poll_fn(|cx| {
            wake_flag.task.register(cx.waker());
            wake_flag.is_woken.store(false, SeqCst);
            activity.as_mut().poll(&mut Context::from_waker(&waker))
        });
        tokio::select! {
            biased;
            result = poll_activity => return result,
            () = begin_offer(attempt, offer_delay) => {}
        }
        let offer = OfferPermit { run_id: attempt.run.id, attempt: attempt.run.attempt };
        attempt.engine().committer.commit_command(offer.run_id.shard(), offer).await?;

        let wake_up = poll_fn(|cx| {
            wake_flag.task.register(cx.waker());
            if wake_flag.is_woken.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
        });
        let concurrent_code_is_ready = async {
            wake_up.await;
            let _ = timeout(ADMISSION_TIMEOUT, wait_for_queued_delegates(attempt)).await;
        };
        offer_delay = tokio::select! {
            biased;
            () = attempt.wait_until(|state| !state.waits.may_delegate_permit()) => OFFER_DELAY,
            () = concurrent_code_is_ready => TIME_SLICE,
        };
        reclaim_permit(attempt).await?;
    }
}

/// Returns once the permit may be offered, and has been marked as delegated.
async fn begin_offer(attempt: &Attempt, delay: Duration) {
    loop {
        attempt.wait_until(|state| state.waits.may_delegate_permit()).await;
        sleep(delay).await;
        let waits = &mut attempt.state.lock().waits;
        if waits.may_delegate_permit() {
            waits.is_permit_delegated = true;
            return;
        }
    }
}

/// Returns once no descendant is queued for this run's permit.
async fn wait_for_queued_delegates(attempt: &Attempt) {
    let id = attempt.run.id;
    let scan = IndexScan::new(id.shard(), Index::LimiterWaitQueues, id.as_bytes(), 1);
    while attempt.engine().reader.scan_index(&scan).await.is_ok_and(|entries| !entries.is_empty()) {
        sleep(ADMISSION_POLL_INTERVAL).await;
    }
}

/// Withdraws the offer, and waits without a slot until no descendant has the permit.
async fn reclaim_permit(attempt: &Arc<Attempt>) -> Result<()> {
    let engine = attempt.engine();
    let run_id = attempt.run.id;
    while let Some(delegate_id) = engine
        .committer
        .commit_command(run_id.shard(), ReclaimPermit { run_id, attempt: attempt.run.attempt })
        .await?
    {
        let (mut watch, _) =
            retry_indefinitely(|| engine.watch_existing_runs(vec![delegate_id])).await?;
        if !watch.is_done() {
            let _operation = attempt.begin_read();
            let (wait_guard, _) =
                attempt.begin_wait(WaitKind::Delegate, Some(&mut watch), WakeOn::default())?;
            wait_guard.allow_suspension();
            wait_guard.run_wait(pin!(watch.wait_for_all())).await?;
        }
    }
    attempt.state.lock().waits.is_permit_delegated = false;
    attempt.changed.notify_waiters();
    Ok(())
}
