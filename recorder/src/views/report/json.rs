//! The report as JSON.

use serde_json::{Value, json};

use super::graph::Graph;
use super::preamble::Coverage;
use super::table::{Row, Table, function_name};
use super::{Options, SortKey, percent};
use crate::format::attr::Flags;
use crate::format::record::Mode;
use crate::format::{Header, Summary};
use crate::profile::collect::Profile;
use crate::profile::frames::Function;
use crate::profile::histogram::Weight;
use crate::views::labels::value_json;
use crate::views::{ledger, stats};

/// The document of `--stats --json`, plus a table for each event and a combined one for `--wall`.
pub fn json(header: &Header, summary: &Summary, profile: &Profile, options: &Options) -> Value {
    let mut document = stats::json(header, summary);
    let add_table = |entry: &mut Value, indexes: &[usize]| {
        let (event, tally) = ledger::merged(header, &summary.ledger, indexes);
        let table = Table::new(profile, indexes, options);
        entry["samples"] = table.whole.samples.into();
        entry["period"] = table.whole.period.into();
        entry["coverage_percent"] =
            Coverage::new(table.shown.period, &tally, !event.attr.has(Flags::FREQ)).percent.into();
        let mut rows = Vec::new();
        let mut graph = Graph::new(profile, options, &table);
        for (index, row) in table.rows.iter().enumerate() {
            let mut value = row_json(row, &table, profile, options);
            if let Some(graph) = &mut graph {
                value["stacks"] = graph.folded(index).into_iter().map(stack_json).collect();
            }
            rows.push(value);
        }
        entry["rows"] = rows.into();
    };
    for (position, (index, ..)) in ledger::sampled_events(header, &summary.ledger).enumerate() {
        add_table(&mut document["events"][position], &[index]);
    }
    if let Some(both) = header.events.wall() {
        add_table(&mut document["wall"], &both);
    }
    document
}

fn row_json(row: &Row, table: &Table, profile: &Profile, options: &Options) -> Value {
    let whole = table.whole.period;
    let mut value = json!({ "samples": row.own.samples, "period": row.own.period, "percent": percent(row.own.period, whole) });
    if table.has_children {
        value["children_samples"] = row.total.samples.into();
        value["children_period"] = row.total.period.into();
        value["children_percent"] = percent(row.total.period, whole).into();
    }
    for &key in &options.sort {
        match key {
            SortKey::Comm => value["comm"] = row.comm(profile).into(),
            SortKey::Pid | SortKey::Tid => {
                value["pid"] = row.context.pid.0.into();
                value["tid"] = row.context.tid.0.into();
            }
            SortKey::Tgid => value["pid"] = row.context.pid.0.into(),
            SortKey::Dso => value["dso"] = row.dso(profile).into(),
            SortKey::Sym => {
                value["symbol"] = function_name(profile, &row.frame).into();
                value["kernel"] = (row.frame.mode == Mode::Kernel).into();
                value["inlined"] = matches!(row.frame.function, Function::Inlined { .. }).into();
            }
            SortKey::Srcline => value["srcline"] = row.cell(profile, key).into(),
            SortKey::Cpu => value["cpu"] = row.context.cpu.into(),
            SortKey::Time => value["time"] = row.context.time.into(),
            SortKey::Overhead => {}
            SortKey::Label(column) => {
                value["labels"][profile.labels.name(column)] =
                    value_json(row.label(profile, column));
            }
        }
    }
    value
}

fn stack_json((frames, weight): (Vec<String>, Weight)) -> Value {
    json!({ "frames": frames, "samples": weight.samples, "period": weight.period })
}
