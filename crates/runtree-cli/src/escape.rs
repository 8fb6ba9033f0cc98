//! Escapes the characters that can control a terminal, or reorder or hide the text on it.

use std::{borrow::Cow, fmt::Write};

/// Replaces every unsafe character of `text`, including line feeds, with its Rust escape sequence.
pub(crate) fn escape_text(text: &str) -> Cow<'_, str> {
    escape_characters(
        text,
        |_| false,
        |output, character| output.extend(character.escape_default()),
    )
}

/// Replaces the unsafe characters of `json` with `\u` escapes. The value does not change, because
/// unsafe characters other than whitespace can occur only in strings.
pub(crate) fn escape_json(json: &str) -> Cow<'_, str> {
    escape_characters(json, |rest| rest.starts_with('\n'), write_json_escape)
}

/// Escapes finished output, which may be JSON or text. It keeps line feeds, and keeps SGR (color)
/// sequences if `has_colors`. Use [`escape_text`] on a value to escape those as well.
pub(crate) fn escape_output(text: &str, has_colors: bool) -> Cow<'_, str> {
    let is_exempt = |rest: &str| rest.starts_with('\n') || (has_colors && starts_with_sgr(rest));
    escape_characters(text, is_exempt, write_json_escape)
}

fn starts_with_sgr(text: &str) -> bool {
    let Some(sequence) = text.strip_prefix("\x1b[") else { return false };
    let is_parameter = |character: char| character.is_ascii_digit() || character == ';';
    sequence.trim_start_matches(is_parameter).starts_with('m')
}

fn write_json_escape(output: &mut String, character: char) {
    for code_unit in character.encode_utf16(&mut [0; 2]) {
        let _ = write!(output, "\\u{code_unit:04x}");
    }
}

/// `is_exempt` receives the rest of `text`, starting at an unsafe character.
fn escape_characters(
    text: &str,
    is_exempt: impl Fn(&str) -> bool,
    write_escape: impl Fn(&mut String, char),
) -> Cow<'_, str> {
    // Every attempt's span fields pass through here. A fold with no early exit is vectorized.
    if text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut output = String::new();
    let mut copied_length = 0;
    for (index, character) in text.char_indices() {
        if is_unsafe(character) && !is_exempt(&text[index..]) && !is_in_flag_emoji(text, index) {
            output.push_str(&text[copied_length..index]);
            write_escape(&mut output, character);
            copied_length = index + character.len_utf8();
        }
    }
    if copied_length == 0 { text.into() } else { (output + &text[copied_length..]).into() }
}

/// Excludes the format characters that spelling and emoji need: ZWJ, ZWNJ, the soft hyphen,
/// variation selectors and those of particular scripts.
fn is_unsafe(character: char) -> bool {
    match character {
        '\t' => false,
        // The Unicode property Bidi_Control.
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            true
        }
        // Line and paragraph separators.
        '\u{2028}' | '\u{2029}' => true,
        // Zero-width spaces, invisible operators, deprecated controls and annotation marks.
        '\u{200b}' | '\u{feff}' | '\u{2060}'..='\u{2064}' | '\u{206a}'..='\u{206f}' => true,
        '\u{fff9}'..='\u{fffb}' => true,
        _ => character.is_control() || is_tag(character),
    }
}

/// Tag characters are an invisible copy of ASCII.
fn is_tag(character: char) -> bool {
    matches!(character, '\u{e0000}'..='\u{e007f}')
}

/// Whether the character at `index` is a tag of a flag such as Scotland's: a black flag, then a
/// subdivision code of up to 7 tags and a terminating tag (Unicode Technical Standard 51).
fn is_in_flag_emoji(text: &str, index: usize) -> bool {
    let (before, rest) = text.split_at(index);
    rest.starts_with(is_tag)
        && before.chars().rev().take(8).find(|character| !is_tag(*character)) == Some('\u{1f3f4}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_json_has_the_same_value_for_every_character() {
        let value: String = (char::MIN..=char::MAX).collect();
        let json = serde_json::to_string(&value).unwrap();
        for escaped in [escape_json(&json), escape_output(&json, true)] {
            assert!(!escaped.contains(is_unsafe));
            assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), value);
        }
    }

    #[test]
    fn output_keeps_color_sequences_only_when_colors_are_enabled() {
        let text = "\x1b[1;31mred\x1b[2J\n";
        assert_eq!(escape_output(text, true), "\x1b[1;31mred\\u001b[2J\n");
        assert_eq!(escape_output(text, false), "\\u001b[1;31mred\\u001b[2J\n");
    }

    #[test]
    fn tag_characters_are_kept_only_in_a_flag() {
        let scotland = "\u{1f3f4}\u{e0067}\u{e0062}\u{e0073}\u{e0063}\u{e0074}\u{e007f}";
        assert_eq!(escape_text(scotland), scotland);
        assert_eq!(escape_text("a\u{e0067}"), "a\\u{e0067}");
    }
}
