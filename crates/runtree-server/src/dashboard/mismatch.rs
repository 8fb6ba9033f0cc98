//! Shows a replay mismatch, with the form that resumes its run.

use maud::{Html, html};
use runtree::{MismatchDecision, RunId};

use super::{
    components::{render_run_link, render_sentence},
    urls::build_run_url,
};

/// The form field with the operator's decision. It is empty for a plain resumption.
pub(super) const DECISION_FIELD: &str = "decision";

/// The parts of the error message of a mismatch. A long input is truncated there.
struct MismatchMessage<'a> {
    request: &'a str,
    requested_input: &'a str,
    earlier_id: RunId,
    earlier_input: &'a str,
}

impl<'a> MismatchMessage<'a> {
    /// Returns `None` if `message` has another form, or if an input makes it ambiguous.
    fn parse(message: &'a str) -> Option<Self> {
        const SEPARATOR: &str = ", but an earlier attempt made run ";
        let (requested, earlier) = message.split_once(SEPARATOR)?;
        if earlier.contains(SEPARATOR) {
            return None;
        }
        let (request, requested_input) = requested.split_once(" has the input ")?;
        let (earlier_id, remainder) = earlier.split_once(" with the input ")?;
        let (earlier_input, _advice) = remainder.rsplit_once("; correct the code")?;
        Some(Self { request, requested_input, earlier_id: earlier_id.parse().ok()?, earlier_input })
    }
}

/// Renders the mismatch that blocks the run `id`. `message` is that run's error message.
pub(super) fn render_mismatch(id: RunId, message: &str) -> Html {
    html! {
        div.notice.danger {
            strong { "Replay mismatch" }
            @if let Some(parts) = MismatchMessage::parse(message) {
                @let summary = format!("{} has another input than in an earlier attempt", parts.request);
                p { (render_sentence(&summary)) " Nothing has started or failed." }
                div.columns {
                    section aria-label="Earlier input" {
                        "Input of " (render_run_link(parts.earlier_id, "the earlier child"))
                        pre.panel tabindex="0" { (parts.earlier_input) }
                    }
                    section aria-label="Requested input" {
                        "Input that is requested now"
                        pre.panel tabindex="0" { (parts.requested_input) }
                    }
                }
            } @else {
                pre { (message) }
            }
            form.choices method="post" action={ (build_run_url(id)) "/resume" } {
                button { "Resume" }
                span { "Tries again, after you have corrected the code." }
                button name=(DECISION_FIELD) value=(MismatchDecision::MatchByOrder) {
                    "Keep the earlier child"
                }
                span { "Resumes with that child's result. The new input is not used." }
                button name=(DECISION_FIELD) value=(MismatchDecision::StartNew) {
                    "Start a new child"
                }
                span { "Resumes with the new input, which may repeat the earlier child's effect." }
            }
        }
    }
}
