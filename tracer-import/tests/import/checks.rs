//! Assertions on JSON values and on printed text.

use std::fmt::Display;

use serde_json::Value;

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array()
        .unwrap_or_else(|| panic!("{list} is no list"))
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

/// A string without its quotes, and anything else as JSON.
pub fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

pub fn sorted(mut rows: Vec<Value>) -> Vec<Value> {
    rows.sort_by_cached_key(Value::to_string);
    rows
}

/// However its lines are wrapped.
pub fn unwrapped(page: &str) -> String {
    page.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub fn assert_has(text: impl Display, words: &str) {
    assert!(text.to_string().contains(words), "no {words:?} in {text}");
}

#[track_caller]
pub fn assert_lacks(text: impl Display, words: &str) {
    assert!(!text.to_string().contains(words), "{words:?} is in {text}");
}

#[track_caller]
pub fn assert_starts(value: &Value, words: &str) {
    assert!(
        text(value).starts_with(words),
        "{value} does not start with {words:?}"
    );
}

#[track_caller]
pub fn assert_near(found: &Value, expected: f64, within: f64) {
    let is_near = (number(found) - expected).abs() <= within;
    assert!(is_near, "{found} is not within {within} of {expected}");
}
