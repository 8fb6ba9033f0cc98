//! Parses and evaluates the CEL conditions of rules. Only this module and `rule_numbers` use the
//! CEL library, whose panics are caught here.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
    thread::{self, ScopedJoinHandle},
};

use cel::{Context, Env, IdedExpr, RuntimeOptions, Value};

use super::rule_numbers;
use crate::types::{Json, format_suggestion};

const MAX_CONDITION_BYTES: usize = 4 << 10;
/// The parser uses a lot of stack for each level.
const MAX_NESTING_DEPTH: u16 = 32;
/// Without optimization, the parser needs more than a default thread's 2 MiB at that depth.
const PARSER_STACK_BYTES: usize = 64 << 20;
/// Bounds the time that comprehensions over a large item can take.
const MAX_ITERATIONS: u64 = 100_000;
const ITEM_VARIABLE: &str = "item";
/// The functions that are suggested for an unknown one.
const COMMON_FUNCTIONS: [&str; 6] =
    ["contains", "startsWith", "endsWith", "matches", "size", "lowerAscii"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings)
        .expect("the strings extension conflicts with no standard function");
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(env)
});

static ROOT_CONTEXT: LazyLock<Context> = LazyLock::new(|| {
    let mut context = Context::with_env(ENV.clone());
    rule_numbers::add_operator_functions(&mut context);
    context
});

/// Builds the context in which conditions are evaluated for `item`.
pub(super) fn build_item_context(item: &Json) -> Context<'static, 'static> {
    let mut context = ROOT_CONTEXT.new_inner_scope();
    let value = rule_numbers::convert_json(item.as_str()).unwrap_or(Value::Null);
    context.add_variable_from_value(ITEM_VARIABLE, value);
    context
}

pub(super) struct Condition(IdedExpr);

impl Condition {
    /// Fails if `text` does not parse, or refers to an unknown variable or function.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_CONDITION_BYTES {
            return Err(format!(
                "the condition has {} bytes; the limit is {MAX_CONDITION_BYTES}",
                text.len()
            ));
        }
        let mut expression = parse_expression(text)?;
        validate_references(&expression)?;
        rule_numbers::replace_operators(&mut expression);
        Ok(Self(expression))
    }

    pub fn evaluate(&self, context: &Context) -> Result<bool, String> {
        match catch_unwind(AssertUnwindSafe(|| context.resolve(&self.0))) {
            Ok(Ok(Value::Bool(is_match))) => Ok(is_match),
            Ok(Ok(value)) => {
                Err(format!("the condition evaluates to a {}, not true or false", value.type_of()))
            }
            Ok(Err(error)) => Err(error.to_string()),
            Err(_panic) => Err("the condition cannot be evaluated".into()),
        }
    }
}

fn parse_expression(text: &str) -> Result<IdedExpr, String> {
    let parse = || ENV.parser().max_recursion_depth(MAX_NESTING_DEPTH).parse(text);
    let result = thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        builder.spawn_scoped(scope, parse).map(ScopedJoinHandle::join)
    });
    // If the process cannot have another thread, an ordinary condition still parses on this one.
    let result = result.unwrap_or_else(|_| catch_unwind(parse));
    let detail = match result {
        Ok(Ok(expression)) => return Ok(expression),
        Ok(Err(parse_errors)) => parse_errors
            .errors
            .first()
            .map(|error| format!(" at column {}: {}", error.pos.1, error.msg)),
        Err(_panic) => None,
    };
    Err(format!("{text:?} does not parse{}", detail.unwrap_or_default()))
}

fn validate_references(expression: &IdedExpr) -> Result<(), String> {
    let references = expression.references();
    for name in references.variables() {
        if name != ITEM_VARIABLE && ENV.types().find_type(name).is_none() {
            return Err(format!(
                "`{name}` is unknown; write a field as `item.{name}`, and text in quotes"
            ));
        }
    }
    for name in references.functions() {
        // Operators are functions too, with names such as `_+_`.
        if name.starts_with(char::is_alphabetic) && ENV.function(name).is_none() {
            let suggestion = format_suggestion(name, COMMON_FUNCTIONS);
            return Err(format!("there is no function `{name}`{suggestion}"));
        }
    }
    Ok(())
}
