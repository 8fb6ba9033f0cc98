//! Parses an inbound AMQP message into a submission or a push request.

use runtree_core::{
    Code, Json, Problem, ReplyTo, format_suggestion, limits, types::parse_duration,
};
use runtree_storage::InboundMessage;

use crate::{
    Result,
    encoding::{self, ContentType},
    services::{inboxes::PushRequest, submitter::Submission},
};

const AFTER_HEADER: &str = "runtree-after";
const DELAY_HEADER: &str = "runtree-delay";
const WHEN_HEADER: &str = "runtree-when";
/// The headers that set options of a run.
const OPTION_HEADERS: [&str; 3] = [AFTER_HEADER, DELAY_HEADER, WHEN_HEADER];

fn parse_content_type(message: &InboundMessage) -> ContentType {
    ContentType::parse(message.content_type().unwrap_or_default())
}

pub(super) fn parse_reply_address(message: &InboundMessage) -> Option<ReplyTo> {
    Some(ReplyTo {
        queue: message.reply_to()?.into(),
        correlation_id: message.correlation_id().map(Into::into),
        is_msgpack: parse_content_type(message).is_msgpack(),
    })
}

/// The headers of a message that runtree reads.
#[derive(Default)]
pub(super) struct Headers<'a> {
    pub traceparent: &'a str,
    pub tracestate: &'a str,
    /// The normalized name and the value of each header that begins with `runtree-`.
    options: Vec<(String, &'a str)>,
}

impl<'a> Headers<'a> {
    /// Fails if a header begins with `runtree-` and is not in `option_names`.
    pub fn parse(message: &'a InboundMessage, option_names: &[&str]) -> Result<Self> {
        let mut headers = Self::default();
        for (name, value) in message.headers() {
            let name = name.to_ascii_lowercase().replace('_', "-");
            if !name.starts_with("runtree-") && name != "traceparent" && name != "tracestate" {
                continue;
            }
            let Some(text) = value? else { continue };
            match name.as_str() {
                "traceparent" => headers.traceparent = text,
                "tracestate" => headers.tracestate = text,
                _ if option_names.contains(&name.as_str()) => headers.options.push((name, text)),
                // Ignoring a misspelled `runtree-delay` would start the run immediately.
                _ => {
                    let suggestion = format_suggestion(&name, option_names.iter().copied());
                    return Err(Code::InvalidInput
                        .with_message(format!("unknown header `{name}`{suggestion}")));
                }
            }
        }
        Ok(headers)
    }

    pub fn get_option(&self, name: &str) -> Option<&'a str> {
        self.options.iter().rfind(|(option_name, _)| option_name == name).map(|(_, text)| *text)
    }

    fn parse_option<T>(&self, name: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
        let to_header_error =
            |error: Problem| Code::InvalidInput.with_message(format!("the header {name}: {error}"));
        self.get_option(name).map(parse).transpose().map_err(to_header_error)
    }
}

pub(super) fn parse_body(message: &InboundMessage, max_payload: usize) -> Result<Json> {
    let content_type =
        parse_content_type(message).with_content_encoding(message.content_encoding())?;
    limits::validate_payload_size("the body", message.body().len(), max_payload)?;
    encoding::decode_body(message.body(), &content_type)
}

pub(super) fn parse_submission(message: &InboundMessage, max_payload: usize) -> Result<Submission> {
    let headers = Headers::parse(message, &OPTION_HEADERS)?;
    let mut submission = Submission::new(message.routing_key(), Json::null());
    submission.after = headers.parse_option(AFTER_HEADER, str::parse)?;
    submission.delay = headers.parse_option(DELAY_HEADER, parse_duration)?.unwrap_or_default();
    submission.when = headers.parse_option(WHEN_HEADER, |text| text.trim().parse())?;
    submission.input = parse_body(message, max_payload)?;
    submission.key = message.message_id().map(Into::into);
    submission.reply = parse_reply_address(message);
    submission.continue_trace(headers.traceparent, headers.tracestate);
    Ok(submission)
}

/// Converts `submission` into a request to push its input to the inbox that `activity` names.
pub(super) fn convert_to_push_request(submission: Submission) -> Result<PushRequest> {
    if !submission.delay.is_zero() || submission.after.is_some() || submission.when.is_some() {
        return Err(Code::InvalidInput.with_message(format!(
            "an item takes none of the headers {}",
            OPTION_HEADERS.join(", ")
        )));
    }
    Ok(PushRequest {
        key: submission.key,
        trace: submission.trace,
        reply: submission.reply,
        ..PushRequest::new(submission.activity, submission.input)
    })
}
