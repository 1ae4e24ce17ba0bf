//! Typed access to the columns of one row group.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray,
    UInt32Array,
};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, Int32Type, Int64Type};
use tracer_store::Table;

use super::Offsets;

/// Some columns of some rows of one table. A column that the table lacks reads as all NULL, so
/// one reader serves several tables. Those that the schema requires hold no NULL.
pub struct Columns {
    pub table: Table,
    rows: usize,
    arrays: Vec<(String, ArrayRef)>,
}

impl Columns {
    /// Takes the columns `names` from a file's batch, and holds them to the table's schema.
    pub(super) fn checked(table: Table, batch: &RecordBatch, names: &[&str]) -> Result<Self> {
        let mut arrays = Vec::new();
        for field in table.schema().fields() {
            let name = field.name();
            if !names.contains(&name.as_str()) {
                continue;
            }
            let Some(stored) = batch.column_by_name(name) else {
                ensure!(field.is_nullable(), "it lacks the column {name}");
                continue;
            };
            let wanted = match field.data_type() {
                DataType::Utf8 => Text::arrow(),
                DataType::Float64 => DataType::Float64,
                _ => DataType::Int64,
            };
            let array =
                cast(stored, &wanted).with_context(|| format!("{name} has a wrong type"))?;
            ensure!(
                field.is_nullable() || array.null_count() == 0,
                "a row has no {name}"
            );
            arrays.push((name.clone(), array));
        }
        Ok(Self {
            table,
            rows: batch.num_rows(),
            arrays,
        })
    }

    /// Ends move as starts do, so that what nested still does.
    pub(super) fn corrected(mut self, offsets: &Offsets) -> Self {
        let starts = self.integers("start_ns");
        let length = |(start, ns): (Option<i64>, Option<i64>)| match (start, ns?) {
            (Some(start @ 1..), ns @ 1..) if start.checked_add(ns).is_some() => {
                Some(ns + offsets.at(start) - offsets.at(start + ns))
            }
            _ => ns,
        };
        for (name, array) in &mut self.arrays {
            let Some(values) = array.as_primitive_opt::<Int64Type>() else {
                continue;
            };
            *array = Arc::new(match name.as_str() {
                "start_ns" | "time_ns" | "called_ns" => values.unary(|ns| offsets.correct(ns)),
                "dur_ns" => Int64Array::from_iter(starts.iter().zip(values).map(length)),
                _ => continue,
            });
        }
        self
    }

    #[expect(clippy::len_without_is_empty, reason = "a row group has rows")]
    pub fn len(&self) -> usize {
        self.rows
    }

    /// An integer column, or a boolean one as 0 and 1.
    pub fn integers(&self, name: &str) -> Int64Array {
        match self.array(name) {
            Some(array) => array.as_primitive().clone(),
            None => Int64Array::new_null(self.rows),
        }
    }

    pub fn floats(&self, name: &str) -> Float64Array {
        match self.array(name) {
            Some(array) => array.as_primitive().clone(),
            None => Float64Array::new_null(self.rows),
        }
    }

    /// A text column. One that the table lacks reads as empty strings.
    pub fn text(&self, name: &str) -> Text {
        match self.array(name).map(|a| a.as_dictionary::<Int32Type>()) {
            Some(array) => Text {
                keys: array.keys().clone(),
                distinct: array.values().as_string().clone(),
            },
            None => Text {
                keys: Int32Array::from_value(0, self.rows),
                distinct: StringArray::from(vec![""]),
            },
        }
    }

    /// A copy of the rows `rows`, in that order.
    pub(super) fn take(&self, rows: &[u32]) -> Result<Self> {
        let indices = UInt32Array::from(rows.to_vec());
        let taken = |(name, array): &(String, ArrayRef)| -> Result<_> {
            Ok((name.clone(), take(array, &indices, None)?))
        };
        Ok(Self {
            table: self.table,
            rows: rows.len(),
            arrays: self.arrays.iter().map(taken).collect::<Result<_>>()?,
        })
    }

    fn array(&self, name: &str) -> Option<&ArrayRef> {
        let found = self.arrays.iter().find(|(known, _)| known == name);
        found.map(|(_, array)| array)
    }
}

/// A text column, with each distinct string stored once. NULL reads as the empty string.
pub struct Text {
    keys: Int32Array,
    pub distinct: StringArray,
}

impl Text {
    pub(super) fn arrow() -> DataType {
        DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8))
    }

    /// Where in `distinct` the row's string is.
    #[inline]
    pub fn key(&self, row: usize) -> usize {
        self.keys.value(row) as usize
    }

    /// Whether the row has a string, and not an empty one.
    #[inline]
    pub fn has(&self, row: usize) -> bool {
        self.keys.is_valid(row) && self.distinct.value_length(self.key(row)) > 0
    }

    pub fn get(&self, row: usize) -> &str {
        if self.keys.is_null(row) {
            return "";
        }
        self.distinct.value(self.key(row))
    }
}

/// `None` for a NULL.
#[inline]
pub fn known(column: &Int64Array, row: usize) -> Option<i64> {
    column.is_valid(row).then(|| column.value(row))
}
