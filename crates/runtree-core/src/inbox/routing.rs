//! Routes an item through the rules of inboxes.

use std::{cell::LazyCell, collections::HashMap, sync::Arc};

use super::{
    Inbox,
    condition::{Condition, build_item_context},
};
use crate::types::{Json, limits};

const ARRAY_ITEM_HINT: &str =
    " on an item that is a whole array (push several items as JSON Lines)";

/// The parsed rules of every declared inbox.
pub struct Routing {
    rules_by_inbox: HashMap<Arc<str>, Vec<ParsedRule>>,
}

struct ParsedRule {
    /// An error if the rule was stored by a release whose CEL this one cannot parse.
    condition: Result<Condition, String>,
    destination: Arc<str>,
}

impl Routing {
    pub fn new<'a>(inboxes: impl IntoIterator<Item = &'a Inbox>) -> Self {
        let mut rules_by_inbox = HashMap::new();
        for inbox in inboxes {
            let rules = inbox.rules.iter().map(|rule| ParsedRule {
                condition: Condition::parse(&rule.when),
                destination: rule.move_to.as_str().into(),
            });
            rules_by_inbox.insert(inbox.name.as_str().into(), rules.collect());
        }
        Self { rules_by_inbox }
    }

    /// Follows the first matching rule of each inbox, starting at `first_inbox`. Returns the inbox
    /// in which `item` stays, and the reason for dead-lettering it if a rule fails or the rules
    /// loop.
    pub fn route_item(&self, first_inbox: &Arc<str>, item: &Json) -> (Arc<str>, Option<String>) {
        // An item is converted only if its inbox has a rule.
        let context = LazyCell::new(|| build_item_context(item));
        let evaluate = |condition: &Condition| condition.evaluate(&context);
        let mut inbox = first_inbox;
        let mut visited_inboxes: Vec<&str> = Vec::new();
        let dead_letter_reason = loop {
            match self.find_destination(inbox, evaluate) {
                Ok(None) => break None,
                Ok(Some(destination)) => {
                    visited_inboxes.push(inbox);
                    inbox = destination;
                    if visited_inboxes.contains(&&**inbox) {
                        let path = visited_inboxes.join(" → ");
                        break Some(format!("the rules route it in a cycle: {path} → {inbox}"));
                    }
                }
                Err((rule_number, message)) => {
                    let hint = if item.as_str().starts_with('[') { ARRAY_ITEM_HINT } else { "" };
                    break Some(format!("rule {rule_number} of `{inbox}` failed{hint}: {message}"));
                }
            }
        };
        (inbox.clone(), dead_letter_reason.map(limits::truncate_text))
    }

    /// Returns the destination of the first rule of `inbox` that matches. The error has the number,
    /// from 1, and the message of a rule that fails before that.
    fn find_destination(
        &self,
        inbox: &str,
        evaluate: impl Fn(&Condition) -> Result<bool, String>,
    ) -> Result<Option<&Arc<str>>, (usize, String)> {
        let Some(rules) = self.rules_by_inbox.get(inbox) else { return Ok(None) };
        for (rule, rule_number) in rules.iter().zip(1..) {
            let condition =
                rule.condition.as_ref().map_err(|message| (rule_number, message.clone()))?;
            if evaluate(condition).map_err(|message| (rule_number, message))? {
                return Ok(Some(&rule.destination));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Routes `item` through one rule from `a` to `b`. Returns its inbox or its dead-letter reason.
    fn route_with_rule(when: &str, item: &str) -> String {
        let inbox = Inbox::new("a").rule(when, "b");
        inbox.validate().unwrap();
        let (inbox, reason) =
            Routing::new([&inbox]).route_item(&"a".into(), &item.parse().unwrap());
        reason.unwrap_or(inbox.to_string())
    }

    #[test]
    fn rule_evaluates_the_exact_item_value() {
        for (when, item, expected) in [
            ("item.amount > 10000", r#"{"amount":10000}"#, "a"),
            ("item.amount > 10000", r#"{"amount":10000.5}"#, "b"),
            ("item.amount + 1 == 3", r#"{"amount":2}"#, "b"),
            ("item == 9007199254740993", "9007199254740992", "a"),
            ("item > 9223372036854775807", "18446744073709551615", "b"),
            ("item == -9223372036854775808", "-9223372036854775808", "b"),
            ("item.a == [] && item.b == {}", r#"{"a":[],"b":{}}"#, "b"),
            ("has(item.a) && item.a > 1", "{}", "a"),
            ("double(item.a) > 9", r#"{"a":"10"}"#, "b"),
            ("type(item) == string && item.lowerAscii().matches('^x+$')", r#""XX""#, "b"),
            ("item.exists(it, it in ['b', 'c'])", r#"["a","c"]"#, "b"),
            (
                "timestamp(item) < timestamp('2027-01-01T00:00:00Z')",
                r#""2026-01-01T00:00:00Z""#,
                "b",
            ),
        ] {
            assert_eq!(route_with_rule(when, item), expected, "{when} on {item}");
        }
    }

    #[test]
    fn result_does_not_depend_on_number_notation() {
        for rule in [
            "item.amount / item.count > 10",
            "item.amount / item.count == 10.5",
            "item.amount * 1.18 > 24.7 && 1.18 * item.amount < 24.8",
            "item.amount + 0.5 == 21.5 && item.amount - 1.0 == 20 && item.amount + 1u == 22",
            "item.amount % 2 == 1 && item.amount % 2.0 == 1.0",
            "int(item.amount / item.count) == 10",
            "string(item.amount) == '21' && type(item.amount) == int",
            "['a', 'b', 'c'][item.count] == 'c' && [5, 6][item.count / 2] == 6",
            "item.amount in [21] && item.amount in [21.0] && {21: true}[item.amount]",
            "[item.amount, 3].map(n, n / item.count) == [10.5, 1.5]",
            "[item.amount, 3].exists_one(n, n / item.count > 10)",
            "{'half': item.amount / 2}.half == 10.5",
            "double(item.amount) * 2 == 42 && -item.amount / 2 == -10.5",
            "'%.1f'.format([item.amount]) == '21.0'",
        ] {
            for (amount, count) in
                [("21", "2"), ("21.0", "2"), ("2.1e1", "2.00"), ("2100E-2", "0.2e+1")]
            {
                let item = format!(r#"{{"amount":{amount},"count":{count}}}"#);
                assert_eq!(route_with_rule(rule, &item), "b", "{rule} on {item}");
            }
        }
    }

    #[test]
    fn integers_of_64_bits_stay_exact() {
        for (rule, item) in [
            ("item + 1 == 9007199254740994 && item % 10 == 3", "9007199254740993"),
            ("item == 9007199254740993 && item / 3 == 3002399751580331", "9007199254740993.0"),
            ("item * 1.0 == 9007199254740993", "9.007199254740993e15"),
            ("item - 1 == 18446744073709551614u && item % 10 == 5", "18446744073709551615"),
            ("item + 1 == 9223372036854775808u", "9223372036854775807"),
            ("item * item > 1e38", "18446744073709551615"),
            ("item == 0 && type(item) == int", "-0.0"),
            ("item > 0 && item < 1", "1e-30"),
        ] {
            assert_eq!(route_with_rule(rule, item), "b", "{rule} on {item}");
        }
    }

    #[test]
    fn operators_still_apply_to_other_types() {
        for rule in [
            "'a' + 'b' == 'ab' && [1] + [2] == [1, 2] && b'a' + b'b' == b'ab'",
            "timestamp('2027-01-02T00:00:00Z') - timestamp('2027-01-01T00:00:00Z') == duration('24h')",
            "timestamp('2027-01-01T00:00:00Z') + duration('1h') > timestamp('2027-01-01T00:00:00Z')",
        ] {
            assert_eq!(route_with_rule(rule, "null"), "b", "{rule}");
        }
    }

    #[test]
    fn failing_rule_dead_letters_the_item() {
        let large_array = format!("{:?}", [0; 1_000]);
        for (when, item, expected) in [
            ("item.amount > 1", "{}", "amount"),
            ("item.amount > 1", r#"{"amount":"7"}"#, "string"),
            ("item.amount > 1", r#"[{"amount":2}]"#, "a whole array"),
            ("1 / item > 1", "0", "division by zero"),
            ("1.5 % item > 1", "0.0", "division by zero"),
            ("item * 2 > 1", r#""7""#, "mul"),
            ("item", "1", "not true or false"),
            ("item.all(a, item.all(b, item.all(c, true)))", &large_array, "budget"),
        ] {
            let reason = route_with_rule(when, item);
            assert!(
                reason.starts_with("rule 1 of `a` failed") && reason.contains(expected),
                "{reason}"
            );
        }
    }

    #[test]
    fn first_matching_rule_moves_the_item_and_a_cycle_is_reported() {
        let inboxes = [
            Inbox::new("a").rule("item > 5", "b").rule("item > 1", "c"),
            Inbox::new("b").rule("item > 8", "a").rule("item == 7", "c"),
        ];
        let route =
            |item: &str| Routing::new(&inboxes).route_item(&"a".into(), &item.parse().unwrap());
        assert_eq!(
            ["1", "2", "6", "7"].map(route),
            ["a", "c", "b", "c"].map(|inbox| (inbox.into(), None))
        );
        assert!(route("9").1.unwrap().ends_with("a → b → a"));
    }

    #[test]
    fn invalid_rule_fails_validation() {
        let deeply_nested = format!("{}true{}", "(".repeat(1_000), ")".repeat(1_000));
        for (when, expected) in [
            ("item.amount >", "does not parse at column"),
            ("item.a = 1", "does not parse"),
            ("", "does not parse"),
            ("amount > 1", "`item.amount`"),
            ("item.a.startswith('x')", "`startsWith`"),
            (&deeply_nested, "does not parse"),
            (&"1".repeat(5_000), "limit"),
        ] {
            let message = Inbox::new("a").rule(when, "b").validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
