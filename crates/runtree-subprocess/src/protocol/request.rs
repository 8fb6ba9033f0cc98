//! Parses a request line into an [`Operation`].

use std::fmt;

use runtree::{Code, Problem, RunId};
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};

use super::operation::{NextRequest, Operation};

pub(crate) struct SocketRequest {
    pub operation: Operation,
    /// The field `run`: the run on whose behalf the program intends to act.
    pub expected_run_id: Option<RunId>,
    /// The field `step`: the step whose function sends the request.
    pub step_name: Option<String>,
}

/// Parses `line` in two passes: first its tag, and then the fields of that operation.
///
/// Serde's internally tagged enums cannot be used, because they buffer the object in a generic form
/// from which `Json` fields cannot recover their source text or large integers.
///
/// A field that no operation has is an error. A field that only other operations have is ignored,
/// so a client may serialize one struct for all operations.
pub(crate) fn parse_request(line: &[u8]) -> Result<SocketRequest, Problem> {
    let create_error = |error: serde_json::Error| {
        Code::InvalidInput.with_message(format!("malformed request: {error}"))
    };
    let Header { tag, expected_run_id, step_name } =
        serde_json::from_slice(line).map_err(create_error)?;
    let operation = parse_operation(tag, line).map_err(create_error)?;
    Ok(SocketRequest { operation, expected_run_id, step_name })
}

fn parse_operation(tag: OperationTag, line: &[u8]) -> serde_json::Result<Operation> {
    use serde_json::from_slice;

    Ok(match tag {
        OperationTag::Start => Operation::Start(from_slice(line)?),
        OperationTag::Call => Operation::Call(from_slice(line)?),
        OperationTag::Queue => {
            Operation::Queue { request: from_slice(line)?, condition: from_slice(line)? }
        }
        OperationTag::Wait => Operation::Wait(from_slice(line)?),
        OperationTag::WaitAny => Operation::WaitAny(from_slice(line)?),
        OperationTag::Sleep => Operation::Sleep(from_slice(line)?),
        OperationTag::WaitForSignal => Operation::WaitForSignal(from_slice(line)?),
        OperationTag::SendSignal => Operation::SendSignal(from_slice(line)?),
        OperationTag::BeginStep => Operation::BeginStep(from_slice(line)?),
        OperationTag::EndStep => Operation::EndStep(from_slice(line)?),
        OperationTag::Retry => Operation::Retry(from_slice(line)?),
        OperationTag::Resume => Operation::Resume(from_slice(line)?),
        OperationTag::Progress => Operation::Progress(from_slice(line)?),
        OperationTag::Show => Operation::Show(from_slice(line)?),
        OperationTag::Logs => Operation::Logs(from_slice(line)?),
        OperationTag::Cancel => Operation::Cancel(from_slice(line)?),
        OperationTag::Complete => Operation::Complete(from_slice(line)?),
        OperationTag::GetParam => Operation::GetParam(from_slice(line)?),
        OperationTag::SetParam => Operation::SetParam(from_slice(line)?),
        OperationTag::Flow => Operation::Flow,
        OperationTag::Push => Operation::Push(from_slice(line)?),
        OperationTag::Next => {
            #[derive(Deserialize)]
            struct Cleanup {
                cleanup_pid: Option<u32>,
            }
            let Cleanup { cleanup_pid } = from_slice(line)?;
            Operation::Next(NextRequest { result: from_slice(line)?, cleanup_pid })
        }
    })
}

/// The value of the field `verb`.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum OperationTag {
    Start,
    Call,
    Queue,
    Wait,
    WaitAny,
    Sleep,
    WaitForSignal,
    SendSignal,
    BeginStep,
    EndStep,
    Retry,
    Resume,
    Progress,
    Show,
    Logs,
    Cancel,
    Complete,
    GetParam,
    SetParam,
    Flow,
    Push,
    Next,
}

/// The name of any field of any operation.
#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum FieldName {
    Verb,
    Activity,
    Inbox,
    Input,
    Inputs,
    Key,
    Delay,
    Priority,
    Timeout,
    Detached,
    When,
    After,
    Ids,
    Done,
    Total,
    Scope,
    ShareParams,
    Value,
    Output,
    Error,
    Outcomes,
    Duration,
    Until,
    Name,
    RunKey,
    Mode,
    Decision,
    CleanupPid,
    Run,
    Step,
}

/// The fields that all operations have. Deserializing it also rejects unknown field names.
struct Header {
    tag: OperationTag,
    expected_run_id: Option<RunId>,
    step_name: Option<String>,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(HeaderVisitor)
    }
}

struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Header;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object with the field `verb`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Header, A::Error> {
        let mut tag = None;
        // The outer `Option` is whether the field was seen, and the inner one allows `null`.
        let mut run_field: Option<Option<RunId>> = None;
        let mut step_field: Option<Option<String>> = None;
        while let Some(name) = fields.next_key()? {
            match name {
                FieldName::Verb if tag.is_some() => return Err(de::Error::duplicate_field("verb")),
                FieldName::Verb => tag = Some(fields.next_value()?),
                FieldName::Run if run_field.is_some() => {
                    return Err(de::Error::duplicate_field("run"));
                }
                FieldName::Run => run_field = Some(fields.next_value()?),
                FieldName::Step if step_field.is_some() => {
                    return Err(de::Error::duplicate_field("step"));
                }
                FieldName::Step => step_field = Some(fields.next_value()?),
                _ => {
                    fields.next_value::<IgnoredAny>()?;
                }
            }
        }
        let tag = tag.ok_or_else(|| de::Error::missing_field("verb"))?;
        Ok(Header { tag, expected_run_id: run_field.flatten(), step_name: step_field.flatten() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const RUN_ID: &str = "01a00000-0000-8000-8000-000000000000";

    fn parse_and_serialize(line: &str) -> String {
        serde_json::to_string(&parse_request(line.as_bytes()).unwrap().operation).unwrap()
    }

    #[test]
    fn each_operation_keeps_its_own_fields_and_ignores_the_others() {
        let all_fields = serde_json::json!({
            "activity": "a", "inbox": "b", "input": 1, "inputs": [2], "key": "k", "delay": "1s",
            "priority": "high", "timeout": "2s", "detached": true, "when": "always",
            "after": RUN_ID, "ids": [RUN_ID], "done": 3, "total": 4, "scope": "s",
            "share_params": true, "value": 5, "output": 6, "run": RUN_ID, "step": "t",
            "outcomes": true, "duration": "3s", "until": "2027-01-02T03:04:05Z", "name": "n",
            "run_key": "r", "mode": "from_start", "decision": "start_new", "cleanup_pid": 7,
            "error": {"message": "m", "permanent": true, "kind": "panic", "code": "fenced"},
        });
        let submit_fields =
            "activity input inputs key delay priority timeout detached scope share_params";
        let queue_fields = format!("{submit_fields} after when");
        let cases = [
            ("start", submit_fields),
            ("call", submit_fields),
            ("queue", queue_fields.as_str()),
            ("wait", "ids timeout outcomes"),
            ("wait_any", "ids timeout"),
            ("sleep", "duration until"),
            ("wait_for_signal", "name timeout"),
            ("send_signal", "ids activity run_key name input key"),
            ("begin_step", "name"),
            ("end_step", "output error"),
            ("retry", "ids mode"),
            ("resume", "ids decision"),
            ("progress", "done total"),
            ("show", "ids"),
            ("logs", "ids"),
            ("cancel", "ids"),
            ("complete", "ids output error"),
            ("get_param", "ids key"),
            ("set_param", "ids key value"),
            ("flow", ""),
            ("push", "inbox input inputs key"),
            ("next", "output error cleanup_pid"),
        ];
        for (tag, field_names) in cases {
            let mut request = all_fields.clone();
            request["verb"] = tag.into();
            let mut expected = serde_json::json!({"verb": tag});
            for name in field_names.split_whitespace() {
                expected[name] = all_fields[name].clone();
            }
            let actual: Value = parse_and_serialize(&request.to_string()).parse().unwrap();
            assert_eq!(actual, expected);
        }
    }

    #[test]
    fn payloads_keep_large_integers_and_key_order() {
        let payload = r#"{"b":123456789012345678901234567890,"a":1.10}"#;
        let cases =
            [("start", "input"), ("queue", "input"), ("next", "output"), ("end_step", "output")];
        for (tag, field) in cases {
            let line = format!(r#"{{"{field}":{payload},"activity":"a","verb":"{tag}"}}"#);
            assert!(parse_and_serialize(&line).contains(payload), "{line}");
        }
    }

    #[test]
    fn the_run_field_is_optional() {
        let expected_run_id: RunId = RUN_ID.parse().unwrap();
        let cases = [
            (r#"{"verb":"flow"}"#.to_owned(), None),
            (r#"{"verb":"flow","run":null}"#.to_owned(), None),
            (format!(r#"{{"verb":"flow","run":"{RUN_ID}"}}"#), Some(expected_run_id)),
        ];
        for (line, expected) in cases {
            assert_eq!(parse_request(line.as_bytes()).unwrap().expected_run_id, expected);
        }
    }

    #[test]
    fn errors_name_the_cause() {
        let cases = [
            ("7", "expected an object with the field `verb`"),
            ("{}", "missing field `verb`"),
            (r#"{"verb":"strat"}"#, "unknown variant `strat`, expected one of `start`"),
            (r#"{"verb":"flow","verb":"next"}"#, "duplicate field `verb`"),
            (r#"{"verb":"start","activty":"a"}"#, "unknown field `activty`"),
            (r#"{"verb":"start"}"#, "missing field `activity`"),
            (r#"{"verb":"progress","done":1}"#, "missing field `total`"),
            (r#"{"verb":"wait","timeout":"soon"}"#, "not a duration"),
            (r#"{"verb":"flow"} x"#, "trailing characters"),
        ];
        for (line, expected) in cases {
            let error = parse_request(line.as_bytes()).err().unwrap();
            assert_eq!(error.code(), Code::InvalidInput);
            assert!(error.to_string().contains(expected), "{line}: {error}");
        }
    }
}
