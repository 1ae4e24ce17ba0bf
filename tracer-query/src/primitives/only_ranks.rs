//! The ranks that a query's filters leave, so that the others' files need not be read.

use std::collections::BTreeSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown};
use datafusion::scalar::ScalarValue;
use tracer_store::schema::RANK;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct OnlyRanks(Option<BTreeSet<i32>>);

impl OnlyRanks {
    pub(super) const ALL: Self = Self(None);

    pub(super) fn of(filters: &[Expr]) -> Self {
        Self(filters.iter().filter_map(named_by).reduce(|a, b| &a & &b))
    }

    pub(super) fn has(&self, rank: i32) -> bool {
        self.0.as_ref().is_none_or(|it| it.contains(&rank))
    }
}

/// The engine still applies every filter itself.
pub(super) fn support(filters: &[&Expr]) -> Vec<TableProviderFilterPushDown> {
    let of = |filter: &&Expr| match named_by(filter) {
        Some(_) => TableProviderFilterPushDown::Inexact,
        None => TableProviderFilterPushDown::Unsupported,
    };
    filters.iter().map(of).collect()
}

fn named_by(filter: &Expr) -> Option<BTreeSet<i32>> {
    let is_rank = |it: &Expr| it.try_as_col().is_some_and(|it| it.name == RANK);
    let number = |it: &Expr| match it.as_literal()?.cast_to(&DataType::Int32).ok()? {
        ScalarValue::Int32(number) => number,
        _ => None,
    };
    match filter {
        Expr::InList(it) if is_rank(&it.expr) && !it.negated => {
            it.list.iter().map(number).collect()
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::Eq if is_rank(left) => Some([number(right)?].into()),
            Operator::Or => Some(&named_by(left)? | &named_by(right)?),
            _ => None,
        },
        _ => None,
    }
}
