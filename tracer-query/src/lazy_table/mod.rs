//! A table whose rows are made while a query runs, and never while it is planned.

mod only_ranks;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayFormatType, ExecutionPlan, Partitioning, PhysicalExpr, project_schema,
};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

pub(crate) use self::only_ranks::OnlyRanks;

pub(crate) type Batches = BoxStream<'static, anyhow::Result<RecordBatch>>;
/// Gives at least the rows of these ranks, with at least these columns.
type MakeRows = dyn Fn(&OnlyRanks, &SchemaRef) -> anyhow::Result<Batches> + Send + Sync;

#[derive(Clone)]
pub(crate) struct LazyTable {
    pub(crate) schema: SchemaRef,
    pub(crate) table_type: TableType,
    /// A small table is the side that a join holds, and is not dealt out among threads.
    pub(crate) expected_rows: Precision<usize>,
    pub(crate) rows: Arc<MakeRows>,
}

#[async_trait]
impl TableProvider for LazyTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        self.table_type
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match OnlyRanks::understands(filter) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(DataSourceExec::from_data_source(Scan {
            table: self.clone(),
            ranks: OnlyRanks::of(session, filters)?,
            columns: project_schema(&self.schema, projection)?,
        }))
    }
}

impl fmt::Debug for LazyTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LazyTable").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug)]
struct Scan {
    table: LazyTable,
    ranks: OnlyRanks,
    columns: SchemaRef,
}

impl DataSource for Scan {
    fn open(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Self {
            table,
            ranks,
            columns,
        } = self.clone();
        let wanted = Arc::clone(&columns);
        let project = move |batch: anyhow::Result<RecordBatch>| {
            let (batch, fields) = (batch.map_err(external)?, wanted.fields().iter());
            let places = fields.map(|it| batch.schema_ref().index_of(it.name()));
            Ok(batch.project(&places.collect::<Result<Vec<_>, _>>()?)?)
        };
        let batches = stream::once(async move { (table.rows)(&ranks, &columns) });
        let batches = batches.try_flatten().map(project);
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.columns),
            batches,
        )))
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        let unknown = Statistics::new_unknown(&self.columns);
        Ok(Arc::new(unknown.with_num_rows(self.table.expected_rows)))
    }

    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank by rank")
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(1)
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(Arc::clone(&self.columns))
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(
        &self,
        _: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}

/// Carries an error that is already worded for users through DataFusion.
pub(crate) fn external(error: anyhow::Error) -> DataFusionError {
    DataFusionError::External(error.into())
}
