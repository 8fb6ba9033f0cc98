//! The `[inbox.NAME]` sections.

use runtree::Inbox;
use serde::Deserialize;
use toml::Spanned;

use super::error::ConfigError;

pub(super) const INBOX_KEYS: &[&str] = &["rule", "max_items"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct InboxSection {
    #[serde(default, rename = "rule")]
    rules: Vec<Spanned<RuleSection>>,
    max_items: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleSection {
    when: String,
    move_to: String,
}

pub(super) fn build_inbox(
    name: &str,
    section: Spanned<InboxSection>,
) -> Result<Inbox, ConfigError> {
    let section_span = section.span();
    let section = section.into_inner();
    let mut inbox = Inbox::new(name);
    if let Some(max_items) = section.max_items {
        inbox.max_items = max_items;
    }
    for rule in &section.rules {
        inbox = add_rule(inbox, rule.get_ref());
    }
    if let Err(error) = inbox.validate() {
        // The error is reported at the first rule that is invalid by itself, if there is one.
        let invalid_rule = section
            .rules
            .iter()
            .find(|rule| add_rule(Inbox::new(name), rule.get_ref()).validate().is_err());
        return Err(ConfigError::new(invalid_rule.map_or(section_span, Spanned::span), error));
    }
    Ok(inbox)
}

fn add_rule(inbox: Inbox, rule: &RuleSection) -> Inbox {
    inbox.rule(&rule.when, &rule.move_to)
}
