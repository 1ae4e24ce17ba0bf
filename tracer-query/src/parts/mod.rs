//! Reads a table's Parquet parts directly, one row group at a time.
//!
//! A capture writes rows nearly in order of time and of id, so a row group's statistics say when
//! it is needed. That replaces the sorts and joins over whole tables that SQL would make.

mod columns;
mod offsets;
mod ordered;
mod part;
mod placement;
mod snapshot;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::parquet::file::statistics::Statistics;
use tracer_store::Table;

pub use self::columns::{Columns, Text, known};
pub use self::offsets::Offsets;
pub use self::ordered::{Decode, InStartOrder};
pub use self::part::Part;
pub use self::placement::Placement;
pub(crate) use self::snapshot::Origin;
pub use self::snapshot::Snapshot;

pub(crate) const EXTENSION: &str = ".parquet";

#[derive(Clone, Debug)]
pub struct RowGroup {
    /// Holds every value of the column that the group was listed by.
    pub keys: RangeInclusive<i64>,
    pub table: Table,
    pub rows: i64,
    /// Holds every `id`.
    pub ids: RangeInclusive<i64>,
    /// Holds every `step` that is not NULL.
    pub steps: RangeInclusive<i64>,
    /// Whether a row may have no `step`.
    pub lacks_steps: bool,
    part: Part,
    index: usize,
    /// What is taken off its times as they are read.
    offsets: Option<Arc<Offsets>>,
    reader: snapshot::Reader,
}

/// Lists the row groups of `tables`, each with its range of the integer column `key`.
pub fn row_groups(trace: &Snapshot, tables: &[Table], key: &str) -> Result<Vec<RowGroup>> {
    row_groups_of(trace, tables, key, |_| true)
}

/// As [`row_groups`], but opens only the parts of the `wanted` ranks.
pub fn row_groups_of(
    trace: &Snapshot,
    tables: &[Table],
    key: &str,
    wanted: impl Fn(i32) -> bool,
) -> Result<Vec<RowGroup>> {
    let mut groups = Vec::new();
    for &table in tables {
        for part in trace.parts(table)?.iter().filter(|it| wanted(it.rank)) {
            trace.reader.still_waits()?;
            let (_, footer) = part.open().map_err(|cause| part.unreadable(cause))?;
            let all = footer.metadata().row_groups().iter().enumerate();
            let filled = all.filter(|(_, group)| group.num_rows() > 0);
            groups.extend(filled.map(|(index, group)| RowGroup {
                keys: key_range(group, key).unwrap_or(i64::MIN..=i64::MAX),
                table,
                rows: group.num_rows(),
                ids: key_range(group, "id").unwrap_or(i64::MIN..=i64::MAX),
                steps: key_range(group, "step").unwrap_or(i64::MIN..=i64::MAX),
                lacks_steps: statistics(group, "step").and_then(Statistics::null_count_opt)
                    != Some(0),
                part: part.clone(),
                index,
                offsets: None,
                reader: trace.reader.clone(),
            }));
        }
    }
    Ok(groups)
}

pub fn by_rank(groups: Vec<RowGroup>) -> BTreeMap<i32, Vec<RowGroup>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for group in groups {
        ranks.entry(group.part.rank).or_default().push(group);
    }
    ranks
}

impl RowGroup {
    pub fn rank(&self) -> i32 {
        self.part.rank
    }

    /// Moves a group that is listed by a time to another clock.
    pub fn correct(&mut self, offsets: &Arc<Offsets>) {
        self.keys = offsets.correct(*self.keys.start())..=offsets.correct(*self.keys.end());
        self.offsets = Some(Arc::clone(offsets));
    }

    /// Reads those of the columns `names` that the table has.
    pub fn read(&self, names: &[&str]) -> Result<Columns> {
        self.reader.still_waits()?;
        self.read_batch(names)
            .and_then(|batch| Columns::checked(self.table, &batch, names))
            .map(|columns| match &self.offsets {
                Some(offsets) => columns.corrected(offsets),
                None => columns,
            })
            .map_err(|cause| self.part.unreadable(cause))
    }

    fn read_batch(&self, names: &[&str]) -> Result<RecordBatch> {
        let reader = self.part.reader(names, &Text::arrow())?;
        let changed = || anyhow!("it changed while it was being read");
        let group = reader.metadata().row_groups().get(self.index);
        let rows = usize::try_from(group.ok_or_else(changed)?.num_rows())?;
        let reader = reader
            .with_row_groups(vec![self.index])
            .with_batch_size(rows);
        Ok(reader.build()?.next().ok_or_else(changed)??)
    }
}

/// `schema` with each text column in the representation `text`.
pub(crate) fn with_text_as(schema: &Schema, text: &DataType) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| match field.data_type() {
        DataType::Utf8 => Field::new(field.name(), text.clone(), field.is_nullable()),
        _ => field.as_ref().clone(),
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

fn statistics<'a>(group: &'a RowGroupMetaData, name: &str) -> Option<&'a Statistics> {
    let mut columns = group.columns().iter();
    let column = columns.find(|column| column.column_descr().name() == name)?;
    column.statistics()
}

fn key_range(group: &RowGroupMetaData, key: &str) -> Option<RangeInclusive<i64>> {
    match statistics(group, key)? {
        Statistics::Int64(keys) => Some(*keys.min_opt()?..=*keys.max_opt()?),
        _ => None,
    }
}
