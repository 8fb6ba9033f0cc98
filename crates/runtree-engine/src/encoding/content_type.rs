//! What the content type of a message or a request says about its body.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use runtree_core::{Code, Problem};

/// A parsed `Content-Type`. The default has no media type and no charset.
#[derive(Default)]
pub struct ContentType {
    /// In lower case, without parameters.
    media_type: String,
    charset: Option<&'static Encoding>,
}

/// Returns the encoding named by `label`, or `None` if it is not a charset.
fn find_charset(label: &str) -> Option<&'static Encoding> {
    let label = label.trim().trim_matches('"').to_ascii_lowercase();
    // encoding_rs maps these to windows-1252, which would misread mislabelled UTF-8.
    if matches!(&*label, "us-ascii" | "ascii") {
        return Some(UTF_8);
    }
    Encoding::for_label_no_replacement(label.as_bytes())
}

impl ContentType {
    /// Parses a header's value. Parameters other than a known `charset` are ignored.
    pub fn parse(text: &str) -> Self {
        let mut parts = text.split(';');
        let media_type = parts.next().unwrap_or_default().trim().to_ascii_lowercase();
        let charset = parts
            .filter_map(|parameter| parameter.split_once('='))
            .find(|(name, _)| name.trim().eq_ignore_ascii_case("charset"))
            .and_then(|(_, label)| find_charset(label));
        Self { media_type, charset }
    }

    /// Applies AMQP's `content_encoding`, in which some clients name the charset. It fails for a
    /// compression.
    pub(crate) fn with_content_encoding(self, label: Option<&str>) -> Result<Self, Problem> {
        let is_identity = |label: &str| {
            ["identity", "binary"].iter().any(|name| label.eq_ignore_ascii_case(name))
        };
        let Some(label) = label.filter(|label| !is_identity(label.trim())) else { return Ok(self) };
        let charset = find_charset(label).ok_or_else(|| {
            Code::InvalidInput.with_message(format!(
                "content_encoding must be a charset or `identity`, got {label:?}; send the body \
                 uncompressed"
            ))
        })?;
        Ok(Self { charset: self.charset.or(Some(charset)), ..self })
    }

    /// Whether the subtype is `format`, with or without a prefix, or ends in `+format`.
    fn has_format(&self, format: &str) -> bool {
        let Some((_, subtype)) = self.media_type.split_once('/') else { return false };
        subtype
            .strip_suffix(format)
            .is_some_and(|prefix| matches!(prefix, "" | "x-" | "vnd.") || prefix.ends_with('+'))
    }

    pub(crate) fn is_msgpack(&self) -> bool {
        self.has_format("msgpack")
    }

    /// Whether the body has one JSON value on each line.
    pub fn is_json_lines(&self) -> bool {
        ["jsonl", "ndjson"].iter().any(|name| self.media_type.contains(name))
    }

    /// Fails if the media type names a format other than JSON and MessagePack.
    pub(crate) fn check_supported(&self) -> Result<(), Problem> {
        // Client libraries send these by default for a string and for bytes.
        let is_generic =
            matches!(&*self.media_type, "" | "text/plain" | "application/octet-stream");
        if is_generic || self.has_format("json") || self.is_msgpack() {
            return Ok(());
        }
        Err(Code::InvalidInput.with_message(format!(
            "the content type must be application/json, a +json type, text/plain, \
             application/octet-stream or application/msgpack, got {:?}",
            self.media_type
        )))
    }

    /// Decodes `body` by its byte-order mark, or else by the charset, or else as UTF-8.
    pub fn decode_text<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, Problem> {
        // RFC 8259 gives JSON's own types no charset, and clients add their default one to UTF-8.
        let is_mislabelled = |charset: &&'static Encoding| {
            (self.has_format("json") || self.is_json_lines())
                && charset.is_ascii_compatible()
                && str::from_utf8(body).is_ok()
        };
        let charset = self.charset.filter(|charset| !is_mislabelled(charset)).unwrap_or(UTF_8);
        let (charset, bom_length) = Encoding::for_bom(body).unwrap_or((charset, 0));
        charset.decode_without_bom_handling_and_without_replacement(&body[bom_length..]).ok_or_else(
            || Code::InvalidInput.with_message(format!("the body is not {}", charset.name())),
        )
    }
}
