//! The values of labels, as text and as JSON.

use serde_json::json;

use crate::format::labels::{Declared, Value, named_values};
use crate::text::printable;

/// A number in hexadecimal is a string, since many readers round large numbers.
pub fn value_json(value: Value) -> serde_json::Value {
    match value {
        Value::Signed(number) => number.into(),
        Value::Unsigned(number) => number.into(),
        Value::Hex(_) => value.shown().into(),
        Value::Text(text) => printable(text).into(),
        Value::None => serde_json::Value::Null,
        Value::Unknown => json!({ "unknown": true }),
        Value::Other => json!({ "other": true }),
    }
}

/// An object with the value of each label in a list.
pub fn list_json(declared: &[Declared], list: &[u8]) -> serde_json::Value {
    named_values(declared, list)
        .into_iter()
        .map(|(name, value)| (name, value_json(value)))
        .collect()
}

/// `name=value` for each label in a list that has a value or is unknown. Text is in quotes.
pub fn list_text(declared: &[Declared], list: &[u8]) -> String {
    let named = named_values(declared, list).into_iter().filter(|(_, value)| *value != Value::None);
    let texts = named.map(|(name, value)| match value {
        Value::Text(text) => format!("{name}=\"{}\"", printable(text).replace('"', "\\\"")),
        _ => format!("{name}={}", value.shown()),
    });
    Vec::from_iter(texts).join(" ")
}
