//! The ranks that a query's filters leave, so that the others' files need not be read.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, Int32Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::ToDFSchema;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::PhysicalExpr;
use tracer_store::schema::RANK;

/// The engine still applies every filter itself, so one that fails here rules nothing out.
#[derive(Clone, Debug)]
pub(crate) struct OnlyRanks {
    schema: SchemaRef,
    filters: Vec<Arc<dyn PhysicalExpr>>,
}

impl OnlyRanks {
    pub(super) fn understands(filter: &Expr) -> bool {
        !filter.is_volatile() && filter.column_refs().iter().all(|it| it.name == RANK)
    }

    pub(super) fn of(session: &dyn Session, filters: &[Expr]) -> Result<Self> {
        let schema = Arc::new(Schema::new(vec![Field::new(RANK, DataType::Int32, false)]));
        let columns = Arc::clone(&schema).to_dfschema()?;
        let compile = |it: &Expr| session.create_physical_expr(it.clone(), &columns).ok();
        let filters = filters.iter().filter_map(compile).collect();
        Ok(Self { schema, filters })
    }

    pub(crate) fn has(&self, rank: i32) -> bool {
        let keeps = |filter: &Arc<dyn PhysicalExpr>| {
            let ranks = Arc::new(Int32Array::from(vec![rank]));
            let row = RecordBatch::try_new(Arc::clone(&self.schema), vec![ranks]).ok()?;
            let answer = filter.evaluate(&row).ok()?.into_array(1).ok()?;
            Some(answer.as_boolean_opt()?.true_count() > 0)
        };
        self.filters.iter().all(|it| keeps(it) != Some(false))
    }
}
