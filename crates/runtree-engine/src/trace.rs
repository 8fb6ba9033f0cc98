//! The spans of a run. They go to OpenTelemetry's global provider, and are no-ops if there is none.
//!
//! A run has a `send` span. Its children are one span for each interval in which the run is
//! deferred, scheduled or queued, and a `process` span for each attempt, which is the parent of the
//! attempt's waits and child runs.

use std::{
    cell::Cell,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, KeyValue,
    global::{self, BoxedSpan, BoxedTracer},
    trace::{
        Span as _, SpanBuilder, SpanContext, SpanKind, Status as SpanStatus, TraceContextExt,
        TraceFlags, Tracer,
    },
};
use runtree_core::{
    FailureKind, Id, Millis, Run, Status, StatusSpan, Trace, lifecycle::NewRun, schema::Item,
};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The maximum number of `send` spans of one submit that stay open until the commit. Further spans
/// end immediately, which bounds memory.
const MAX_OPEN_SEND_SPANS: usize = 1_024;

thread_local! {
    /// The trace id and span id requested for the span that is being created. Only runtree's own
    /// provider uses them; another provider generates random ids.
    pub static REQUESTED_SPAN_IDS: Cell<Option<(u128, u64)>> = const { Cell::new(None) };
}

fn with_requested_ids<T>(trace_id: u128, span_id: u64, create_span: impl FnOnce() -> T) -> T {
    REQUESTED_SPAN_IDS.set(Some((trace_id, span_id)));
    let result = create_span();
    REQUESTED_SPAN_IDS.set(None);
    result
}

fn get_tracer() -> BoxedTracer {
    global::tracer("runtree")
}

fn to_trace(span: &SpanContext) -> Option<Trace> {
    let trace_id = u128::from_be_bytes(span.trace_id().to_bytes());
    let span_id = u64::from_be_bytes(span.span_id().to_bytes());
    let flags = span.trace_flags();
    span.is_valid()
        .then(|| Trace::new(trace_id, span_id, flags.to_u8(), &span.trace_state().header()))
}

fn to_remote_span_context(trace: &Trace) -> SpanContext {
    let state = trace.state.as_deref().and_then(|state| state.parse().ok()).unwrap_or_default();
    let flags = TraceFlags::new(trace.flags);
    SpanContext::new(trace.trace_id.into(), trace.span_id.into(), flags, true, state)
}

pub fn build_parent_context(parent: Option<&Trace>) -> Context {
    parent.map_or_else(Context::new, |parent| {
        Context::new().with_remote_span_context(to_remote_span_context(parent))
    })
}

fn subtract_from_now(duration_ms: Millis) -> SystemTime {
    SystemTime::now() - Duration::from_millis(duration_ms)
}

fn build_messaging_attributes(operation: &'static str, activity: &str, id: Id) -> [KeyValue; 5] {
    [
        KeyValue::new("messaging.system", "runtree"),
        KeyValue::new("messaging.operation.type", operation),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.destination.name", activity.to_owned()),
        KeyValue::new("messaging.message.id", id.to_string()),
    ]
}

/// The context of the current span, if it is being traced.
pub fn get_current_trace() -> Option<Trace> {
    let get_trace = |context: &Context| to_trace(context.span().span_context());
    get_trace(&Span::current().context()).or_else(|| Context::map_current(get_trace))
}

/// The context of a run's `send` span.
pub fn get_run_trace(run: &Run) -> Trace {
    run.trace.as_deref().cloned().unwrap_or_else(|| Trace::from_run_ids(run.get_root_id(), run.id))
}

/// `send` spans, which end when this is dropped.
#[derive(Default)]
pub struct SendSpans(Vec<BoxedSpan>);

fn start_send_span(
    tracer: &BoxedTracer,
    span: SpanBuilder,
    parent: &Context,
    activity: &str,
    id: Id,
) -> BoxedSpan {
    let mut span = tracer.build_with_context(span.with_kind(SpanKind::Producer), parent);
    if span.is_recording() {
        span.update_name(format!("send {activity}"));
        span.set_attributes(build_messaging_attributes("send", activity, id));
    }
    span
}

/// Starts a `send` span for each of `runs` under `creator`, and stores its context in the run. If
/// `is_detached`, each span begins a new trace that links to `creator`.
pub fn start_send_spans(
    runs: &mut [NewRun],
    creator: Option<&Trace>,
    operation: &'static str,
    is_detached: bool,
) -> SendSpans {
    let parent = creator.filter(|_| !is_detached);
    let tracer = get_tracer();
    let context = build_parent_context(parent);
    let mut send_spans = SendSpans::default();
    for index in 0..runs.len() {
        let run = &mut runs[index];
        let mut span = start_send_span(
            &tracer,
            SpanBuilder::from_name("send"),
            &context,
            &run.activity,
            run.id,
        );
        let is_new =
            |span_trace: &Trace| parent.is_none_or(|parent| parent.span_id != span_trace.span_id);
        let Some(span_trace) = to_trace(span.span_context()).filter(is_new) else {
            // This process does not trace, so it only propagates the parent's context.
            for run in runs.iter_mut() {
                run.trace = parent.cloned().map(Box::new);
            }
            break;
        };
        run.trace = Some(Box::new(span_trace));
        span.set_attribute(KeyValue::new("runtree.verb", operation));
        if let Some(creator) = creator.filter(|_| is_detached) {
            span.add_link(to_remote_span_context(creator), Vec::new());
        }
        if send_spans.0.len() < MAX_OPEN_SEND_SPANS {
            send_spans.0.push(span);
        }
    }
    send_spans
}

/// Creates a trace for each of `runs` whose submitter did not trace, and gives `None` for the
/// others. Returns an empty vector if this process does not trace.
pub fn create_missing_traces<'a>(
    runs: impl Iterator<Item = &'a Run>,
    now: Millis,
) -> Vec<Option<Trace>> {
    let tracer = get_tracer();
    let mut traces = Vec::new();
    for run in runs {
        if run.trace.is_some() {
            traces.push(None);
            continue;
        }
        let derived_trace = get_run_trace(run);
        let created_at = subtract_from_now(now.saturating_sub(run.created_at));
        let span = SpanBuilder::from_name("send").with_start_time(created_at);
        let mut span = with_requested_ids(derived_trace.trace_id, derived_trace.span_id, || {
            start_send_span(&tracer, span, &Context::new(), &run.activity, run.id)
        });
        let Some(span_trace) = to_trace(span.span_context()) else { return Vec::new() };
        span.end_with_timestamp(created_at);
        traces.push(Some(Trace { status_changed_at: run.due_at, ..span_trace }));
    }
    traces
}

/// Records a span for each completed status interval.
pub fn record_status_spans(status_spans: Vec<StatusSpan>) {
    if status_spans.is_empty() {
        return;
    }
    let tracer = get_tracer();
    for StatusSpan { run, trace, duration_ms, next_status } in status_spans {
        let start_time = subtract_from_now(duration_ms);
        let create_builder = |prefix: &dyn std::fmt::Display| {
            SpanBuilder::from_name(format!("{prefix} {}", run.activity)).with_start_time(start_time)
        };
        let start_span =
            |span| tracer.build_with_context(span, &build_parent_context(Some(&trace)));
        if run.status == Status::Running && !run.is_suspended() {
            // The worker was lost before it exported this span, which the spans of the run's
            // children need as their parent.
            let span = create_builder(&"process");
            let id = Trace::derive_attempt_span_id(run.id, run.attempt);
            let mut span = with_requested_ids(trace.trace_id, id, || {
                start_span(span.with_kind(SpanKind::Consumer))
            });
            span.set_attributes(build_messaging_attributes("process", &run.activity, run.id));
            span.set_attribute(KeyValue::new("attempt", i64::from(run.attempt)));
            span.set_attribute(KeyValue::new("error.type", FailureKind::WorkerLost.to_string()));
            span.set_status(SpanStatus::error(FailureKind::WorkerLost.to_string()));
        } else {
            let span = if run.status == Status::Pending {
                create_builder(&"queued")
            } else if run.is_suspended() {
                create_builder(&"suspended")
            } else {
                create_builder(&run.status)
            };
            start_span(span.with_attributes([
                KeyValue::new("messaging.message.id", run.id.to_string()),
                KeyValue::new("runtree.next_status", next_status.to_string()),
            ]));
        }
    }
}

/// Returns the `process` span of an attempt, and its context if it is traced. The span's fields
/// also appear in log lines.
pub fn start_attempt_span(run: &Run) -> (Span, Option<Trace>) {
    let trace = get_run_trace(run);
    let span = tracing::info_span!(
        parent: None,
        "run",
        activity = &*run.activity,
        run_id = %run.id,
        attempt = i64::from(run.attempt),
        trace_id = %format_args!("{:032x}", trace.trace_id),
        otel.kind = "consumer",
    );
    // Setting the parent fails if this process does not trace.
    if run.trace.is_none() || span.set_parent(build_parent_context(Some(&trace))).is_err() {
        return (span, None);
    }
    let id = Trace::derive_attempt_span_id(run.id, run.attempt);
    let context = with_requested_ids(trace.trace_id, id, || span.context());
    if context.span().is_recording() {
        context.span().update_name(format!("process {}", run.activity));
        context.span().set_attributes(build_messaging_attributes("process", &run.activity, run.id));
        let worker_attribute = run
            .owner
            .iter()
            .map(|owner| KeyValue::new("runtree.worker", owner.worker_name.clone()));
        context.span().set_attributes(worker_attribute);
    }
    (span, to_trace(context.span().span_context()))
}

/// Marks an attempt's `span` as failed. It records only `kind`, since the error message may contain
/// user data.
pub fn mark_attempt_failed(span: &Span, kind: FailureKind) {
    span.set_attribute("error.type", kind.to_string());
    span.set_status(SpanStatus::error(kind.to_string()));
}

/// Records the time that an item has spent in an inbox.
pub fn record_inbox_span(item: &Item, now: Millis) {
    if let Some(trace) = item.trace.as_deref().filter(|trace| trace.is_sampled()) {
        let span = SpanBuilder::from_name(format!("held {}", item.inbox));
        let span = span.with_start_time(subtract_from_now(now.saturating_sub(item.arrived_at)));
        get_tracer().build_with_context(span, &build_parent_context(Some(trace)));
    }
}

/// Starts the span of a wait or a step in an attempt. It ends when it is dropped.
pub fn start_operation_span(
    attempt_trace: Option<Trace>,
    build_name: impl FnOnce() -> String,
) -> Option<BoxedSpan> {
    let parent = attempt_trace
        .map(|trace| get_current_trace().unwrap_or(trace))
        .filter(Trace::is_sampled)?;
    Some(get_tracer().start_with_context(build_name(), &build_parent_context(Some(&parent))))
}

/// Records the arrival of the signal `name` in the trace of `run`, with a link to `sender`.
pub fn record_signal_span(run: &Run, name: &str, sender: Option<&Trace>) {
    let Some(parent) = run.trace.as_deref().filter(|trace| trace.is_sampled()) else { return };
    let span = SpanBuilder::from_name(format!("signal {name}")).with_kind(SpanKind::Producer);
    let mut span = get_tracer().build_with_context(span, &build_parent_context(Some(parent)));
    span.set_attributes(build_messaging_attributes("send", &run.activity, run.id));
    if let Some(sender) = sender {
        span.add_link(to_remote_span_context(sender), Vec::new());
    }
}
