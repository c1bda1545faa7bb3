//! The PMUs that sysfs describes: their types, CPUs, terms and named events.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Spec, Term, generic};
use crate::format::attr::{Attr, pmu};
use crate::format::event_name::HARDWARE;
use crate::host::cpus::CpuList;

pub struct Pmus {
    pub root: PathBuf,
}

pub struct Pmu {
    pub name: String,
    dir: PathBuf,
    kind: u32,
}

pub fn file_names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

impl Pmus {
    pub fn of_this_machine() -> Self {
        Self { root: "/sys/bus/event_source/devices".into() }
    }

    pub fn named(&self, name: &str) -> Option<Pmu> {
        let dir = self.root.join(name);
        let kind = fs::read_to_string(dir.join("type")).ok()?.trim().parse().ok()?;
        Some(Pmu { name: name.into(), dir, kind })
    }

    fn all(&self) -> impl Iterator<Item = Pmu> {
        file_names(&self.root).into_iter().filter_map(|name| self.named(&name))
    }

    /// One PMU for each type of core. Empty if all cores are alike.
    pub fn hybrid_cores(&self) -> Vec<Pmu> {
        let has_cores =
            |pmu: &Pmu| CpuList::read(&pmu.dir.join("cpus")).is_ok_and(|cpus| !cpus.is_empty());
        let cores: Vec<_> = self.all().filter(has_cores).collect();
        if cores.len() > 1 { cores } else { Vec::new() }
    }

    pub fn with_event(&self, name: &str) -> Vec<Pmu> {
        self.all().filter(|pmu| pmu.alias(name).is_some()).collect()
    }

    /// Each named event, as `pmu/event/`.
    pub fn event_names(&self) -> impl Iterator<Item = String> {
        self.all().flat_map(|pmu| {
            pmu.event_names().into_iter().map(move |event| format!("{}/{event}/", pmu.name))
        })
    }

    /// The names of the PMUs and of their events.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.all().flat_map(|pmu| pmu.event_names().into_iter().chain([pmu.name]))
    }
}

impl Pmu {
    pub fn event_names(&self) -> Vec<String> {
        // Files with a dot in their name give an event's unit or scale.
        file_names(&self.dir.join("events"))
            .into_iter()
            .filter(|name| !name.contains('.'))
            .collect()
    }

    /// The terms that sysfs defines for the event `name`.
    fn alias(&self, name: &str) -> Option<String> {
        let known =
            self.event_names().into_iter().find(|known| known.eq_ignore_ascii_case(name))?;
        fs::read_to_string(self.dir.join("events").join(known)).ok()
    }

    pub fn event(&self, name: &str, terms: &str) -> Result<Spec> {
        let mut spec = Spec::new(name, Attr::new(self.kind, 0));
        spec.has_non_core_pmu = self.kind > pmu::BREAKPOINT && !self.is_of_cores();
        spec.cpus =
            ["cpus", "cpumask"].iter().find_map(|file| CpuList::read(&self.dir.join(file)).ok());
        // An event name expands to terms. Explicit terms override those, so they are applied last.
        let mut explicit = Vec::new();
        for term in Term::list(terms) {
            if term.value.is_some() || !self.apply_name(&mut spec, term.name, terms)? {
                explicit.push(term);
            }
        }
        explicit.into_iter().try_for_each(|term| self.apply(&mut spec, term))?;
        Ok(spec)
    }

    fn is_of_cores(&self) -> bool {
        self.kind == pmu::RAW || self.dir.join("cpus").exists()
    }

    /// The terms of the PMU's own event that matches a generic hardware event. This is preferred to
    /// putting the PMU's type in the config: kernels gained that only after hybrid CPUs existed,
    /// and AMD's driver rejects it for a precise event.
    fn alias_of_generic(&self, event: &Attr) -> Option<String> {
        const ON_ARM: [&str; 2] = ["cpu_cycles", "inst_retired"];
        if event.kind != pmu::HARDWARE {
            return None;
        }
        let number = event.config as usize;
        HARDWARE[number].iter().chain(ON_ARM.get(number)).find_map(|name| self.alias(name))
    }

    /// Applies the event `name`, and returns false if the PMU has no such event. `given` is the
    /// user's whole term list.
    fn apply_name(&self, spec: &mut Spec, name: &str, given: &str) -> Result<bool> {
        let generic = generic::named(name);
        let of_generic = || match &generic {
            Some(generic) if self.is_of_cores() => self.alias_of_generic(generic),
            _ => None,
        };
        match (generic, self.alias(name).or_else(of_generic)) {
            (Some(Attr { kind: kind @ (pmu::HARDWARE | pmu::CACHE), config, .. }), None)
                if self.is_of_cores() =>
            {
                let is_alone = Pmus { root: self.dir.with_file_name("") }.hybrid_cores().is_empty();
                let owner = if is_alone { 0 } else { u64::from(self.kind) << 32 };
                spec.attr.kind = kind;
                spec.attr.config = config | owner;
            }
            (_, Some(alias)) => {
                for term in Term::list(&alias) {
                    if term.value != Some("?") {
                        self.apply(spec, term)?;
                    } else if !Term::list(given).any(|given| given.name == term.name) {
                        bail!("`{name}` needs a value for `{0}`; add {0}=N", term.name);
                    }
                }
            }
            (Some(Attr { kind: pmu::RAW, config, .. }), _) => spec.attr.config = config,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn apply(&self, spec: &mut Spec, term: Term) -> Result<()> {
        if spec.apply_common_term(term)? {
            return Ok(());
        }
        let mut known = file_names(&self.dir.join("format"));
        if !known.iter().any(|name| name == term.name) {
            known.extend(
                self.event_names()
                    .into_iter()
                    .chain(["config", "period", "freq", "name"].map(Into::into)),
            );
            bail!("`{}` has no term `{}`; it has {}", self.name, term.name, known.join(", "));
        }
        let format = fs::read_to_string(self.dir.join("format").join(term.name))?;
        let unreadable =
            || format!("sysfs gives `{}` an unknown format; set `config` instead", term.name);
        let (word, bits) = format.split_once(':').with_context(unreadable)?;
        let word = config_word(&mut spec.attr, word).with_context(unreadable)?;
        // Bit positions are written like a list of CPUs.
        let bits: CpuList = bits
            .parse()
            .ok()
            .filter(|bits: &CpuList| bits.index_bound() <= 64)
            .with_context(unreadable)?;
        let mut value = term.number()?;
        for bit in bits.iter() {
            *word = *word & !(1 << bit) | (value & 1) << bit;
            value >>= 1;
        }
        ensure!(value == 0, "the value of `{}` does not fit in its {} bits", term.name, bits.len());
        Ok(())
    }
}

pub fn config_word<'a>(attr: &'a mut Attr, name: &str) -> Option<&'a mut u64> {
    match name {
        "config" => Some(&mut attr.config),
        "config1" => Some(&mut attr.config1),
        "config2" => Some(&mut attr.config2),
        "config3" => Some(&mut attr.config3),
        _ => None,
    }
}
