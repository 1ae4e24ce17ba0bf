//! Reads a table's Parquet parts directly, one row group at a time.
//!
//! A capture writes rows nearly in order of time and of id, so a row group's statistics say when
//! it is needed. That replaces the sorts and joins over whole tables that SQL would make.

mod columns;
mod ordered;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::parquet::file::statistics::Statistics;
use tracer_store::Table;
use tracer_store::schema::RANK;

pub(crate) use self::columns::{Columns, Text};
pub(crate) use self::ordered::{Decode, InStartOrder};

pub(crate) const EXTENSION: &str = ".parquet";

/// One Parquet file of a table.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) rank: i32,
    path: Arc<Path>,
}

#[derive(Clone, Debug)]
pub(crate) struct RowGroup {
    /// Holds every value of the column that the group was listed by.
    pub(crate) keys: RangeInclusive<i64>,
    pub(crate) table: Table,
    pub(crate) rows: i64,
    /// Holds every `step` that is not NULL.
    pub(crate) steps: RangeInclusive<i64>,
    /// Whether a row may have no `step`.
    pub(crate) lacks_steps: bool,
    part: Part,
    index: usize,
    /// What is added to its times as they are read.
    shift_ns: i64,
}

pub(crate) fn list(trace: &Path, table: Table) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for folder in entries(&trace.join(table.name()))? {
        let Some(rank) = rank_of(&folder) else {
            continue;
        };
        let paths = entries(&folder)?.into_iter();
        let paths = paths.filter(|path| path.to_string_lossy().ends_with(EXTENSION));
        parts.extend(paths.map(|path| Part {
            rank,
            path: path.into(),
        }));
    }
    Ok(parts)
}

/// Lists the row groups of `tables`, each with its range of the integer column `key`.
pub(crate) fn row_groups(trace: &Path, tables: &[Table], key: &str) -> Result<Vec<RowGroup>> {
    row_groups_of(trace, tables, key, |_| true)
}

/// As [`row_groups`], but opens only the parts of the `wanted` ranks.
pub(crate) fn row_groups_of(
    trace: &Path,
    tables: &[Table],
    key: &str,
    wanted: impl Fn(i32) -> bool,
) -> Result<Vec<RowGroup>> {
    let mut groups = Vec::new();
    for &table in tables {
        for part in list(trace, table)?.into_iter().filter(|it| wanted(it.rank)) {
            let (_, footer) = part.open().map_err(|cause| part.unreadable(cause))?;
            let all = footer.metadata().row_groups().iter().enumerate();
            let filled = all.filter(|(_, group)| group.num_rows() > 0);
            groups.extend(filled.map(|(index, group)| RowGroup {
                keys: key_range(group, key).unwrap_or(i64::MIN..=i64::MAX),
                table,
                rows: group.num_rows(),
                steps: key_range(group, "step").unwrap_or(i64::MIN..=i64::MAX),
                lacks_steps: statistics(group, "step").and_then(Statistics::null_count_opt)
                    != Some(0),
                part: part.clone(),
                index,
                shift_ns: 0,
            }));
        }
    }
    Ok(groups)
}

pub(crate) fn by_rank(groups: Vec<RowGroup>) -> BTreeMap<i32, Vec<RowGroup>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for group in groups {
        ranks.entry(group.part.rank).or_default().push(group);
    }
    ranks
}

impl Part {
    /// Starts a reader of those of the columns `names` that the file has, with text as `text`.
    pub(crate) fn reader(
        &self,
        names: &[&str],
        text: &DataType,
    ) -> Result<ParquetRecordBatchReaderBuilder<File>> {
        let (file, footer) = self.open()?;
        let options = ArrowReaderOptions::new().with_schema(with_text_as(footer.schema(), text));
        let footer = ArrowReaderMetadata::try_new(Arc::clone(footer.metadata()), options)?;
        let mask = ProjectionMask::columns(footer.parquet_schema(), names.iter().copied());
        Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer).with_projection(mask))
    }

    pub(crate) fn unreadable(&self, cause: Error) -> Error {
        unreadable(&self.path, cause)
    }

    fn open(&self) -> Result<(File, ArrowReaderMetadata)> {
        let file = File::open(&self.path)?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let footer = ArrowReaderMetadata::load(&file, options)?;
        Ok((file, footer))
    }
}

impl RowGroup {
    pub(crate) fn rank(&self) -> i32 {
        self.part.rank
    }

    /// Moves a group that is listed by a time to another clock.
    pub(crate) fn shift(&mut self, by_ns: i64) {
        let moved = |ns: i64| if ns > 0 { ns.saturating_add(by_ns) } else { ns };
        self.keys = moved(*self.keys.start())..=moved(*self.keys.end());
        self.shift_ns += by_ns;
    }

    /// Reads those of the columns `names` that the table has.
    pub(crate) fn read(&self, names: &[&str]) -> Result<Columns> {
        self.read_batch(names)
            .and_then(|batch| Columns::checked(self.table, &batch, names))
            .map(|columns| columns.shifted(self.shift_ns))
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

/// The paths in `folder`, sorted. An empty table may have no folder.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed: Result<Vec<_>, _> =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths = match listed {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|cause| unreadable(folder, cause.into()))?,
    };
    paths.sort();
    Ok(paths)
}

fn rank_of(folder: &Path) -> Option<i32> {
    let (column, rank) = folder.file_name()?.to_str()?.split_once('=')?;
    rank.parse().ok().filter(|_| column == RANK)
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

fn unreadable(path: &Path, cause: Error) -> Error {
    anyhow!(
        "cannot read {path:?}: {cause}; \
         check its permissions, or move it out of the trace if it is damaged"
    )
}
