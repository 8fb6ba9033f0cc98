//! Gives inbox rules one kind of number, as JSON has.
//!
//! CEL has three, with no arithmetic between them, and divides integers with truncation. Here a
//! whole number that fits in 64 bits is always an integer, whatever its notation, and any other
//! number is a double. The arithmetic operators are replaced with functions that accept any mix.

use std::{collections::HashMap, sync::Arc};

use cel::{
    Context, ExecutionError, IdedExpr, ResolveResult, Value,
    common::ast::{EntryExpr, Expr, operators},
};
use serde_json::value::RawValue;

struct Operator {
    cel_name: &'static str,
    /// No rule can name a function that begins with `@`.
    function_name: &'static str,
    /// `None` if the result is not an integer.
    on_integers: fn(i128, i128) -> Option<i128>,
    on_doubles: fn(f64, f64) -> f64,
    on_other_types: fn(Value, Value) -> ResolveResult,
}

static OPERATORS: [Operator; 5] = [
    Operator {
        cel_name: operators::ADD,
        function_name: "@add",
        on_integers: i128::checked_add,
        on_doubles: |left, right| left + right,
        on_other_types: |left, right| match (left, right) {
            (Value::Bytes(left), Value::Bytes(right)) => {
                Ok([&left[..], &right[..]].concat().into())
            }
            (left, right) => left + right,
        },
    },
    Operator {
        cel_name: operators::SUBSTRACT,
        function_name: "@subtract",
        on_integers: i128::checked_sub,
        on_doubles: |left, right| left - right,
        on_other_types: |left, right| left - right,
    },
    Operator {
        cel_name: operators::MULTIPLY,
        function_name: "@multiply",
        on_integers: i128::checked_mul,
        on_doubles: |left, right| left * right,
        on_other_types: |left, right| left * right,
    },
    Operator {
        cel_name: operators::DIVIDE,
        function_name: "@divide",
        on_integers: |left, right| (left.checked_rem(right)? == 0).then(|| left / right),
        on_doubles: |left, right| left / right,
        on_other_types: |left, right| left / right,
    },
    Operator {
        cel_name: operators::MODULO,
        function_name: "@remainder",
        on_integers: i128::checked_rem,
        on_doubles: |left, right| left % right,
        on_other_types: |left, right| left % right,
    },
];

impl Operator {
    fn apply(&self, left: Value, right: Value) -> ResolveResult {
        let (Some(left_double), Some(right_double)) = (to_double(&left), to_double(&right)) else {
            return (self.on_other_types)(left, right);
        };
        let integers = to_integer(&left).zip(to_integer(&right));
        if let Some(result) = integers.and_then(|(left, right)| (self.on_integers)(left, right)) {
            return Ok(from_integer(result));
        }
        let result = (self.on_doubles)(left_double, right_double);
        if !result.is_finite() {
            let cause = if right_double == 0.0 { "division by zero" } else { "overflow" };
            return Err(ExecutionError::function_error(&self.function_name[1..], cause));
        }
        Ok(to_integer(&Value::Float(result)).map_or(Value::Float(result), from_integer))
    }
}

fn to_double(value: &Value) -> Option<f64> {
    match *value {
        Value::Int(number) => Some(number as f64),
        Value::UInt(number) => Some(number as f64),
        Value::Float(number) => Some(number),
        _ => None,
    }
}

fn to_integer(value: &Value) -> Option<i128> {
    match *value {
        Value::Int(number) => Some(number.into()),
        Value::UInt(number) => Some(number.into()),
        Value::Float(number) if number.fract() == 0.0 && number.abs() <= u64::MAX as f64 => {
            Some(number as i128)
        }
        _ => None,
    }
}

fn from_integer(number: i128) -> Value {
    let unsigned = u64::try_from(number).map_or(Value::Float(number as f64), Value::UInt);
    i64::try_from(number).map_or(unsigned, Value::Int)
}

/// The exact value of a JSON number such as `12`, `12.0` or `1.2e1`, if it is an integer.
fn parse_integer(text: &str) -> Option<i128> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{whole}{fraction}");
    let significant = digits.trim_end_matches('0');
    if significant.trim_start_matches('-').is_empty() {
        return Some(0);
    }
    let scale =
        exponent.parse::<i32>().ok()? as i64 + whole.len() as i64 - significant.len() as i64;
    significant.parse::<i128>().ok()?.checked_mul(10_i128.checked_pow(scale.try_into().ok()?)?)
}

/// Converts the text of a JSON value, reading each number from its digits.
pub(super) fn convert_json(json: &str) -> serde_json::Result<Value> {
    Ok(match json.as_bytes().first() {
        Some(b'{') => {
            let fields: HashMap<String, &RawValue> = serde_json::from_str(json)?;
            let fields =
                fields.into_iter().map(|(name, value)| Ok((name, convert_json(value.get())?)));
            fields.collect::<serde_json::Result<HashMap<_, _>>>()?.into()
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            let items = items.into_iter().map(|item| convert_json(item.get()));
            Value::List(Arc::new(items.collect::<serde_json::Result<_>>()?))
        }
        Some(b'"') => serde_json::from_str::<String>(json)?.into(),
        Some(b'n') => Value::Null,
        Some(b't' | b'f') => serde_json::from_str::<bool>(json)?.into(),
        _ => match parse_integer(json) {
            Some(number) => from_integer(number),
            None => Value::Float(serde_json::from_str(json)?),
        },
    })
}

/// Declares the functions that [`replace_operators`] calls.
pub(super) fn add_operator_functions(context: &mut Context) {
    for operator in &OPERATORS {
        context
            .add_function(operator.function_name, |left: Value, right: Value| {
                operator.apply(left, right)
            })
            .expect("no overload has a name that begins with @");
    }
}

/// Rewrites each arithmetic operator in `expression` as a call to its function in [`OPERATORS`].
pub(super) fn replace_operators(expression: &mut IdedExpr) {
    match &mut expression.expr {
        Expr::Call(call) => {
            // A macro appends to its accumulator, `@result`, in place only with CEL's own operator.
            let is_accumulation = call.args.first().is_some_and(
                |first| matches!(&first.expr, Expr::Ident(name) if name.starts_with('@')),
            );
            if let Some(operator) =
                OPERATORS.iter().find(|operator| operator.cel_name == call.func_name)
                && !is_accumulation
            {
                call.func_name = operator.function_name.into();
            }
            if let Some(target) = &mut call.target {
                replace_operators(target);
            }
            for argument in &mut call.args {
                replace_operators(argument);
            }
        }
        Expr::Comprehension(comprehension) => {
            replace_operators(&mut comprehension.iter_range);
            replace_operators(&mut comprehension.accu_init);
            replace_operators(&mut comprehension.loop_step);
            replace_operators(&mut comprehension.result);
        }
        Expr::List(list) => {
            for element in &mut list.elements {
                replace_operators(element);
            }
        }
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    replace_operators(&mut entry.key);
                    replace_operators(&mut entry.value);
                }
            }
        }
        Expr::Select(select) => replace_operators(&mut select.operand),
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
    }
}
