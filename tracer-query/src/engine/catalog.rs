//! Everything that SQL can name: the stored tables, the primitives and the views.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl,
};
use datafusion::error::Result;
use datafusion::execution::context::SessionContext;
use datafusion::execution::object_store::ObjectStoreUrl;
use tracer_store::Table;
use tracer_store::schema::RANK;

use super::files::Files;
use super::views::WithViews;
use super::{Budget, plain_scan};
use crate::parts::{self, Snapshot, with_text_as};
use crate::{passes, primitives};

pub(super) fn register(context: &SessionContext, trace: &Snapshot, budget: Budget) -> Result<()> {
    // With the trace as the root of all files, its path is never parsed as a URL or a glob.
    context.register_object_store(
        ObjectStoreUrl::local_filesystem().as_ref(),
        Arc::new(Files(trace.clone())),
    );
    let names = context.copied_config().options().catalog.clone();
    if let Some(catalog) = context.catalog(&names.default_catalog) {
        catalog.register_schema(&names.default_schema, Arc::new(WithViews::new(context)))?;
    }
    for table in Table::ALL {
        let provider: Arc<dyn TableProvider> = if budget.statistics {
            Arc::new(listing(context, table)?)
        } else {
            Arc::new(plain_scan::table(trace.clone(), table))
        };
        context.register_table(table.name(), provider)?;
    }
    let turn = budget.one_pass_at_a_time.then(Arc::default);
    for (name, table) in passes::tables(trace, budget.threads, budget.memory / 2, turn) {
        context.register_table(name, Arc::new(table))?;
    }
    primitives::register(context, trace, budget.memory / 2);
    Ok(())
}

fn listing(context: &SessionContext, table: Table) -> Result<ListingTable> {
    let format = ParquetFormat::new().with_options(context.copied_table_options().parquet);
    let options = ListingOptions::new(Arc::new(format))
        .with_file_extension(parts::EXTENSION)
        .with_table_partition_cols(vec![(RANK.to_owned(), DataType::Int32)]);
    let folder = ListingTableUrl::parse(format!("file:///{}/", table.name()))?;
    ListingTable::try_new(
        ListingTableConfig::new(folder)
            .with_listing_options(options)
            .with_schema(with_text_as(&table.schema(), &DataType::Utf8View)),
    )
}
