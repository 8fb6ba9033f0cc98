//! Mutation fuzzing of runtree's own decoders, with a fixed seed. No input may cause a panic or a
//! hang, and every request must get a response. `FUZZ_SCALE` multiplies the number of inputs.

use std::panic::{RefUnwindSafe, catch_unwind};

use fastrand::Rng;
use runtree::calendar::{Calendar, CalendarOptions, build_template};
use runtree_core::{
    Definition, Id, Inbox, LogLine, RecordCache, Trigger,
    schema::{
        CommitNotification, Counter, LimiterId, LimiterState, OutboxEntry, RecordKind,
        RunBatchMessage, WaitQueueEntry, decode_claim_entry, decode_entry_run_ids, decode_record,
        to_activity_entry,
    },
};
use runtree_tests::{Backend, TestEnvironment, run_with_timeout, wait_until};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};

use crate::FIXTURE_BINARY;

const EDGE_CASES: [&[u8]; 14] = [
    b"\0",
    b"\xff",
    b"\xc1",
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\x7f\xff\xff\xff",
    b"\xcf\xff\xff\xff\xff\xff\xff\xff\xff",
    b"99999999999999999999",
    b"-1",
    b"0",
    b"1e999",
    b"\"",
    b"[[[[",
    "İ".as_bytes(),
    "٣".as_bytes(),
];

/// Valid requests of the socket protocol. `ID` is a placeholder for a run id.
const SOCKET_REQUESTS: [&str; 8] = [
    r#"{"verb":"start","activity":"echo","inputs":[1,{"a":[]}],"key":"k","delay":"10s","priority":"high"}"#,
    r#"{"verb":"start","activity":"one-each","input":{"key":1},"scope":"a/b","timeout":"1m","detached":true}"#,
    r#"{"verb":"queue","activity":"add-five","input":1,"when":"always","after":"ID"}"#,
    r#"{"verb":"wait","ids":["ID"],"timeout":"1s"}"#,
    r#"{"verb":"complete","ids":["ID"],"error":{"message":"no"}}"#,
    r#"{"verb":"progress","done":1,"total":20}"#,
    r#"{"verb":"set_param","key":"a","value":1.5}"#,
    r#"{"verb":"push","inbox":"in","input":"\ud83d\ude00","key":"k"}"#,
];

/// Generates `count * FUZZ_SCALE` inputs. Each is an entry of `corpus` with one to three edits.
fn generate_mutations(corpus: &[impl AsRef<[u8]>], count: usize) -> impl Iterator<Item = Vec<u8>> {
    let scale = std::env::var("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap());
    let mut rng = Rng::with_seed(0);
    let choose_entry = move |rng: &mut Rng| rng.choice(corpus).unwrap().as_ref();
    (0..count * scale).map(move |_| {
        let mut bytes = choose_entry(&mut rng).to_vec();
        for _ in 0..rng.usize(1..4) {
            let start = rng.usize(..=bytes.len());
            let other_entry = choose_entry(&mut rng);
            let end = bytes.len().min(start + rng.usize(..3).pow(2));
            let other_start = rng.usize(..=other_entry.len());
            // Delete the range, or replace it with a random byte, an edge case, a slice of
            // another entry, or its own bytes with one bit flipped in each.
            let replacement = match rng.u8(..5) {
                0 => vec![],
                1 => vec![rng.u8(..)],
                2 => rng.choice(EDGE_CASES).unwrap().to_vec(),
                3 => {
                    let other_end = other_entry.len().min(other_start + rng.usize(..24));
                    other_entry[other_start..other_end].to_vec()
                }
                _ => bytes[start..end].iter().map(|byte| byte ^ (1 << rng.u8(..4))).collect(),
            };
            bytes.splice(start..end, replacement);
        }
        bytes
    })
}

/// Asserts that `is_decodable` never panics, and that it accepts some inputs and rejects others.
/// Without both results, the mutations would not exercise the decoder's inner code paths.
fn fuzz_decoder(
    corpus: &[impl AsRef<[u8]>],
    count: usize,
    is_decodable: impl Fn(&[u8]) -> bool + RefUnwindSafe,
) {
    let mut accepted_count = 0;
    let mut rejected_count = 0;
    for bytes in generate_mutations(corpus, count) {
        match catch_unwind(|| is_decodable(&bytes)) {
            Ok(true) => accepted_count += 1,
            Ok(false) => rejected_count += 1,
            Err(_) => panic!("the decoder panicked on {}", bytes.escape_ascii()),
        }
    }
    assert!(accepted_count > count / 200, "only {accepted_count} inputs were accepted");
    assert!(rejected_count > count / 200, "only {rejected_count} inputs were rejected");
}

#[test]
fn mutated_records_index_entries_and_messages_cause_no_panic() {
    let sample =
        std::fs::read(crate::formats::get_sample_directory(1).join("servers.msgpack")).unwrap();
    let dump: Vec<(String, String, Vec<bytes::Bytes>)> = rmp_serde::from_slice(&sample).unwrap();
    let corpus: Vec<_> = dump.into_iter().flat_map(|(.., contents)| contents).collect();
    fuzz_decoder(&corpus, 30_000, |bytes| {
        let _ = OutboxEntry::decode(bytes);
        let _ = LimiterId::decode_check_entry(bytes);
        let _ = WaitQueueEntry::decode(bytes);
        let _ = Counter::decode(bytes);
        let _ = CommitNotification::decode(bytes);
        let _ = decode_claim_entry(bytes).count();
        let _ = decode_entry_run_ids(bytes).count();
        let _ = to_activity_entry(bytes);
        let _ = decode_record::<Definition>(bytes);
        let _ = decode_record::<Trigger>(bytes);
        let _ = decode_record::<Inbox>(bytes);
        let _ = decode_record::<LimiterState>(bytes);
        let _ = decode_record::<Vec<LogLine>>(bytes);
        let is_message = RunBatchMessage::decode(bytes).is_ok();
        let kinds = [
            RecordKind::Run,
            RecordKind::Children,
            RecordKind::Params,
            RecordKind::ItemSet,
            RecordKind::InboxItem,
            RecordKind::TriggerState,
        ];
        let is_record = kinds.iter().any(|kind| {
            RecordCache::default().insert_record(kind.to_key(Id::default()), Some(bytes)).is_ok()
        });
        is_message || is_record
    });
}

#[test]
fn mutated_calendar_files_and_workbooks_cause_no_panic() {
    let is_decodable = |bytes: &[u8]| Calendar::read(bytes, &CalendarOptions::default()).is_ok();
    let files = [
        "Holidays 2027\n\nNo.,Date,Name\n1,2027-01-02,Bridge day\n2,2027-12-25T00:00:00Z,Christmas\n",
        "From;To\n24.12.2027;31.12.2027\n13/01/27;14/01/27\n",
        "Date (dd/mm/yyyy)\tName\n01/02/2027\tA\n20270105\tB\n",
        "\"Saturday, January 2nd, 2027\"\n25-Dec-2027\n2027年5月1日\n3 März 2027\n24 - 26 Dec 2027\n",
        "2027-01-02",
        "25 Dec 2027 10:30 PM",
    ];
    fuzz_decoder(&files, 10_000, is_decodable);
    fuzz_decoder(&[build_template()], 300, is_decodable);
}

#[tokio::test]
async fn each_mutated_socket_request_gets_a_response() {
    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Embedded, FIXTURE_BINARY).await;
        let config = r#"
            inbox.in = {}
            activity.open.command = ["sh", "-c", "echo $RUNTREE_CONTEXT >>ledger; sleep 999"]
        "#;
        env.write_file("runtree.toml", config);
        let _worker = env.start_worker(&[]).await;
        env.run_cli(&["apply"]).await.expect_success();
        let run_id = env.run_cli(&["start", "open"]).await.parse_run_id();
        let ended_id = env.run_cli(&["start", "echo"]).await.parse_run_id();
        wait_until("the activity has recorded its socket path", async || {
            !env.read_events().is_empty()
        })
        .await;
        let socket_path = env.read_events().remove(0);
        let mut socket =
            BufStream::new(tokio::net::UnixStream::connect(socket_path).await.unwrap());
        let corpus = SOCKET_REQUESTS.map(|request| request.replace("ID", &ended_id.to_string()));
        let mut success_count = 0;
        let mut error_count = 0;
        for request in
            generate_mutations(&corpus, 3_000).filter(|request| !request.contains(&b'\n'))
        {
            socket.write_all(&[&request[..], b"\n"].concat()).await.unwrap();
            socket.flush().await.unwrap();
            let mut line = String::new();
            socket.read_line(&mut line).await.unwrap();
            let Ok(response) = line.parse::<serde_json::Value>() else {
                panic!("invalid response {line:?} to {}", request.escape_ascii());
            };
            if response["error"]["message"].is_string() {
                error_count += 1;
            } else {
                success_count += 1;
            }
        }
        assert!(success_count > 30, "only {success_count} requests succeeded");
        assert!(error_count > 30, "only {error_count} requests failed");
        let run = env.get_run(run_id).await;
        assert_eq!(run.status, runtree::Status::Running);
        assert_eq!(run.attempt, 1);
    })
    .await;
}

#[cfg(feature = "server-tests")]
#[tokio::test]
async fn each_mutated_amqp_message_becomes_a_run_or_is_dead_lettered() {
    use lapin::{BasicProperties, Connection, options::*, types::*};
    use runtree_tests::get_shared_amqp_url;

    run_with_timeout(async {
        let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
        let _worker = env.start_worker(&["--only", "echo"]).await;
        let namespace = &env.client.settings().namespace;
        let connection =
            Connection::connect(&get_shared_amqp_url(), Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let value = serde_json::json!({"a": [1, -2.5, u64::MAX, null, "é"], "b": {"": true}});
        let bodies = [
            value.to_string().into_bytes(),
            rmp_serde::to_vec(&value).unwrap(),
            b"\xd7\xff12345678".into(),
        ];
        let headers = [
            ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
            ("tracestate", "a=1,b=2"),
            ("runtree-delay", "1h 30m"),
            ("runtree-when", "always"),
        ];
        let header_values = headers.map(|(_, value)| value);
        let exchange = format!("{namespace}.submit");
        let mut sent_count = 0;
        for (body, header_value) in
            generate_mutations(&bodies, 3_000).zip(generate_mutations(&header_values, 3_000))
        {
            let mut message_headers = FieldTable::default();
            if sent_count % 3 == 0 {
                let (header_name, _) = headers[sent_count % 4];
                message_headers
                    .insert(header_name.into(), AMQPValue::LongString(header_value.into()));
            }
            let content_type = ["application/json", "application/msgpack"][sent_count / 4 % 2];
            let properties = BasicProperties::default()
                .with_content_type(content_type.into())
                .with_headers(message_headers);
            let options = BasicPublishOptions::default();
            channel
                .basic_publish(exchange.as_str().into(), "echo".into(), options, &body, properties)
                .await
                .unwrap();
            sent_count += 1;
        }
        let dead_letter_queue = format!("{namespace}.rejected");
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let mut run_count = 0;
        wait_until("each message is processed exactly once", async || {
            run_count = env.list_runs().await.len();
            let queue = channel
                .queue_declare(dead_letter_queue.as_str().into(), passive, Default::default())
                .await
                .unwrap();
            run_count + queue.message_count() as usize == sent_count
        })
        .await;
        assert!(
            (30..sent_count - 30).contains(&run_count),
            "{run_count} of {sent_count} messages became runs"
        );
        assert!(!env.read_process_log().contains("panicked"));
    })
    .await;
}
