//! Parses the names of probes, in `-e` and in `--calls START..END`.

use anyhow::{Context, Result, bail, ensure};

use super::{Spec, Tracefs};
use crate::format::attr::Attr;
use crate::format::event_name::{ALLOC, HEAP};

/// What a probe is put on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbePoint {
    /// If `binary` is `None`, the function is probed in every binary that has it.
    Function {
        binary: Option<String>,
        name: String,
    },
    /// A USDT probe.
    Marker {
        provider: Option<String>,
        name: String,
    },
    Tracepoint {
        id: u64,
        name: String,
    },
    /// A sampler's USDT probes, or else the functions of an allocator.
    Allocations {
        follows_frees: bool,
    },
}

impl std::fmt::Display for ProbePoint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Function { name, .. } => write!(formatter, "function `{name}`"),
            Self::Marker { provider: None, name } => write!(formatter, "USDT probe `{name}`"),
            Self::Marker { provider: Some(provider), name } => {
                write!(formatter, "USDT probe `{provider}:{name}`")
            }
            Self::Tracepoint { name, .. } => write!(formatter, "tracepoint `{name}`"),
            Self::Allocations { .. } => write!(formatter, "allocator"),
        }
    }
}

impl ProbePoint {
    /// Parses `[[sdt_]PROVIDER:]NAME`. A dash stands for two underscores, as in programs' manuals.
    fn marker(text: &str) -> Self {
        let (provider, name) = text.split_once(':').map_or((None, text), |it| (Some(it.0), it.1));
        let provider = provider.map(|name| name.strip_prefix("sdt_").unwrap_or(name).into());
        Self::Marker { provider, name: name.replace('-', "__") }
    }

    /// Parses one end of `START..END`: a tracepoint or a USDT probe.
    pub fn of_span(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), "--calls START..END lacks one of its probes; name both");
        let system = if text.starts_with("sdt_") { None } else { text.split_once(':') };
        let tracefs = system.and_then(|_| Tracefs::open().ok());
        match system.zip(tracefs) {
            Some(((system, name), tracefs)) if !tracefs.names(|it| it == system).is_empty() => {
                match &tracefs.matching(system, name)?[..] {
                    [only] => Ok(Self::Tracepoint { id: only.id, name: text.into() }),
                    _ => bail!("`{text}` is several tracepoints; name one"),
                }
            }
            _ => Ok(Self::marker(text)),
        }
    }

    pub(super) fn is_event(text: &str) -> bool {
        ["uprobe:", "uretprobe:", "sdt_", "%sdt_"].iter().any(|start| text.starts_with(start))
    }

    /// `alloc`, or `heap`, which is the same event with its frees followed.
    pub(super) fn allocations(text: &str) -> Option<Spec> {
        let point = Self::Allocations { follows_frees: text == HEAP };
        let spec = Spec { probe: Some(point), ..Spec::new(ALLOC, Attr::of_allocations()) };
        [ALLOC, HEAP].contains(&text).then_some(spec)
    }

    /// `uprobe:BINARY:FUNCTION` or `sdt_PROVIDER:NAME`.
    pub(super) fn event(text: &str) -> Result<Spec> {
        let (kind, rest) = text.split_once(':').context("write it as sdt_PROVIDER:NAME")?;
        let point = match kind {
            "uretprobe" => bail!("a return probe can crash its program; --calls times a function"),
            "uprobe" => {
                let parts = rest.split_once(':').filter(|it| !it.0.is_empty() && !it.1.is_empty());
                let (binary, name) = parts.context("write it as uprobe:BINARY:FUNCTION")?;
                Self::Function { binary: Some(binary.into()), name: name.into() }
            }
            _ if rest.contains([':', '/']) => {
                bail!("a probe takes no terms or modifiers; drop them")
            }
            _ => Self::marker(text.trim_start_matches('%')),
        };
        Ok(Spec { probe: Some(point), ..Spec::new(text, Attr::of_probe()) })
    }
}
