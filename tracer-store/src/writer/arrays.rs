//! Makes one Arrow array from one value of each row.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, DictionaryArray, Float64Array, Int32Array, Int64Array, StringArray,
    UInt32Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use rustc_hash::FxHashMap;

use crate::event::{NameId, UNKNOWN};
use crate::names::Names;
use crate::rows::Label;

pub fn signed(value: u64) -> Option<i64> {
    value.try_into().ok()
}

pub fn known(value: u32) -> Option<u32> {
    (value != UNKNOWN).then_some(value)
}

pub fn ints<R, T: Into<i64>>(rows: &[R], value: impl Fn(&R) -> T) -> ArrayRef {
    let values: Vec<i64> = rows.iter().map(|row| value(row).into()).collect();
    Arc::new(Int64Array::from(values))
}

pub fn optional_ints<R, T: Into<i64>>(rows: &[R], value: impl Fn(&R) -> Option<T>) -> ArrayRef {
    let values: Vec<i64> = rows
        .iter()
        .map(|row| value(row).map_or(0, T::into))
        .collect();
    let valid = BooleanBuffer::collect_bool(rows.len(), |index| value(&rows[index]).is_some());
    let nulls = Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0);
    Arc::new(Int64Array::new(values.into(), nulls))
}

pub fn devices<R>(rows: &[R], id: impl Fn(&R) -> u32) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(
        rows.iter().map(|row| id(row) as i32),
    ))
}

pub fn flags<R>(rows: &[R], value: impl Fn(&R) -> Option<bool>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<BooleanArray>())
}

pub fn texts<'a, R, T: AsRef<str>>(rows: &'a [R], value: impl Fn(&'a R) -> Option<T>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<StringArray>())
}

pub fn labels<R, L: Label>(rows: &[R], value: impl Fn(&R) -> L) -> ArrayRef {
    let keys = rows.iter().map(|row| value(row).index() as u32);
    dictionary(keys.collect(), L::TEXTS)
}

pub fn names<R>(rows: &[R], names: &Names, name: impl Fn(&R) -> NameId) -> ArrayRef {
    let mut known = FxHashMap::default();
    let mut texts = Vec::new();
    let keys = rows.iter().map(|row| {
        *known.entry(name(row)).or_insert_with_key(|&id| {
            texts.push(names.get(id));
            texts.len() as u32 - 1
        })
    });
    dictionary(keys.collect(), &texts)
}

fn dictionary(keys: Vec<u32>, texts: &[&str]) -> ArrayRef {
    let texts = Arc::new(StringArray::from_iter_values(texts));
    Arc::new(DictionaryArray::new(UInt32Array::from(keys), texts))
}

pub fn floats<R>(rows: &[R], value: impl Fn(&R) -> Option<f64>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<Float64Array>())
}

/// For texts that many rows share, which are told apart by where they lie.
pub fn shared_texts<'a, R>(rows: &'a [R], value: impl Fn(&'a R) -> Option<&'a str>) -> ArrayRef {
    let mut known = FxHashMap::default();
    let mut texts = Vec::new();
    let keys = rows.iter().map(|row| {
        let text = value(row)?;
        Some(*known.entry(std::ptr::from_ref(text)).or_insert_with(|| {
            texts.push(text);
            texts.len() as u32 - 1
        }))
    });
    let keys: UInt32Array = keys.collect();
    if texts.is_empty() {
        return Arc::new(StringArray::new_null(rows.len()));
    }
    let texts = Arc::new(StringArray::from_iter_values(texts));
    Arc::new(DictionaryArray::new(keys, texts))
}
