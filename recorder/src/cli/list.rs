//! `recorder list`: lists this machine's events, the filter terms, or a binary's USDT probes or
//! functions.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::input::stdout;
use crate::filter::describe_terms;
use crate::glob::Glob;
use crate::host::kernel_types::KernelTypes;
use crate::host::programs::find_binary;
use crate::perf::{self, Listed};
use crate::symbols::image::open_regular;
use crate::symbols::sites::{Marker, Site, SiteFinder, SiteRules};
use crate::text::{counted, printable};

pub const EXAMPLES: &str = "\
Examples:
  recorder list software
  recorder list 'sched:*'
  recorder list /usr/bin/python3
  recorder list --funcs redis-server
  recorder list term";

#[derive(clap::Args)]
pub struct Args {
    /// Only a kind (software, hardware, cache, pmu, breakpoint, tracepoint, term), or names that
    /// contain this text or match this glob. The path of a binary shows its USDT probes
    pattern: Option<String>,
    /// For a binary's path or a program on PATH, show its functions instead, each with the sites
    /// that --calls would probe
    #[arg(short = 'F', long, requires = "pattern")]
    funcs: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A name, its kind, and the values that a filter term takes or the sites that a function needs.
type Row = (String, &'static str, String);

fn open_binary(path: &str) -> Result<SiteFinder> {
    let file = open_regular(&find_binary(path).unwrap_or(path.into())).with_context(|| {
        format!("cannot open {path}, which must be a binary's path or a program on PATH")
    })?;
    SiteFinder::new(&file, path.as_bytes(), None)
        .with_context(|| format!("{path} is no program or library for this machine; name one"))
}

fn functions_of(path: &str) -> Result<Vec<Row>> {
    let rules = SiteRules::of_this_kernel(KernelTypes::default().btf());
    let binary = open_binary(path)?.with_rules(rules);
    let describe = |sites: Vec<Site>| {
        let stepped = sites.iter().filter(|site| site.is_stepped()).count();
        format!("{}, {stepped} stepped", counted(sites.len() as u64, "site", "sites"))
    };
    let mut rows = Vec::from_iter(binary.all_call_boundaries().map(|(name, sites)| {
        (printable(&name).into(), "function", sites.map_or("not for --calls".into(), describe))
    }));
    ensure!(!rows.is_empty(), "{path} has no symbols of functions; install its debug symbols");
    rows.sort_unstable();
    Ok(rows)
}

fn probes_of(path: &str) -> Result<Vec<Row>> {
    let names = BTreeSet::from_iter(open_binary(path)?.markers().iter().map(Marker::event_name));
    ensure!(!names.is_empty(), "{path} has no USDT probes; -e uprobe:{path}:FUNCTION needs none");
    Ok(names.into_iter().map(|name| (name, "sdt", String::new())).collect())
}

fn matching(pattern: &str) -> Result<Vec<Row>> {
    let pattern = match pattern {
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
    Ok(rows)
}

pub fn run(args: &Args) -> Result<()> {
    let pattern = args.pattern.as_deref().unwrap_or_default();
    let is_path = ["/", "./", "../"].iter().any(|start| pattern.starts_with(start))
        && pattern != "/"
        || pattern.contains('/') && Path::new(pattern).is_file();
    let rows = match (args.funcs, is_path) {
        (true, _) => functions_of(pattern),
        (false, true) => probes_of(pattern),
        (false, false) => matching(pattern),
    }?;
    let mut out = stdout()?;
    if args.json {
        let rows = rows
            .iter()
            .map(|(name, kind, values)| json!({ "name": name, "kind": kind, "values": values }));
        writeln!(out, "{}", rows.collect::<Value>())?;
    } else {
        for (name, kind, values) in rows {
            let kind = match kind {
                "term" => format!("filter term: {values}"),
                "function" => format!("function: {values}"),
                _ => format!("{kind} event"),
            };
            writeln!(out, "  {name:<46} [{kind}]")?;
        }
    }
    Ok(out.flush()?)
}
