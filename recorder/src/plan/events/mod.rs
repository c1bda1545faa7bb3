//! Parses perf's event syntax: `-e cycles:u,{cpu/event=0x3c/,faults}:k,mem:0x1000/8:w`.

mod generic;
mod pmu;
mod probe;
#[cfg(test)]
mod tests;
mod tracefs;

use anyhow::{Context, Result, bail, ensure};

pub use generic::names as generic_names;
pub use pmu::Pmus;
pub use probe::ProbePoint;
pub use tracefs::{Tracefs, restore_tracing_data};

use super::options::Rate;
use crate::format::attr::{self, Attr, Flags};
use crate::format::tracing::Tracepoint;
use crate::host::cpus::CpuList;
use crate::near_misses::nearest;
use crate::quantity::integer;

/// An event as the user described it, before the recording's options are applied.
#[derive(Clone, Debug)]
pub struct Spec {
    pub name: String,
    pub attr: Attr,
    /// Set if the event's PMU exists only on these CPUs.
    pub cpus: Option<CpuList>,
    pub tracepoint: Option<Tracepoint>,
    pub probe: Option<ProbePoint>,
    pub rate: Option<Rate>,
    /// Set by the term `call-graph`: whether this event has stacks, whatever the options say.
    pub callchain: Option<bool>,
    /// Whether modifiers chose the privilege levels.
    pub levels_chosen: bool,
    /// Whether the precision is to be the highest that works (`:P`).
    pub best_precision: bool,
    /// Whether it samples only user space because we may not sample the kernel.
    pub was_denied_kernel: bool,
    /// Whether its PMU is not a CPU core's own, such as AMD's IBS.
    pub has_non_core_pmu: bool,
}

/// Events that are scheduled together, leader first. Most have one member.
pub type Group = Vec<Spec>;

impl Spec {
    pub fn new(name: &str, attr: Attr) -> Self {
        Self {
            name: name.into(),
            attr,
            cpus: None,
            tracepoint: None,
            probe: None,
            rate: None,
            callchain: None,
            levels_chosen: false,
            best_precision: false,
            was_denied_kernel: false,
            has_non_core_pmu: false,
        }
    }

    /// Makes a clock event the on-CPU half of `--wall`. Idle time belongs to no thread, and is
    /// excluded.
    pub(super) fn make_part_of_wall(&mut self) {
        if self.attr.is_clock() {
            self.attr.mark_part_of_wall();
            self.attr.flags |= Flags::EXCLUDE_IDLE;
        }
    }

    /// Adds modifiers to the name, as perf spells them.
    pub fn add_to_name(&mut self, modifiers: &str) {
        let has_modifiers =
            self.name.rsplit_once([':', '/']).is_some_and(|(_, tail)| is_modifiers(tail));
        if !has_modifiers && !modifiers.is_empty() {
            self.name.push(':');
        }
        self.name.push_str(modifiers);
    }

    fn modify(&mut self, modifiers: &str) -> Result<()> {
        if let Some(unknown) = modifiers.chars().find(|&c| !MODIFIERS.contains(c)) {
            bail!("the modifier `{unknown}` is not supported; use u, k, h, G, H, I, p, P, D or e");
        }
        let flags = &mut self.attr.flags;
        let mut include_only = |levels: &[(char, Flags)]| {
            let any = levels.iter().any(|level| modifiers.contains(level.0));
            if any {
                for &(level, exclusion) in levels {
                    flags.set(exclusion, !modifiers.contains(level));
                }
            }
            any
        };
        include_only(&[('G', Flags::EXCLUDE_GUEST), ('H', Flags::EXCLUDE_HOST)]);
        self.levels_chosen = include_only(&[
            ('u', Flags::EXCLUDE_USER),
            ('k', Flags::EXCLUDE_KERNEL),
            ('h', Flags::EXCLUDE_HV),
        ]);
        for (letter, flag) in
            [('I', Flags::EXCLUDE_IDLE), ('D', Flags::PINNED), ('e', Flags::EXCLUSIVE)]
        {
            flags.set(flag, modifiers.contains(letter));
        }
        let precision = modifiers.matches('p').count();
        ensure!(precision <= 3, "`p` can be given at most three times");
        self.best_precision = modifiers.contains('P');
        self.attr.set_precision(if self.best_precision { 3 } else { precision as u8 });
        Ok(())
    }

    /// Applies a term that every event accepts. Returns false if `term` is not such a term.
    fn apply_common_term(&mut self, term: Term) -> Result<bool> {
        let positive =
            || term.number().ok().filter(|&n| n > 0).context("a rate must be a number above 0");
        match (term.name, term.value) {
            ("name", Some(name)) => self.name = name.trim_matches(['\'', '"']).into(),
            ("period", _) => self.rate = Some(Rate::Period(positive()?)),
            ("freq", _) => self.rate = Some(Rate::Frequency(positive()?)),
            ("call-graph", Some(mode @ ("fp" | "no"))) => self.callchain = Some(mode == "fp"),
            ("call-graph", _) => bail!("the term `call-graph` takes `fp` or `no`"),
            _ => match pmu::config_word(&mut self.attr, term.name) {
                Some(word) => *word = term.number()?,
                None => return Ok(false),
            },
        }
        Ok(true)
    }
}

const MODIFIERS: &str = "ukhGHIpPDe";

fn is_modifiers(text: &str) -> bool {
    text.chars().all(|c| MODIFIERS.contains(c))
}

/// `name` or `name=value`, between an event's slashes.
#[derive(Clone, Copy)]
struct Term<'a> {
    name: &'a str,
    value: Option<&'a str>,
}

impl<'a> Term<'a> {
    fn list(text: &'a str) -> impl Iterator<Item = Self> {
        text.split(',').map(str::trim).filter(|term| !term.is_empty()).map(|term| {
            match term.split_once('=') {
                Some((name, value)) => Self { name: name.trim(), value: Some(value.trim()) },
                None => Self { name: term, value: None },
            }
        })
    }

    fn number(self) -> Result<u64> {
        self.value
            .map_or(Some(1), integer)
            .with_context(|| format!("the term `{}` needs a number", self.name))
    }
}

pub fn parse(text: &str, pmus: &Pmus) -> Result<Vec<Group>> {
    let mut groups = Vec::new();
    for item in split_list(text) {
        groups.extend(parse_group(item, pmus).with_context(|| format!("bad event `{item}`"))?);
    }
    Ok(groups)
}

/// Splits at the commas that are outside braces and term lists.
fn split_list(text: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let mut start = 0;
    let mut in_group = false;
    let mut in_terms = false;
    let mut is_probe = false;
    let mut brackets = 0;
    for (at, c) in text.char_indices() {
        match c {
            '{' | '}' => in_group = c == '{',
            // A probe has slashes in its path, and may have commas in its function's arguments.
            '/' if is_probe => {}
            '(' | '<' if is_probe => brackets += 1,
            ')' | '>' if brackets > 0 => brackets -= 1,
            ':' if !is_probe => is_probe = ProbePoint::is_event(text[start..].trim_start()),
            // The slash before a breakpoint's length opens no term list. Terms never start with a
            // digit.
            '/' => {
                in_terms = !in_terms && !text[at + 1..].starts_with(|c: char| c.is_ascii_digit());
            }
            ',' if !in_group && !in_terms && brackets == 0 => {
                items.push(text[start..at].trim());
                start = at + 1;
                is_probe = false;
            }
            _ => {}
        }
    }
    items.push(text[start..].trim());
    items
}

fn parse_group(text: &str, pmus: &Pmus) -> Result<Vec<Group>> {
    let Some(inside) = text.strip_prefix('{') else {
        return Ok(parse_event(text, "", pmus)?.into_iter().map(|spec| vec![spec]).collect());
    };
    let (members, tail) = inside.split_once('}').context("the group lacks its `}`")?;
    ensure!(!members.contains('{'), "groups do not nest; list the events in one");
    let modifiers = tail
        .strip_prefix(':')
        .or(tail.is_empty().then_some(""))
        .context("expected `:` after `}`")?;
    let members: Vec<Vec<Spec>> = split_list(members)
        .into_iter()
        .map(|member| parse_event(member, modifiers, pmus))
        .collect::<Result<_>>()?;
    // Each tracepoint that matches a glob is a member. Any other list has one event's copy for each
    // PMU.
    let separate = |specs: Vec<Spec>| match specs[0].tracepoint {
        Some(_) => specs.into_iter().map(|spec| vec![spec]).collect(),
        None => vec![specs],
    };
    let members: Vec<_> = members.into_iter().flat_map(separate).collect();
    // A group cannot span core types, so each core type gets its own group, on its own CPUs.
    let copies = members.iter().map(Vec::len).max().unwrap_or(0);
    let groups = (0..copies).map(|copy| {
        let mut group: Group =
            members.iter().map(|specs| specs[copy.min(specs.len() - 1)].clone()).collect();
        let cpus =
            group.iter().filter_map(|spec| spec.cpus.clone()).reduce(|a, b| a.intersection(&b));
        group.iter_mut().for_each(|spec| spec.cpus.clone_from(&cpus));
        group
            .iter_mut()
            .skip(1)
            .for_each(|spec| spec.attr.flags -= Flags::PINNED | Flags::EXCLUSIVE);
        group
    });
    Ok(groups.collect())
}

/// Parses one event. It gives several specs if several PMUs have it, or if it is a tracepoint glob.
fn parse_event(text: &str, group_modifiers: &str, pmus: &Pmus) -> Result<Vec<Spec>> {
    ensure!(!text.is_empty(), "a name is missing; remove the stray comma");
    if ProbePoint::is_event(text) {
        return Ok(vec![ProbePoint::event(text)?]);
    } else if let Some(spec) = ProbePoint::allocations(text) {
        return Ok(vec![spec]);
    }
    let (mut specs, modifiers) = match (text.strip_prefix("mem:"), text.split_once('/')) {
        (Some(place), _) => {
            let (attr, modifiers) = generic::breakpoint(place)?;
            (vec![Spec::new(text, attr)], modifiers)
        }
        (None, Some((head, rest))) => {
            let (terms, modifiers) =
                rest.rsplit_once('/').context("the terms lack their closing `/`")?;
            (resolve(text, head, terms, pmus)?, modifiers.trim_start_matches(':'))
        }
        (None, None) => {
            let (head, modifiers) = split_modifiers(text, pmus);
            (resolve(text, head, "", pmus)?, modifiers)
        }
    };
    let is_split = specs.len() > 1;
    for spec in &mut specs {
        spec.modify(&format!("{modifiers}{group_modifiers}"))?;
        if is_split && spec.name.ends_with('/') {
            spec.add_to_name(modifiers);
        }
    }
    Ok(specs)
}

/// Splits off the modifiers. A colon starts them, except for a tracepoint's first colon, as in
/// `sched:sched_switch:k`.
fn split_modifiers<'a>(text: &'a str, pmus: &Pmus) -> (&'a str, &'a str) {
    let (head, rest) = text.split_once(':').unwrap_or((text, ""));
    if is_modifiers(rest) || generic::named(head).is_some() || !pmus.with_event(head).is_empty() {
        return (head, rest);
    }
    rest.split_once(':')
        .map_or((text, ""), |(name, modifiers)| (&text[..=head.len() + name.len()], modifiers))
}

fn tracepoints(system: &str, name: &str, terms: &str) -> Result<Vec<Spec>> {
    let describe = |tracepoint: Tracepoint| {
        let name = format!("{}:{}", tracepoint.system, tracepoint.name);
        let spec = Spec::new(&name, Attr::new(attr::pmu::TRACEPOINT, tracepoint.id));
        with_common_terms(Spec { tracepoint: Some(tracepoint), ..spec }, terms)
    };
    Tracefs::open()?.matching(system, name)?.into_iter().map(describe).collect()
}

fn with_common_terms(mut spec: Spec, terms: &str) -> Result<Spec> {
    for term in Term::list(terms) {
        ensure!(
            spec.apply_common_term(term)?,
            "unknown term `{}`; use period, freq, name or call-graph",
            term.name
        );
    }
    Ok(spec)
}

/// The events that `head` names, with `terms` applied.
fn resolve(text: &str, head: &str, terms: &str, pmus: &Pmus) -> Result<Vec<Spec>> {
    if let Some((system, name)) = head.split_once(':') {
        return tracepoints(system, name, terms);
    }
    let generic = generic::named(head);
    if let Some(pmu) = pmus.named(head)
        && text.contains('/')
    {
        return Ok(vec![pmu.event(text, terms)?]);
    }
    let owners = match generic {
        Some(attr) if attr.kind == attr::pmu::SOFTWARE => Vec::new(),
        Some(_) => pmus.hybrid_cores(),
        None => pmus.with_event(head),
    };
    if owners.is_empty() {
        let spec = Spec::new(text, generic.with_context(|| unknown(head, pmus))?);
        return Ok(vec![with_common_terms(spec, terms)?]);
    }
    let terms = if terms.is_empty() { head.to_owned() } else { format!("{head},{terms}") };
    let name = |pmu: &pmu::Pmu| {
        if owners.len() == 1 { text.into() } else { format!("{}/{terms}/", pmu.name) }
    };
    owners.iter().map(|pmu| pmu.event(&name(pmu), &terms)).collect()
}

fn unknown(name: &str, pmus: &Pmus) -> String {
    match nearest(name, generic::names().chain(pmus.names())) {
        Some(nearest) => format!("unknown event `{name}`; did you mean `{nearest}`?"),
        None => format!("unknown event `{name}`; try cycles, cpu-clock or page-faults"),
    }
}
