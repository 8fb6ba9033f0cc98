//! JSON Lines and JSON lists.

use crate::{assert_rejected, create_options, read_file, read_items};

fn read_with_extension(text: &str, extension: &str) -> String {
    read_file(text, Some(extension), &create_options(|_| ())).0
}

#[test]
fn lines_and_lists_give_the_same_items() {
    for text in [
        "{\"a\": 1}\n{\"a\":\"é\"}",
        "\u{feff}{\"a\": 1}\r\n \r\n{\"a\":\"é\"}\r\n",
        "{\"a\": 1}\r{\"a\":\"é\"}\r",
        "\n[\n{\"a\": 1},\n{\"a\":\"é\"}\n]\n",
    ] {
        let utf16: Vec<_> = "\u{feff}"
            .encode_utf16()
            .chain(text.trim_start_matches('\u{feff}').encode_utf16())
            .flat_map(u16::to_be_bytes)
            .collect();
        assert_eq!(read_items(text), r#"{"a":1} {"a":"é"}"#, "{text}");
        assert_eq!(read_items(utf16), read_items(text));
    }
    assert_eq!(read_with_extension("[1,2]\n", "jsonl"), "[1,2]");
    assert_eq!(read_with_extension("[1,2]\n", "json"), "1 2");
    assert_eq!(read_with_extension("[1,2]\n[3]\n", "json"), "[1,2] [3]");
}

#[test]
fn an_error_names_its_line() {
    let too_deep = format!("[\n1,\n2,\n{}{}\n]", "[".repeat(120), "]".repeat(120));
    for (text, expected) in [
        ("1\n2\n\n{oops\n", "line 4: malformed JSON"),
        ("[\n{\"a\": 1},\n{\"a\": 2},\n{\"a\": oops}\n]", "line 4: malformed JSON"),
        ("[\r{\"a\": 1},\r\r{\"a\": 2} {}\r]", "line 4: malformed JSON"),
        ("[{\"a\": 1},\n{\"a\": 2},\n{\"a\": 3},\n]", "line 4: malformed JSON"),
        ("\n[\n1,\n2\n", "line 4: malformed JSON"),
        ("[\n1,\n2,\n1e999]", "line 4"),
        (&too_deep, "line 4"),
        ("{\n  \"a\": 1\n}\n", "spans several lines"),
    ] {
        assert_rejected(&read_items(text), &[expected]);
        assert_rejected(&read_with_extension(text, "json"), &[expected]);
    }
}
