//! The views in `sql/`. Each is planned when a query first names it, as planning all takes long.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, TableProvider};
use datafusion::common::internal_err;
use datafusion::datasource::ViewTable;
use datafusion::error::Result;
use datafusion::execution::context::{SessionContext, SessionState};
use datafusion::logical_expr::{DdlStatement, LogicalPlan, TableType};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

macro_rules! views {
    ($($name:ident)*) => {
        &[$((stringify!($name), include_str!(concat!("../../sql/", stringify!($name), ".sql")))),*]
    };
}

/// A new view is a file in `sql/`, its name here, and a line in the manual.
const VIEWS: &[(&str, &str)] = views! {
    collective_totals collective_waits copy_bandwidth device_breakdown gpu_busy gpu_idle gpu_work
    host_breakdown idle_causes input_lines kernel_categories kernel_launches kernel_sources kernel_stats
    kernel_totals memory_peaks op_sources op_totals operators operators_by_shape origin_totals
    queue_depth rank_breakdown roofline serving source_lines step_breakdown step_causes step_times
    stragglers time_shares waits
};

/// A schema that has the views beside the tables that are registered in it.
pub(super) struct WithViews {
    tables: MemorySchemaProvider,
    planned: MemorySchemaProvider,
    /// Weak, as the session owns its schema.
    state: Box<dyn Fn() -> Option<SessionState> + Send + Sync>,
}

impl WithViews {
    pub(super) fn new(context: &SessionContext) -> Self {
        let state = context.state_weak_ref();
        Self {
            tables: MemorySchemaProvider::new(),
            planned: MemorySchemaProvider::new(),
            state: Box::new(move || Some(state.upgrade()?.read().clone())),
        }
    }

    async fn plan(&self, sql: &str) -> Result<Arc<dyn TableProvider>> {
        let Some(state) = (self.state)() else {
            return internal_err!("the session has ended");
        };
        let LogicalPlan::Ddl(DdlStatement::CreateView(view)) =
            state.create_logical_plan(sql).await?
        else {
            return internal_err!("a file in sql/ creates no view");
        };
        let plan = TypeCoercion::new().analyze((*view.input).clone(), state.config_options())?;
        Ok(Arc::new(ViewTable::new(plan, view.definition.clone())))
    }
}

fn definition(name: &str) -> Option<&'static str> {
    VIEWS.iter().find(|view| view.0 == name).map(|view| view.1)
}

#[async_trait]
impl SchemaProvider for WithViews {
    fn table_names(&self) -> Vec<String> {
        let mut names = self.tables.table_names();
        names.extend(VIEWS.iter().map(|view| view.0.to_owned()));
        names
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let Some(sql) = definition(name) else {
            return self.tables.table(name).await;
        };
        if let Some(view) = self.planned.table(name).await? {
            return Ok(Some(view));
        }
        // Planning looks up every name in the statement, and so would the view's own.
        let header = format!("CREATE VIEW {name} ");
        let view = self
            .plan(&sql.replace(&header, "CREATE VIEW unnamed "))
            .await?;
        // This fails only if another query has planned it meanwhile.
        drop(
            self.planned
                .register_table(name.to_owned(), Arc::clone(&view)),
        );
        Ok(Some(view))
    }

    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        match definition(name) {
            Some(_) => Ok(Some(TableType::View)),
            None => self.tables.table_type(name).await,
        }
    }

    fn register_table(
        &self,
        name: String,
        table: Arc<dyn TableProvider>,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        self.tables.register_table(name, table)
    }

    fn table_exist(&self, name: &str) -> bool {
        definition(name).is_some() || self.tables.table_exist(name)
    }
}

impl fmt::Debug for WithViews {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("WithViews").finish_non_exhaustive()
    }
}
