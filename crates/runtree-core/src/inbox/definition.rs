//! The definition of an inbox, as the catalog stores it. Fields are stored by position: add new
//! ones last.

use serde::{Deserialize, Serialize};

use super::condition::Condition;
use crate::types::{Code, Problem, limits};

/// Bounds the work of routing one item through one inbox.
const MAX_RULE_COUNT: usize = 100;
const DEFAULT_MAX_ITEMS: u64 = 1_000_000;

/// A durable list of items, which a trigger or a flow consumes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inbox {
    /// At most 128 bytes.
    pub name: String,
    /// The rules that are evaluated, in order, when an item arrives.
    pub rules: Vec<Rule>,
    /// The number of items at which the inbox rejects more. Default: 1,000,000.
    pub max_items: u64,
}

/// Moves the items that match a condition to another inbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Rule {
    /// A condition on `item`, in CEL.
    pub when: String,
    /// The inbox to which a matching item is moved.
    pub move_to: String,
}

impl Inbox {
    /// Creates an inbox with no rules.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), rules: Vec::new(), max_items: DEFAULT_MAX_ITEMS }
    }

    /// Adds a rule that moves the items matching `when`, such as `item.amount > 10000`, to the
    /// inbox `move_to`.
    pub fn rule(mut self, when: impl Into<String>, move_to: impl Into<String>) -> Self {
        self.rules.push(Rule { when: when.into(), move_to: move_to.into() });
        self
    }

    /// Fails if the name, `max_items` or a rule is invalid.
    pub fn validate(&self) -> Result<(), Problem> {
        self.validate_settings().map_err(|message| {
            Code::InvalidSetting.with_message(format!("inbox `{}`: {message}", self.name))
        })
    }

    fn validate_settings(&self) -> Result<(), String> {
        limits::validate_name(&self.name).map_err(|error| error.to_string())?;
        let rule_count = self.rules.len();
        if rule_count > MAX_RULE_COUNT {
            return Err(format!("it has {rule_count} rules; the limit is {MAX_RULE_COUNT}"));
        }
        if self.max_items == 0 {
            return Err("max_items must be at least 1, got 0".into());
        }
        for (rule, rule_number) in self.rules.iter().zip(1..) {
            Condition::parse(&rule.when)
                .map_err(|message| format!("rule {rule_number}: {message}"))?;
            if rule.move_to == self.name {
                return Err(format!("rule {rule_number} moves items to the same inbox"));
            }
        }
        Ok(())
    }
}
