//! The comparison as JSON.

use serde_json::{Value, json};

use super::change::Change;
use super::{Comparison, Key, Outcome, Recording, Row, Table};
use crate::views::ledger::event_json;

impl Comparison<'_> {
    fn with_weights(&self, mut value: Value, Change { samples, period, .. }: &Change) -> Value {
        for (figure, means) in [("samples", samples), ("period", period)] {
            value[format!("before_{figure}")] = (means.before.round() as u64).into();
            value[format!("after_{figure}")] = (means.after.round() as u64).into();
        }
        let period = self.unit().map(|_| period);
        value["delta_period"] = period.map(|it| it.difference().round() as i64).into();
        value["delta_period_is_noise"] = period.map(|it| it.is_noise()).into();
        // An infinite one becomes null.
        value["relative_percent"] = period.map(|it| it.relative()).into();
        value
    }

    fn row_json(&self, keys: &[Key], Row { cells, change }: &Row) -> Value {
        let mut value = json!({
            "before_percent": change.share.before,
            "after_percent": change.share.after,
            "delta_percent": change.share.difference(),
            "delta_percent_is_noise": change.share.is_noise(),
        });
        for (&key, cell) in keys.iter().zip(cells) {
            let slot = match key {
                Key::Comm => &mut value["comm"],
                Key::Dso => &mut value["dso"],
                Key::Sym => &mut value["symbol"],
                Key::Label(column) => &mut value["labels"][self.last().profile.labels.name(column)],
            };
            let of_label = cell.json.as_deref().and_then(|it| serde_json::from_str(it).ok());
            *slot = of_label.unwrap_or_else(|| cell.shown.as_str().into());
        }
        self.with_weights(value, change)
    }
}

/// The sum of a side's ledgers.
fn ledger(side: &[Recording]) -> Value {
    let mut tally = side[0].chosen.tally.clone();
    side[1..].iter().for_each(|it| tally.merge(it.chosen.tally.clone()));
    let mut value = event_json(&side[0].chosen.event, &tally);
    value["recordings"] = side.len().into();
    value
}

pub fn json(comparison: &Comparison, table: &Table, gate: Option<&Outcome>) -> Value {
    let unit = comparison.unit().map(|_| comparison.last().chosen.unit());
    let mut value = json!({
        "before": ledger(comparison.sides[0]),
        "after": ledger(comparison.sides[1]),
        "total": comparison.with_weights(json!({ "unit": unit }), &comparison.total),
        "rows": Value::from_iter(table.rows.iter().map(|row| comparison.row_json(&table.keys, row))),
        "warnings": comparison.warnings(),
    });
    if let Some(Outcome { regressions, within_noise }) = gate {
        value["gate"] = json!({ "failed": !regressions.is_empty(), "regressions": regressions, "within_noise": within_noise });
    }
    value
}
