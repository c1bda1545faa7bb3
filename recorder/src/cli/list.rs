//! `recorder list`

use std::io::Write;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::input::stdout;
use crate::filter::describe_terms;
use crate::glob::Glob;
use crate::perf::{self, Listed};

pub const EXAMPLES: &str = "\
Examples:
  recorder list software
  recorder list 'sched:*'
  recorder list term";

#[derive(clap::Args)]
pub struct Args {
    /// Only a kind (software, hardware, cache, pmu, breakpoint, tracepoint, term), or names that
    /// contain this text or match this glob
    pattern: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let pattern = match args.pattern.as_deref().unwrap_or_default() {
        "sw" => "software",
        "hw" => "hardware",
        "terms" => "term",
        other => other,
    };
    let glob = Glob::new(&format!("*{pattern}*")).map_err(|why| anyhow!(why))?;
    let events =
        perf::list_events().into_iter().map(|Listed { name, kind }| (name, kind, String::new()));
    let mut rows: Vec<_> =
        events.chain(describe_terms().map(|(name, values)| (name, "term", values))).collect();
    let is_kind = ["software", "hardware", "cache", "pmu", "breakpoint", "tracepoint", "term"]
        .contains(&pattern);
    rows.retain(
        |(name, kind, _)| if is_kind { *kind == pattern } else { glob.matches(name.as_bytes()) },
    );
    ensure!(
        !rows.is_empty(),
        "this machine has nothing like `{pattern}`; `recorder list` shows what it has"
    );
    let mut out = stdout()?;
    if args.json {
        let rows = rows
            .iter()
            .map(|(name, kind, values)| json!({ "name": name, "kind": kind, "values": values }));
        writeln!(out, "{}", rows.collect::<Value>())?;
    } else {
        for (name, kind, values) in rows {
            let kind = if kind == "term" {
                format!("filter term: {values}")
            } else {
                format!("{kind} event")
            };
            writeln!(out, "  {name:<46} [{kind}]")?;
        }
    }
    Ok(out.flush()?)
}
