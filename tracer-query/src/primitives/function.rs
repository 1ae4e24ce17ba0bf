//! Declares a function for SQL.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

/// `evaluate` gets a column for each argument, all of one length.
pub(super) fn declare(
    name: &str,
    takes: &[DataType],
    returns: DataType,
    evaluate: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> ScalarUDF {
    let call =
        move |it: &[ColumnarValue]| Ok(evaluate(&ColumnarValue::values_to_arrays(it)?)?.into());
    create_udf(
        name,
        takes.into(),
        returns,
        Volatility::Stable,
        Arc::new(call),
    )
}
